"""Trying models in the console, in a real browser against a real server."""

import contextlib
import re
import socket
import threading

import fastapi
import PIL.Image
import pytest
import uvicorn
from playwright.sync_api import expect
from sklearn.datasets import load_digits
from support.browser import KEY
from support.console_models import HOSTILE_NAME, MARKUP
from support.server import serve, wait_for, write_files

import inferry

AWKWARD = """it's "$HOME" `id` \\ é\nand @more;"""
SHOUT = {"shout.py": "def predict(text: str) -> str:\n    return text.upper()\n"}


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


def test_a_dict_that_is_a_routes_body_arrives_as_typed(console, tmp_path):
    route = "import fastapi\napp = fastapi.FastAPI()\n@app.post('/')\ndef predict(data: dict) -> str: return str(data)"
    with serve(write_files(tmp_path, {"route.py": route})) as server:
        console.open(server.http, "route")
        console.field("data").fill('{"age": 41}')
        console.run()
        expect(console.result.locator("pre")).to_have_text("{'age': 41}")
        for output in console.run_copies():
            assert "{'age': 41}" in output
            assert "data" not in output


def test_a_mistake_is_shown_at_its_field(console, server):
    console.open(server.http, "kinds")
    console.field("tags").fill("[oops")
    console.press("Run")
    expect(console.field("tags")).to_be_focused()
    expect(console.field("tags")).to_have_accessible_description(re.compile("not valid JSON"))
    console.field("tags").fill("[1]")
    console.run(400)
    expect(console.result.get_by_role("alert")).to_contain_text("tags")


@pytest.mark.parametrize(
    ("model", "field", "value", "message"),
    [
        ("kinds", "tags", "[1]", "Expected text, got a whole number at [0]."),
        ("kinds", "count", "1.5", "Expected a whole number (INT64), got 1.5."),
        ("kinds", "repeat", "1.5", "Expected a whole number, got 1.5."),
        ("churn", "plan", "gold", "Unknown category 'gold'; expected '=basic', 'plus'."),
        ("churn", "age", "", "The value is missing (NaN), and the model takes no missing value there."),
        ("strict", "size", "0", "Expected a whole number of at least 1."),
        ("strict", "k", "2", "k must be odd"),
    ],
)
def test_a_value_that_the_model_refuses_is_explained_at_its_field(console, server, model, field, value, message):
    console.open(server.http, model)
    console.field(field).fill(value)
    console.run(400)
    mistakes = console.page.locator("#fields .mistake:visible")
    expect(mistakes).to_have_text([message])
    expect(console.field(field)).to_be_focused()
    expect(console.field(field)).to_have_attribute("aria-invalid", "true")
    console.field(field).fill("3")
    expect(mistakes).to_have_count(0)


def test_an_answer_is_marked_once_it_no_longer_belongs_to_the_form(console, server):
    console.open(server.http, HOSTILE_NAME)
    note, answer = console.result.get_by_text("Out of date"), console.page.locator("#answer pre")
    console.field("text").fill("first")
    console.run()
    expect(note).to_be_hidden()
    console.field("text").fill("second")
    expect(note).to_be_visible()
    expect(console.outcome).to_have_text("Out of date")
    console.field("text").fill("first")
    expect(note).to_be_hidden()
    console.field("text").fill("fail")
    console.run(500)
    expect(note).to_be_visible()
    expect(answer).to_have_text("first")
    console.field("text").fill("third")
    console.run()
    expect(note).to_be_hidden()
    expect(console.result.get_by_role("alert")).to_have_count(0)


def test_a_form_and_its_answer_outlast_a_visit_to_another_model(console, server, tmp_path):
    console.open(server.http, "kinds")
    console.field("text").fill("kept")
    console.run()
    console.page.get_by_role("link", name="story").click()
    console.field("gate").fill(str(tmp_path / "gate"))
    console.press("Run")
    expect(console.outcome).to_have_text("Streaming")
    console.page.go_back()
    expect(console.field("text")).to_have_value("kept")
    expect(console.result).to_contain_text("kept|")
    expect(console.outcome).to_contain_text("200")
    (tmp_path / "gate").touch()
    console.page.go_forward()
    expect(console.result.locator("pre")).to_have_text("hello, the end")


def test_a_late_press_of_stop_changes_nothing(console, server, tmp_path):
    console.open(server.http, "story")
    console.field("gate").fill(str(tmp_path / "gate"))
    console.press("Run")
    expect(console.outcome).to_have_text("Streaming")
    stop = console.page.get_by_role("button", name="Stop")
    stop.focus()
    place = stop.bounding_box()
    (tmp_path / "gate").touch()
    expect(console.outcome).to_contain_text("2 chunks")
    (tmp_path / "gate").unlink()  # A second run would now stop halfway.
    console.page.keyboard.press("Enter")
    console.page.mouse.click(place["x"] + 10, place["y"] + 10)
    expect(console.outcome).to_contain_text("2 chunks")
    expect(console.result.locator("pre")).to_have_text("hello, the end")
    expect(console.field("gate")).to_have_value(str(tmp_path / "gate"))


def test_each_concept_of_each_region_is_shown_and_no_score_is_rounded_to_certainty(console, server):
    console.open(server.http, "vision")
    console.run()
    scores = ["middle>99.99%", "centre99.96%", "spot50.0%", "edge0.04%"]
    expect(console.output("found").locator("li")).to_have_text(scores)


@pytest.mark.parametrize(
    ("name", "size"), [("scan.tiff", (400, 300)), ("tall.png", (20, 9000)), ("wide.tiff", (9000, 20))]
)
def test_any_image_that_the_server_reads_has_a_preview_that_fits(console, server, tmp_path, name, size):
    PIL.Image.new("RGB", size, "blue").save(tmp_path / name)
    console.page.set_viewport_size({"width": 360, "height": 740})
    console.open(server.http, "vision")
    console.field("image").set_input_files(tmp_path / name)
    console.run()
    images = console.page.locator("#playground img:visible")
    expect(images).to_have_count(3)
    for image in images.all():
        expect(image).not_to_have_js_property("naturalWidth", 0)
        assert image.bounding_box()["height"] <= 320
    assert console.fits_screen()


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
    console.page.locator("#version").select_option("1")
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
    expect(console.result.get_by_role("alert")).to_contain_text("lost the plot")
    expect(console.page.locator("#answer pre")).to_have_text("hello,")

    console.choose("stream")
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
    expect(console.output("colours").locator("li").first).to_have_text("blue100%")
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
    expect(console.field("image")).to_have_accessible_description(re.compile("not in a format that the model takes"))
    expect(console.page.locator(".drop")).to_contain_text("No preview")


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
        for series in ("p50", "p95", "p99", "in_queue", "in_model"):
            expect(console.figure(series)).to_have_text(re.compile(r"\d m?s"))
        expect(console.figure("batch")).to_have_text("3")
    expect(console.figure("answered")).to_have_text("0")
    expect(console.field("input")).to_be_focused()
    expect(console.field("input")).to_have_value("5.1, 3.")


def test_the_charts_show_traffic_from_before_the_page_was_opened(console, tmp_path):
    with serve(write_files(tmp_path, SHOUT)) as server:
        assert server.predict("shout", ["a", "b"]).status == 200
        console.open(server.http)
        for _ in range(2):
            expect(console.figure("p50")).to_have_text(re.compile(r"\d m?s"))
            expect(console.page.get_by_text("No answers").locator("visible=true")).to_have_count(0)
            console.page.reload()


def test_the_charts_show_traffic_from_while_another_tab_was_in_front(console, tmp_path):
    """A headless browser never hides a page, so the test reports that change as the browser would."""

    def set_hidden(is_hidden):
        console.page.evaluate(
            """(value) => {
              Object.defineProperty(document, "hidden", { value, configurable: true });
              document.dispatchEvent(new Event("visibilitychange"));
            }""",
            is_hidden,
        )

    def wait_for_samples(count):
        def taken():
            return len(server.get("/console/state?model=shout").json["model"]["series"]["answered"])

        wanted = taken() + count
        wait_for(lambda: taken() >= wanted)

    with serve(write_files(tmp_path, SHOUT)) as server:
        console.open(server.http)
        no_answers = console.page.get_by_text("No answers").locator("visible=true")
        expect(no_answers).not_to_have_count(0)
        set_hidden(True)
        wait_for_samples(3)  # The poll that was already scheduled has run by then.
        assert server.predict("shout", ["a", "b"]).status == 200
        wait_for_samples(3)
        set_hidden(False)
        expect(console.figure("p50")).to_have_text(re.compile(r"\d m?s"))
        expect(no_answers).to_have_count(0)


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


def test_the_page_follows_the_server_while_it_waits_for_a_key(console, tmp_path):
    with serve(write_files(tmp_path, SHOUT), env={"INFERRY_API_KEY": KEY}) as server:
        console.open(server.http)
        expect(console.page.locator("#connection")).to_have_text("Ready · locked")
        console.page.get_by_label("API key").fill("half")
    expect(console.page.locator("#connection")).to_have_text("Disconnected")
    with serve(tmp_path, f"--http-port={server.port}", env={"INFERRY_API_KEY": KEY}):
        expect(console.page.locator("#connection")).to_have_text("Ready · locked")
        expect(console.page.get_by_label("API key")).to_have_value("half")


def test_the_links_to_the_metrics_and_the_schema_work_with_a_key(console, tmp_path):
    with serve(write_files(tmp_path, SHOUT), env={"INFERRY_API_KEY": KEY}) as server:
        console.open(server.http)
        console.log_in(KEY)
        console.field("text").fill("kept")
        for name, text in {"Metrics": 'inferry_model_ready{model="shout"} 1', "OpenAPI": "shout:predict"}.items():
            console.page.get_by_role("link", name=name).click()
            expect(console.page.locator("#document")).to_contain_text(text)
        console.page.get_by_role("link", name="Back to the models").click()
        expect(console.field("text")).to_have_value("kept")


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
