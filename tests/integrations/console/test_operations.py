"""Managing, diagnosing and finding models in the console."""

import re

import pytest
from playwright.sync_api import expect
from support.browser import KEY
from support.console_models import MARKUP
from support.server import serve, write_files

ADMIN_KEY = "the-admin-key"
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}


def version(number):
    return {f"shout/{number}/model.py": f"def predict(text: str) -> str:\n    return 'v{number} ' + text\n"}


@pytest.fixture
def managed(tmp_path):
    """Version 1 serves, and version 2 is on disk."""
    with serve(
        write_files(tmp_path, version(1)), env={"INFERRY_API_KEY": KEY, "INFERRY_ADMIN_KEY": ADMIN_KEY}
    ) as server:
        write_files(tmp_path, version(2))
        yield server


def report(server):
    return server.get("/admin/v1/models/shout", ADMIN).json


def operate(console, button, question=None):
    console.press(button)
    if question:
        expect(console.page.get_by_role("dialog")).to_contain_text(question)
        console.press("Confirm")
    verb = button.split()[0].replace("Set", "Split")
    expect(console.page.locator("#op-outcome")).to_have_text(re.compile(f"^{verb}.*: done$"))


def test_only_the_admin_key_is_offered_operations(console, managed):
    console.open(managed.http)
    console.log_in(KEY)
    console.run()
    expect(console.page.locator("#operations")).to_be_hidden()
    expect(console.page.get_by_role("button", name="Serve version")).to_have_count(0)
    console.press("Enter admin key")
    for key in (KEY, ADMIN_KEY):
        console.page.get_by_label("Admin key").fill(key)
        console.page.keyboard.press("Enter")
        if key == KEY:
            expect(console.page.get_by_text("That is not the admin key.")).to_be_visible()
    expect(console.page.locator("#operations")).to_be_visible()


def test_a_version_is_released_behind_a_canary_and_rolled_back(console, managed):
    page = console.page
    page.set_viewport_size({"width": 360, "height": 740})
    console.open(managed.http)
    console.log_in(ADMIN_KEY)
    console.run()
    code = page.locator("#code").inner_text()
    page.get_by_label("Share in %").fill("12.5")
    operate(console, "Set share", "Version 2 gets 12.5% of the traffic, and version 1 gets 87.5%.")
    assert report(managed)["traffic"] == {"1": 87.5, "2": 12.5}
    expect(page.locator(".version")).to_contain_text(["stableTraffic87.5%Requests1", "canaryTraffic12.5%Requests0"])
    assert console.fits_screen()

    operate(console, "Serve version 2", "It gets all of the traffic")
    expect(page.locator("#stale:visible")).to_have_text("Out of date: this answer is from version 1.")
    expect(page.locator("#code")).to_have_text(code)
    assert all("v2 hello" in printed for printed in console.run_copies(INFERRY_API_KEY=KEY))
    operate(console, "Roll back", "An earlier version replaces version 2.")
    assert report(managed)["version"] == "1"


def test_a_model_is_scaled_reloaded_unloaded_and_loaded(console, managed):
    page = console.page
    console.open(managed.http)
    console.log_in(ADMIN_KEY)
    page.get_by_role("spinbutton", name="Workers").fill("2")
    operate(console, "Scale")
    expect(page.locator("#workers tr")).to_have_count(2)
    before = {worker["pid"] for worker in report(managed)["workers"]}
    console.run()
    operate(console, "Reload", "Reload shout?")
    expect(console.page.locator("#stale")).to_be_visible()
    assert {each["pid"] for each in report(managed)["workers"] if each["state"] == "ready"}.isdisjoint(before)

    page.get_by_role("button", name="Unload").focus()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Cancel").locator("visible=true")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Unload")).to_be_focused()
    assert report(managed)["state"] == "ready"
    operate(console, "Unload", "requests fail until it is loaded again")
    assert report(managed)["state"] == "unloaded"
    operate(console, "Load", "This serves version 2")
    console.run()


def test_input_outlasts_a_new_signature_but_not_its_key(console, managed, tmp_path):
    write_files(tmp_path, {"shout/2/model.py": "def predict(text: str, loud: bool = False) -> str: return text"})
    console.open(managed.http)
    console.log_in(ADMIN_KEY)
    console.field("text").fill("mine")
    operate(console, "Serve version 2", "It gets all of the traffic")
    expect(console.field("loud")).to_be_visible()
    expect(console.field("text")).to_have_value("mine")
    console.page.evaluate("sessionStorage.setItem(sessionStorage.key(0), 'revoked')")
    console.log_in(KEY)
    expect(console.field("text")).to_have_value("hello")


def test_a_failed_operation_says_why(console, managed, tmp_path):
    write_files(tmp_path, {"shout/2/model.py": "raise RuntimeError('no weights')\ndef predict(text: str) -> str: ..."})
    console.open(managed.http)
    console.log_in(ADMIN_KEY)
    console.press("Serve version 2")
    console.press("Confirm")
    expect(console.page.locator("#op-outcome")).to_contain_text(re.compile("failed.*no weights", re.S))
    console.run()


def test_errors_restarts_and_the_fast_path_are_shown(console, server):
    page = console.page
    console.open(server.http, "churn")
    expect(page.locator("#execution")).to_contain_text("Fast path: on. The fast path runs")
    server.post("/v1/models/churn:predict", {"instances": [{"age": MARKUP, "plan": "plus"}]}, {"X-Request-Id": "<i>7"})
    expect(page.locator("#errors li").first).to_contain_text(re.compile("Bad request.*request <i>7input 'age'.*<img"))
    expect(page.locator("main").locator("b, i, img")).to_have_count(0)

    console.open(server.http, "strict")
    expect(page.locator("#name")).to_have_text("strict")
    expect(page.locator("#execution")).to_be_hidden()
    server.workers("strict")[0].kill()
    expect(page.locator("#workers td").nth(3)).to_have_text("1")


def test_a_thousand_models_are_searched_by_keyboard(console, tmp_path):
    write_files(tmp_path, {f"store-{number:04}.py": "def predict(x: int) -> int: return x" for number in range(1000)})
    with serve(tmp_path, "--model-control-mode=on-demand") as server:
        page, links = console.page, console.page.locator("#models a")
        console.open(server.http)
        expect(page.locator("#list-count")).to_have_text("100 of 1,000 models")
        console.press("Show more")
        expect(links).to_have_count(500)
        page.keyboard.press("/")
        page.keyboard.type("099 STORE")
        expect(links).to_have_count(11)
        for key in ("ArrowDown", "ArrowDown", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#name")).to_have_text("store-0990")
        expect(links.nth(1)).to_be_focused()
        console.press("Load the model")
        console.run()
