"""The console, in a real browser against a real server."""

import contextlib
import re
import shutil
import socket
import subprocess
import sys
import threading
from urllib.parse import quote

import fastapi
import PIL.Image
import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from sklearn.datasets import load_digits
from support.console_models import HOSTILE_NAME, MARKUP, write_models
from support.server import environment, serve, wait_for, write_files

import inferry

KEY = "open-sesame"
AWKWARD = """it's "$HOME" `id` \\ é\nand @more;"""
SHOUT = {"shout.py": "def predict(text: str) -> str:\n    return text.upper()\n"}
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=30_000)


class Console:
    def __init__(self, page):
        self.page = page
        self.result, self.outcome = page.locator("#result"), page.locator("#outcome")
        self.urls, self.faults = [], []
        page.on("request", lambda request: self.urls.append(request.url))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", self._note)

    def _note(self, message):
        # The browser logs each failed request, and some tests want one. The page's own files must all be there.
        refused = message.text.startswith("Failed to load resource") and "/files/" not in message.location["url"]
        if message.type in ("error", "warning") and not refused:
            self.faults.append(message.text)

    def open(self, address, model=""):
        self.base = f"http://{address}/"
        self.page.goto(f"{self.base}#{quote(model, safe='')}")

    def field(self, name):
        return self.page.locator("#fields").get_by_label(name, exact=True)

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def run(self, status=200):
        self.press("Run")
        expect(self.outcome).to_have_text(re.compile(rf"^{status} · [\d.]+ m?s"))

    def output(self, name):
        return self.result.locator(".output", has=self.page.get_by_role("heading", name=name, exact=True))

    def figure(self, series):
        return self.page.locator(f"[data-series={series}]")

    def run_copies(self, folder=None, **variables):
        """What the copied curl and the copied Python print."""
        printed = []
        for language, interpreter in (("curl", "sh"), ("Python", sys.executable)):
            self.page.locator("#languages").get_by_text(language).click()
            self.page.locator("#copy").click()
            code = self.page.evaluate("navigator.clipboard.readText()")
            assert KEY not in code
            command, env = [interpreter, "-c", code], environment(**variables)
            ended = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
            assert ended.returncode == 0, f"{code}\n{ended.stderr}"
            printed.append(ended.stdout)
        return printed


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(write_models(tmp_path_factory.mktemp("models"))) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def console(browser):
    """Whatever the test looked at, it fails on a script's error, a breach of the CSP or a request to elsewhere."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        console = Console(context.new_page())
        yield console
    assert console.faults == []
    assert [url for url in console.urls if not url.startswith((console.base, "blob:"))] == []


@contextlib.contextmanager
def load(server, model, instances):
    def call():
        while not done.is_set():
            server.predict(model, instances)
            server.predict(model, [])

    done, thread = threading.Event(), threading.Thread(target=call)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_each_model_that_loaded_runs_on_its_sample(console, server):
    console.open(server.http)
    for name in (HOSTILE_NAME, "digits", "iris", "kinds", "story", "table", "uneven", "unnamed", "vision"):
        console.page.get_by_role("link", name=name).click()
        expect(console.page.locator("#name")).to_have_text(name)
        expect(console.page.locator("#workers tr").first).to_contain_text(re.compile(r"ready[\d.]+ MB"))
        console.run()
    console.page.reload()
    expect(console.page.locator("#name")).to_have_text("vision")


def test_each_kind_of_value_arrives_as_typed_from_the_page_and_from_its_code(console, server):
    console.open(server.http, "kinds")
    expect(console.page.locator("#fields")).to_contain_text("Tells what it was given.")
    expect(console.field("repeat")).to_have_value("2")
    typed = {"text": AWKWARD, "count": "9007199254740993", "tags": '["a", "b"]', "x": "[[1.0, 2.0]]", "limit": ""}
    for name, text in typed.items():
        console.field(name).fill(text)
    console.field("flag").uncheck()
    console.field("loud").check()
    console.field("size").select_option("m")
    console.field("mode").select_option("b")
    console.field("text").press("Control+Enter")
    rest = "|9007199254740993|False|m|['a', 'b']|float64[[1.0, 2.0]]|2|True|b|None"
    expect(console.result.locator("pre")).to_have_text(AWKWARD + rest)
    from_curl, from_python = console.run_copies()
    assert from_curl == '{"predictions":["it\'s \\"$HOME\\" `id` \\\\ é\\nand @more;' + rest + '"]}'
    assert repr(AWKWARD + rest) in from_python


def test_a_mistake_is_shown_at_its_field(console, server):
    console.open(server.http, "kinds")
    console.field("tags").fill("[oops")
    console.press("Run")
    expect(console.field("tags")).to_be_focused()
    expect(console.field("tags")).to_have_accessible_description(re.compile("not valid JSON"))
    console.field("tags").fill("[1]")
    console.run(400)
    expect(console.result.get_by_role("alert")).to_contain_text("tags")


def test_a_classifier_shows_its_scores_as_bars(console, server):
    console.open(server.http, "iris")
    for name, value in {"sepal length": 6.7, "sepal width": 3, "petal length": 5.2, "petal width": 2.3}.items():
        console.field(f"{name} (cm)").fill(str(value))
    console.run()
    expect(console.output("predict")).to_contain_text("virginica")
    expect(console.result.locator(".bars .label")).to_have_text(["virginica", "versicolor", "setosa"])
    best, track = (console.result.locator(each).first.bounding_box()["width"] for each in (".track span", ".track"))
    score = float(console.result.locator(".score").first.inner_text().removesuffix("%"))
    assert best / track == pytest.approx(score / 100, abs=0.01)
    assert all("virginica" in printed and "predict_proba" in printed for printed in console.run_copies())


def test_many_columns_are_one_row_of_values(console, server):
    digits = load_digits()
    console.open(server.http, "digits")
    console.field("Row").fill("1, 2")
    console.press("Run")
    expect(console.page.locator("#fields")).to_contain_text("Expected 64 values, got 2.")
    console.field("Row").fill(str(digits.data[6]))  # As NumPy prints it.
    console.run()
    expect(console.result.locator(".figure")).to_have_text("6")
    console.press("Show all 10")
    expect(console.result.locator(".bars li")).to_have_count(10)
    from_curl, from_python = console.run_copies()
    assert '"predict":6' in from_curl
    assert "array([6])" in from_python


def test_a_version_is_chosen_and_a_large_tensor_is_made_up(console, server):
    console.open(server.http, "uneven")
    console.run()
    expect(console.result.locator(".figure")).to_have_text("9604.0")
    console.page.get_by_label("Version").select_option("1")
    expect(console.page.locator("#code")).to_contain_text("/versions/1/")
    console.press("Run")
    expect(console.result.locator(".figure")).to_have_text("4802.0")
    assert all("4802." in printed for printed in console.run_copies())


def test_a_stream_is_shown_as_it_comes(console, server, tmp_path):
    console.open(server.http, "story")
    console.field("gate").fill(str(tmp_path / "gate"))
    console.press("Run")
    expect(console.result.locator("pre")).to_have_text("hello,")
    expect(console.outcome).to_have_text("Streaming")
    (tmp_path / "gate").touch()
    expect(console.result.locator("pre")).to_have_text("hello, the end")
    expect(console.outcome).to_contain_text("2 chunks")
    from_curl, from_python = console.run_copies()
    assert from_curl.count("data: ") == 2
    assert from_python == "hello, the end"

    console.field("fail").check()
    console.run("Failed")
    expect(console.result).to_contain_text(re.compile("hello, .*lost the plot"))

    console.page.locator("#methods").get_by_text("stream").click()
    console.field("chunk").fill("a\nb")
    console.run()
    expect(console.result.locator("pre")).to_have_text("[a][b]")
    from_curl, from_python = console.run_copies()
    assert '"[b]"' in from_curl
    assert from_python == "[a][b]"


def test_stop_ends_the_stream_in_the_model(console, server, tmp_path):
    console.open(server.http, "story")
    console.field("gate").fill(str(tmp_path / "gate"))
    console.press("Run")
    expect(console.outcome).to_have_text("Streaming")
    console.press("Stop")
    expect(console.outcome).to_contain_text("Stopped")
    expect(console.result.locator("pre")).to_have_text("hello,")
    wait_for((tmp_path / "gate.closed").exists, "the generator to be closed")


def test_an_image_is_uploaded(console, server, tmp_path):
    PIL.Image.new("RGB", (40, 30), "blue").save(path := tmp_path / "it's, a; sky.png")
    console.open(server.http, "vision")
    console.field("image").set_input_files(path)
    console.field("note").fill("@ $HOME")
    expect(console.page.get_by_alt_text("Preview")).to_have_js_property("naturalWidth", 40)
    console.run()
    expect(console.output("about")).to_contain_text("40x30@ $HOME")
    expect(console.output("colours").locator("li").first).to_have_text("blue100.0%")
    expect(console.output("copy").locator("img")).to_have_js_property("naturalWidth", 40)
    box, picture = (console.output("found").locator(each).bounding_box() for each in (".box", "img"))
    assert (box["width"] / picture["width"], box["height"] / picture["height"]) == pytest.approx((0.5, 0.25), abs=0.01)
    assert all("40x30@ $HOME" in printed for printed in console.run_copies(tmp_path))

    console.field("margin").fill("")  # A form has no null, so curl must now put the file in JSON.
    expect(console.page.locator("#code")).to_contain_text("margin=None")
    assert all("40x30@ $HOME" in printed for printed in console.run_copies(tmp_path))


def test_a_file_is_dropped(console, server):
    console.open(server.http, "vision")
    files = console.page.evaluate_handle("new DataTransfer()")
    files.evaluate("files => files.items.add(new File(['no picture'], 'notes.txt'))")
    console.page.locator(".drop").dispatch_event("drop", {"dataTransfer": files})
    expect(console.page.locator(".drop")).to_contain_text("notes.txt · 10 B")
    console.run(400)
    expect(console.result).to_contain_text("input 'image'")


def test_markup_stays_text(console, server):
    console.open(server.http, HOSTILE_NAME)
    console.field("text").fill(MARKUP)
    console.run()
    expect(console.result.locator("pre")).to_have_text(MARKUP)
    assert all("<b>bold</b>" in printed for printed in console.run_copies())
    console.field("text").fill(f"fail {MARKUP}")
    console.run(500)
    expect(console.result.get_by_role("alert")).to_contain_text(f"ValueError: fail {MARKUP}")
    expect(console.page.locator("main").locator("b, i, img")).to_have_count(0)

    console.open(server.http, "table")
    console.field("Columns").fill('{"__proto__": 1, "<i>\'": null}')
    console.run()
    expect(console.result).to_contain_text("__proto__,<i>'")
    expect(console.page.locator("main").locator("b, i, img")).to_have_count(0)
    assert all("__proto__,<i>" in printed for printed in console.run_copies())


def test_a_load_error_and_an_unknown_model_are_explained(console, server):
    console.open(server.http, "broken")
    expect(console.page.locator("#trouble")).to_contain_text(re.compile("failed to load.*<b>no</b> weights", re.S))
    expect(console.page.locator("#playground")).to_be_hidden()
    console.open(server.http, "__proto__")
    expect(console.page.locator("#unknown")).to_contain_text("no model named __proto__")


def test_a_server_with_no_models_says_so(console, tmp_path):
    with serve(write_files(tmp_path, SHOUT), "--model-control-mode=explicit") as server:
        console.open(server.http)
        expect(console.page.get_by_text("No model is loaded")).to_be_visible()
        assert server.post("/v2/repository/models/shout/load", {}).status == 200
        console.run()


def test_the_charts_follow_a_load_and_leave_the_form_alone(console, server):
    console.open(server.http, "unnamed")
    console.field("input").fill("5.1, 3.")
    with load(server, "unnamed", [[1, 2, 3, 4]] * 3):
        for series in ("answered", "failed"):
            expect(console.figure(series)).to_have_text(re.compile("[1-9]"))
        for series in ("p50", "p95", "p99", "inQueue", "inModel"):
            expect(console.figure(series)).to_have_text(re.compile(r"\d m?s"))
        expect(console.figure("batch")).to_have_text("3")
    expect(console.figure("answered")).to_have_text("0")
    expect(console.field("input")).to_be_focused()
    expect(console.field("input")).to_have_value("5.1, 3.")


def test_points_come_from_differences_and_survive_resets(console, server):
    def state(time, fast, slow, instance="a"):
        histogram = {"bounds": [0.1, 0.2], "counts": [fast, slow, 0], "sum": 0.05 * fast + 0.15 * slow}
        outcomes = {"ok": fast + slow, "invalid": 0, "refused": 0, "timeout": 0, "cancelled": 0, "error": 0}
        version = {"version": "1", "outcomes": outcomes, "queued": 0, "streams": 0}
        version |= dict.fromkeys(("total", "queue", "model", "batch"), histogram)
        return {"instance": instance, "time": time, "models": [{"name": "m", "versions": [version], "workers": []}]}

    states = [state(0, 1000, 0), state(2, 1050, 50), state(3, 7, 0), state(4, 900, 0, "b"), state(60, 999, 0, "b")]
    console.open(server.http)
    script = """async states => {
        const history = new (await import("./console/files/history.js")).History();
        states.forEach(state => history.add(state, state.time));
        return history.of("m");
    }"""
    points = console.page.evaluate(script, states)
    assert [point.get("answered") for point in points] == [None, 50, 7, None, None]
    assert [points[1][name] for name in ("p50", "p95", "inModel")] == pytest.approx([0.1, 0.19, 0.1])


def test_nothing_overflows_a_narrow_screen(console, server):
    console.page.set_viewport_size({"width": 360, "height": 740})
    for name in (HOSTILE_NAME, "kinds", "iris", "story", "vision"):
        console.open(server.http, name)
        expect(console.page.locator("#name")).to_have_text(name)
        console.run()
        assert console.page.evaluate("document.documentElement.scrollWidth") == 360, name


def test_the_key_is_asked_for_and_a_restart_is_outlived(console, tmp_path):
    write_files(tmp_path, SHOUT)
    with serve(tmp_path, env={"INFERRY_API_KEY": KEY}) as server:
        console.open(server.http)
        console.page.get_by_label("API key").fill("wrong")
        console.press("Continue")
        expect(console.page.get_by_text("The server refused that key.")).to_be_visible()
        console.page.get_by_label("API key").fill(KEY)
        console.press("Continue")
        console.run()
        assert all("HELLO" in printed for printed in console.run_copies(INFERRY_API_KEY=KEY))
        assert console.page.evaluate("[localStorage.length, document.cookie]") == [0, ""]
        console.page.reload()
        console.field("text").fill("again")
    expect(console.page.locator("#connection")).to_have_text("Disconnected")
    console.run("Failed")
    with serve(tmp_path, f"--http-port={server.port}", env={"INFERRY_API_KEY": KEY}):
        expect(console.page.locator("#connection")).to_have_text("Ready")
        console.run()
        expect(console.result).to_contain_text("AGAIN")
        console.press("Forget key")
        expect(console.page.get_by_label("API key")).to_be_focused()


def test_it_works_under_a_prefix(console, tmp_path):
    app = fastapi.FastAPI()
    with inferry.Server(write_files(tmp_path, SHOUT)) as server, socket.create_server(("127.0.0.1", 0)) as listener:
        app.mount("/ml", server.asgi())
        host = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=host.run, args=([listener],))
        thread.start()
        try:
            console.open(f"127.0.0.1:{listener.getsockname()[1]}/ml")
            console.run()
            assert all("HELLO" in printed for printed in console.run_copies())
            for name, path in {"OpenAPI": "openapi.json", "Metrics": "metrics"}.items():
                expect(console.page.get_by_role("link", name=name)).to_have_js_property("href", console.base + path)
        finally:
            host.should_exit = True
            thread.join()


def test_a_team_sees_its_own_models_and_can_load_one_on_demand(console, tmp_path):
    files = {"models/shout.py": SHOUT["shout.py"], "models/secret.py": SHOUT["shout.py"]}
    write_files(tmp_path, {**files, "keys.toml": f"[team]\nkey = '{KEY}'\nmodels = 'sh*'"})
    with serve(
        tmp_path / "models", "--model-control-mode=on-demand", f"--keys-file={tmp_path / 'keys.toml'}"
    ) as server:
        console.open(server.http)
        console.page.locator("#key").fill(KEY)
        console.page.keyboard.press("Enter")
        expect(console.page.locator("#models a")).to_have_text(["shoutunloaded"])
        console.press("Load the model")
        console.run()
        expect(console.page.locator("#on-demand")).to_be_hidden()


def test_a_page_can_call_a_server_only_if_its_origin_is_allowed(browser, server, tmp_path):
    script = """async (url) => {
        const headers = { authorization: "Bearer KEY", "content-type": "application/json" };
        const response = await fetch(url, { method: "POST", headers, body: '{"instances": ["a"]}' });
        return [await response.json(), response.headers.get("inferry-model-version")];
    }""".replace("KEY", KEY)
    flag = f"--cors-origin=http://127.0.0.1:{server.port}"
    with (
        serve(write_files(tmp_path, SHOUT), flag, env={"INFERRY_API_KEY": KEY}) as other,
        browser.new_context() as context,
    ):
        page, url = context.new_page(), f"http://{other.http}/v1/models/shout:predict"
        page.goto(f"http://127.0.0.1:{server.port}/v2")
        assert page.evaluate(script, url) == [{"predictions": ["A"]}, "1"]
        page.goto(f"http://localhost:{server.port}/v2")
        with pytest.raises(Exception, match="Failed to fetch"):
            page.evaluate(script, url)
