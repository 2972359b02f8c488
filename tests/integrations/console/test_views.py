"""Scoring a file and chatting in the console."""

import numpy as np
import pandas as pd
from playwright.sync_api import expect
from support.console_models import MARKUP, churn_pipeline

UNTIDY = "Customers\n\nName;Age;Plan\n=cmd();25,5;=basic\nZoë;old;plus\n<b><img src=x>;48;plus\nBo;30;gold\n"


def score(console, server, path):
    console.open(server.http, "churn")
    console.choose("Score a file")
    console.page.locator("#file").set_input_files(path)


def test_a_file_is_scored_shown_and_downloaded(console, server, tmp_path):
    (path := tmp_path / "customers.csv").write_text(UNTIDY)
    console.page.set_viewport_size({"width": 360, "height": 740})
    score(console, server, path)
    page = console.page
    expect(page.locator("#file-outcome")).to_have_text("Version 1 scored 2 of 4 rows")
    causes = page.get_by_role("group", name="2 bad rows").locator("tbody tr")
    expect(causes).to_contain_text(["5column 'Age'", "7input 'plan': unknown category 'gold'"])
    expect(page.get_by_role("group", name="Rows", exact=True).locator("tbody tr")).to_contain_text(
        ["4stays", "5not scoredZoë", "6leaves", "7not scored"]
    )
    expect(page.locator(".distributions h3")).to_have_text(["predict", "predict_proba of class stays"])
    expect(page.locator("main").locator("b, img")).to_have_count(0)
    assert console.fits_screen()

    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    assert download.value.suggested_filename == "customers-scored.csv"
    result = pd.read_csv(download.value.path())
    assert result["Name"].tolist()[:2] == ["'=cmd()", "Zoë"]
    assert result["error"].notna().tolist() == [False, True, False, True]
    expected = churn_pipeline().predict_proba(pd.DataFrame({"age": [25.5, 48], "plan": ["=basic", "plus"]}))
    np.testing.assert_allclose(result[["predict_proba_leaves", "predict_proba_stays"]].iloc[[0, 2]], expected)


def test_a_workbook_is_scored(console, server, tmp_path):
    pd.DataFrame({"plan": ["plus"] * 300, "age": range(300)}).to_excel(path := tmp_path / "book.xlsx", index=False)
    score(console, server, path)
    expect(console.page.locator("#file-outcome")).to_have_text("Version 1 scored 300 of 300 rows")
    expect(console.page.locator("#report")).to_contain_text("The first 200. The download has them all.")


def test_a_file_that_cannot_be_read_names_the_option_that_mends_it(console, server, tmp_path):
    (path := tmp_path / "old.csv").write_bytes("name,age,plan\nZoë,30,plus\n".encode("cp1252"))
    score(console, server, path)
    expect(console.page.locator("#report")).to_contain_text("the file option Encoding = “cp1252”")
    console.page.get_by_text("File options").click()
    console.page.get_by_label("Encoding").fill("cp1252")
    console.page.keyboard.press("Enter")
    expect(console.page.locator("#report tbody")).to_contain_text("Zoë")


def test_a_file_is_scored_with_the_models_options(console, server, tmp_path):
    (path := tmp_path / "sizes.csv").write_text("name,size\na,7\n")
    console.open(server.http, "strict")
    console.choose("Score a file")
    console.page.get_by_label("k", exact=True).fill("3")
    console.page.locator("#file").set_input_files(path)
    expect(console.page.locator("#report .predicted")).to_have_text(["21"])


def test_a_conversation_keeps_its_turns(console, server):
    console.page.set_viewport_size({"width": 360, "height": 740})
    console.open(server.http, "talk")
    page = console.page
    message, turns, outcome = (
        page.get_by_label("Message", exact=True),
        page.locator("#turns p"),
        page.locator("#chat-outcome"),
    )

    def say(text):
        message.fill(text)
        message.press("Enter")

    say(MARKUP)
    expect(turns).to_have_text([MARKUP, f"u={MARKUP};"])
    expect(page.locator("main").locator("b, img")).to_have_count(0)
    assert console.fits_screen()
    console.press("New chat")
    page.get_by_text("System message and options").click()
    page.get_by_label("System message").fill("brief")
    page.get_by_label("mark").fill(".")
    say("wait")
    expect(turns).to_have_text(["wait", "s=brief.u=wait."])
    console.press("Stop")
    expect(outcome).to_contain_text("Stopped")

    say("fail")
    expect(page.locator("#chat-error")).to_contain_text("no answer")
    expect(message).to_have_value("fail")
    say("more")
    expect(turns.last).to_have_text("s=brief.u=wait.a=s=brief.u=wait..u=more.")
    expect(turns).to_have_count(4)
    expect(page.locator("#turns .assistant .caption").first).to_contain_text("Stopped")
