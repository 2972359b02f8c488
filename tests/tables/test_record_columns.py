"""Tables that give a record input as a column for each key. The same rows as JSON are the reference."""

import decimal
import json

import pandas as pd
import pytest
from support.server import run_inferry, serve, write_files

import inferry

MODELS = {
    "home.py": """
        import datetime, enum
        from pydantic import BaseModel, Field

        class Kind(str, enum.Enum):
            FLAT = "1"
            HOUSE = "2"

        class Home(BaseModel):
            area: float = Field(gt=0)
            zip_code: str = Field(alias="zipCode")
            built: datetime.date | None
            rooms: int = 1
            kind: Kind = Kind.FLAT
            is_new: bool = False
            tax: float | None = None
            tags: list[str] = []

        def predict(home: Home) -> str:
            return repr(home)
    """,
    "order.py": """
        import dataclasses
        from typing import Literal

        @dataclasses.dataclass
        class Order:
            size: Literal["8", "10"]
            price: float | None = None

        def predict(order: Order, count: int) -> str:
            return f"{order.size!r} {order.price} {count}"
    """,
    "review.py": """
        from typing import TypedDict

        class Review(TypedDict):
            review: str
            stars: int

        def predict(review: Review) -> str:
            return review["review"] * review["stars"]
    """,
    "income.py": """
        from decimal import Decimal
        from typing import Literal
        from pydantic import AliasChoices, BaseModel, Field

        class Address(BaseModel):
            city: str

        class Person(BaseModel):
            monthly_income: Decimal = Field(0, validation_alias=AliasChoices("monthlyIncome", "salary"))
            code: int | str = 0
            limit: int | Literal["auto"] | None = 5
            address: Address | None = None

        def predict(person: Person) -> str:
            return f"{person.monthly_income} {person.code!r} {person.limit}"
    """,
    "amount.py": """
        from decimal import Decimal

        def predict(amount: Decimal | None) -> str:
            return f"<{amount}>"
    """,
    "extra.py": """
        from pydantic import BaseModel

        class Row(BaseModel, extra="allow"):
            a: int

        def predict(row: Row) -> str:
            return str(row)
    """,
    "pair.py": """
        from typing import TypedDict

        class Point(TypedDict):
            x: int

        def predict(a: Point, b: Point) -> int:
            return a["x"] - b["x"]
    """,
    "limited.py": """
        from typing import TypedDict

        class Limits(TypedDict):
            size: int

        def predict(text: str, limits: Limits | None = None) -> str:
            return text[: limits["size"]] if limits else text
    """,
}
HOMES = [
    {"area": 1250.5, "zipCode": "0123", "built": "2024-03-25", "rooms": 3, "kind": "2", "is_new": True, "tax": 0.5},
    {"area": 40, "zipCode": "8000", "built": None, "tags": ["old"]},
]
LONG_AMOUNT = decimal.Decimal("12345678901234567890.10")
CLEAN = (
    'area,zipCode,built,rooms,kind,is_new,tax,tags\n1250.5,0123,2024-03-25,3,2,true,0.5,\n40,8000,,,,,,"[""old""]"\n'
)
UNTIDY = (
    "Homes\n\nId;Tags;Area;ZIPCODE;Built;Rooms;Kind;Is new;Tax\n"
    "7;;1.250,5;0123;25.03.2024;3;2;yes;0,5\n"
    '8;"[""old""]";40;8000;;;;;NaN\n'
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(write_files(tmp_path_factory.mktemp("models"), MODELS)) as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return server.post("/v1/models/home:predict", {"instances": HOMES}).json["predictions"]


def post(server, model, text):
    return server.post(f"/v1/models/{model}:predict", text.encode(), {"Content-Type": "text/csv"})


@pytest.mark.parametrize(
    "text",
    [CLEAN, UNTIDY, CLEAN.partition("\n")[2], pd.DataFrame({"home": map(json.dumps, HOMES)}).to_csv()],
    ids=["clean", "untidy", "no header", "one column of JSON"],
)
def test_a_table_gives_the_answers_of_its_rows_as_json(server, expected, text):
    assert post(server, "home", text).json == {"predictions": expected}


@pytest.mark.parametrize(
    ("model", "text", "answers"),
    [
        ("order", "count,size,price\n2,8,1.5\n3,10,\n", ["'8' 1.5 2", "'10' None 3"]),
        ("order", "count,size\n2,8\n", ["'8' None 2"]),
        ("review", 'review,stars\n"{""review"": ""ok"", ""stars"": 2}",9\n', ["okok"]),
        ("income", "Monthly income;code\n1.250,5;12E3\n", ["1250.5 '12E3' 5"]),
        ("income", "salary,limit\n7.5,\n,auto\n,3\n", ["7.5 0 None", "0 0 auto", "0 0 3"]),
        ("income", f"salary,code\n{LONG_AMOUNT},a\n", [f"{LONG_AMOUNT} 'a' 5"]),
        ("amount", f"id,amount\n1,{LONG_AMOUNT}\n2,5\n3,NaN\n", [f"<{LONG_AMOUNT}>", "<5>", "<None>"]),
        ("amount", "id;amount\n1;1.250,50 €\n2;(€0,10)\n3;\n", ["<1250.50>", "<-0.10>", "<None>"]),
        ("order", "count,size\n9007199254740993.0,8\n", ["'8' None 9007199254740993"]),
        ("extra", "a,b,c\n1,2,x\n", ["a=1 b=2 c='x'"]),
        ("pair", 'a,b,x\n"{""x"": 5}","{""x"": 3}",9\n', [2]),
        ("limited", "text,size\nwhole,1\n", ["whole"]),
    ],
)
def test_columns_go_to_the_inputs_and_keys_that_they_name(server, model, text, answers):
    assert post(server, model, text).json == {"predictions": answers}


@pytest.mark.parametrize(
    ("model", "text", "message"),
    [
        ("home", "area,built\n5,\n", "there is no column 'zipCode'"),
        ("home", "size,postcode\n5,8000\n", "there is no column 'area' (nor 2 more"),
        ("home", "area,zipCode,built\n5,1,\n,1,\n", "line 3: column 'area': expected a value"),
        ("home", "area,zipCode,built\n5,1,\n\n-5,1,\n", "line 4: input 'home': area: Input should be greater than 0"),
        ("home", "area,zipCode,built,room\n5,1,,2\n", "there is no column 'rooms', but there is 'room'"),
        ("income", "code,address.city\n1,Bern\n", "'address.city' seems to be a part of 'address'"),
        ("income", "code;salary\n1;1.250\n", "may have a decimal mark or a thousands separator"),
        ("amount", "id,amount\n1,5\n2,5 kg\n", "line 3: column 'amount': expected a number, got '5 kg'"),
        ("amount", "id,amount\na,1.50\nb,\nTotal,1.50\n", "line 4: this is a row of totals ('Total')"),
        ("income", "id;salary\na;1,50\nb;2,25\nc;4\n;7,75\n", "its numbers are the sums of the columns"),
        ("order", "count,size\n1e-99999999999999999999,8\n", "expected a whole number"),
        ("order", "count,size,price\n2,8,inf\n", "price"),
        ("pair", "x,y,z\n1,2,3\n", "there is no column 'a'"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_with_the_cause(server, model, text, message):
    reply = post(server, model, text)
    assert reply.status == 400
    assert message in reply.json["error"]


@pytest.mark.parametrize("name", ["homes.csv", "homes.parquet", "homes.xlsx"])
def test_a_file_is_scored_and_its_bad_rows_are_rejected(server, expected, tmp_path, name):
    frame = pd.DataFrame([HOMES[0], HOMES[0] | {"area": -1}, HOMES[1] | {"tags": None}]).rename(columns={"area": "m2"})
    source, scores = tmp_path / name, tmp_path / "scores.csv"
    getattr(frame, f"to_{source.suffix[1:]}".replace("xlsx", "excel"))(source, index=False)
    run = run_inferry("batch", "home", source, "-o", scores, "--column", "area=m2", "--url", server.http)
    assert run.returncode == 3, run.stderr
    assert pd.read_csv(scores)["output"].tolist() == [expected[0], expected[1].replace("['old']", "[]")]
    assert "area: Input should be greater than 0" in (tmp_path / "scores.rejects.csv").read_text()


def scored(server, model, source, *flags):
    """Return the outputs of `inferry batch`, and what it has said."""
    run = run_inferry("batch", model, source, "-o", scores := source.with_name("out.csv"), *flags, "--url", server.http)
    assert run.returncode == 0, run.stderr
    return pd.read_csv(scores)["output"].tolist(), run.stderr


@pytest.mark.parametrize("flag", ["--keep", "--ignore"])
def test_one_column_of_json_beside_a_column_that_is_set_aside_is_the_record(server, tmp_path, flag):
    pd.DataFrame({"code": [1], "payload": ['{"code": 2}']}).to_csv(source := tmp_path / "in.csv", index=False)
    assert scored(server, "income", source, flag, "code")[0] == ["0 2 5"]


def test_a_parquet_decimal_is_exact_and_keys_with_no_column_are_reported(server, tmp_path):
    pd.DataFrame({"salary": [LONG_AMOUNT]}).to_parquet(source := tmp_path / "in.parquet")
    outputs, said = scored(server, "income", source)
    assert outputs == [f"{LONG_AMOUNT} 0 5"]
    assert "get their defaults: 'address', 'code', 'limit'" in said


def test_a_parquet_decimal_is_the_nearest_float_to_a_key_that_takes_floats(server, tmp_path):
    order = {"count": [2], "size": ["8"], "price": [decimal.Decimal("19.90")]}
    pd.DataFrame(order).to_parquet(source := tmp_path / "in.parquet")
    assert scored(server, "order", source)[0] == ["'8' 19.9 2"]


@pytest.mark.parametrize("column", [list, pd.Series])
def test_the_client_keeps_the_digits_of_a_column_of_decimals(server, column):
    with inferry.Client(f"http://{server.http}") as client:
        outputs = client.model("amount").predict(amount=column([LONG_AMOUNT]))
    assert outputs["output"].tolist() == [f"<{LONG_AMOUNT}>"]


def test_a_decimal_as_json_text_is_exact_and_the_published_example_works(server):
    path = "/v1/models/amount:predict"
    assert server.post(path, {"instances": [{"amount": str(LONG_AMOUNT)}]}).json["predictions"] == [f"<{LONG_AMOUNT}>"]
    request = server.get("/openapi.json").json["paths"][path]["post"]["requestBody"]["content"]["application/json"]
    assert server.post(path, request["example"]).json["predictions"] == ["<1.5>"]
