"""Models with hints from pydantic, polars, PyTorch and `datetime` in the console."""

import pytest
from playwright.sync_api import expect
from support.server import serve, write_files

MODELS = {
    "home.py": """
        from pydantic import BaseModel, Field

        class Home(BaseModel):
            area: float = Field(gt=0, description="In square metres.")
            rooms: int = 1

        def predict(home: Home) -> float:
            return home.area / home.rooms
    """,
    "table.py": """
        from typing import Annotated
        import inferry, polars as pl

        def predict(table: Annotated[pl.DataFrame, inferry.Columns(size=int, city=str)]) -> pl.Series:
            return table["size"] + table["city"].str.len_chars()
    """,
    "tensor.py": """
        from typing import Annotated
        import inferry, torch

        def predict(x: Annotated[torch.Tensor, inferry.Tensor("float32", (-1, 2))]) -> torch.Tensor:
            return x.sum(dim=1) + 123
    """,
    "day.py": """
        from datetime import date, timedelta

        def predict(day: date) -> date:
            return day + timedelta(days=1)
    """,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(write_files(tmp_path_factory.mktemp("models"), MODELS)) as running:
        yield running


@pytest.mark.parametrize(
    ("model", "values", "answer"),
    [
        ("home", {"home": '{"area": 75, "rooms": 2}'}, "37.5"),
        ("table", {"size": "40", "city": "Bern"}, "44"),
        ("tensor", {}, "125"),  # The form begins with a sample of ones.
        ("day", {"day": "2024-02-28"}, "2024-02-29"),
    ],
)
def test_a_model_runs_from_its_form(console, server, model, values, answer):
    console.open(server.http, model)
    for name, value in values.items():
        console.field(name).fill(value)
    console.run()
    expect(console.output("output")).to_contain_text(answer)


def test_a_records_keys_are_described_and_a_refusal_names_the_key(console, server):
    console.open(server.http, "home")
    fields = console.page.locator("#fields")
    expect(fields).to_contain_text("area (number, above 0, In square metres.); rooms (integer, optional)")
    console.field("home").fill('{"area": 0}')
    console.press("Run")
    expect(fields).to_contain_text("Input should be greater than 0")


def test_a_file_with_a_column_for_each_key_is_scored(console, server, tmp_path):
    (path := tmp_path / "homes.csv").write_text("Street;Area;Rooms\nHigh;75,5;2\nLow;0;1\nMain;20;\n")
    console.open(server.http, "home")
    console.choose("Score a file")
    console.page.locator("#file").set_input_files(path)
    expect(console.page.locator("#file-outcome")).to_have_text("Version 1 scored 2 of 3 rows")
    rows = console.page.get_by_role("group", name="Rows", exact=True).locator("tbody tr")
    expect(rows).to_contain_text(["37.75", "not scored", "20"])
    expect(console.page.get_by_role("group", name="1 bad row")).to_contain_text("area: Input should be greater than 0")
