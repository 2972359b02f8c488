"""Hints from pydantic, FastAPI, polars and `datetime`, through a real server. A FastAPI app is the reference."""

import datetime
import importlib.util
import json
import uuid

import numpy as np
import polars as pl
import pytest
import tritonclient.http as triton
from fastapi import Depends, Header, Request
from fastapi.testclient import TestClient
from support.server import run_inferry, serve, write_files

import inferry
from inferry.authoring.method import Method
from inferry.core.values import from_nested
from inferry.protocols.samples import _grey_image

APP = """
import datetime, functools
from typing import Annotated, Literal
from fastapi import Depends, FastAPI, HTTPException, Query
from pydantic import BaseModel, ConfigDict, Field, computed_field, field_validator, model_validator

app = FastAPI()

class Address(BaseModel):
    zip_code: str = Field(alias="zipCode", pattern="^[0-9]{4}$", examples=["3000"])

class Home(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True)
    area: float = Field(gt=0, description="In square metres.")
    rooms: int = 1
    kind: Literal["flat", "house"] = "flat"
    city: str
    built: datetime.date
    address: Address

    @field_validator("city")
    @classmethod
    def capitalised(cls, city):
        if not city.isalpha():
            raise ValueError("a city has only letters")
        return city.title()

    @model_validator(mode="after")
    def has_room(self):
        if self.rooms > self.area:
            raise ValueError("more rooms than square metres")
        return self

class Quote(BaseModel):
    price: float = Field(serialization_alias="priceInFrancs")
    city: str
    valid_until: datetime.date
    address: Address
    note: str | None = None

    @computed_field
    def band(self) -> int:
        return int(self.price // 1000)

@functools.lru_cache
def get_rate():
    return 100

@app.post("/predict", response_model=Quote)
async def predict(home: Home, rate: Annotated[int, Depends(get_rate)], markup: float = Query(1, ge=1, alias="mark-up")):
    if home.kind == "house":
        raise HTTPException(422, "houses are not priced")
    valid_until = home.built + datetime.timedelta(days=1)
    return {"price": home.area * rate * markup, "city": home.city, "valid_until": valid_until,
            "address": home.address, "margin": "secret"}
"""
MODELS = {
    "app.py": APP,
    "batch.py": """
        import inferry, pydantic

        class Item(pydantic.BaseModel):
            size: pydantic.PositiveInt

        class Answer(pydantic.BaseModel):
            double: int
            others: list[Item]

        @inferry.batched
        def predict(item: list[Item]) -> list[Answer]:
            return [Answer(double=each.size * 2, others=[each]) for each in item]
    """,
    "unhinted.py": """
        import datetime, pydantic

        class Answer(pydantic.BaseModel):
            size: int = pydantic.Field(serialization_alias="Size")
            at: datetime.date

        def predict(text: str):
            return Answer(size=len(text), at=datetime.date(2025, 1, 2))
    """,
    "upload.py": """
        from fastapi import File, UploadFile

        async def predict(file: UploadFile = File(...)) -> str:
            return f"{file.content_type} {len(await file.read())}"
    """,
    "table.py": """
        from typing import Annotated
        import inferry, polars as pl

        def predict(table: Annotated[pl.DataFrame, inferry.Columns(n=int, x=float, city="category", day="datetime")]):
            return table.select(
                pl.col("n") * 2, pl.col("x").is_null(), pl.col("city").cast(pl.String), pl.col("day").dt.date()
            )
    """,
    "open_table.py": """
        import polars as pl

        def predict(table: pl.DataFrame) -> pl.Series:
            return table["a"] + table["b"].str.len_chars()
    """,
    "dates.py": """
        from datetime import date, datetime, timedelta
        from typing import TypedDict

        class Later(TypedDict):
            day: date
            moment: datetime

        def predict(day: date, moment: datetime) -> Later:
            return {"day": day + timedelta(days=1), "moment": moment + timedelta(hours=1)}
    """,
    "hidden.py": """
        from fastapi import FastAPI
        from pydantic import BaseModel

        app = FastAPI()

        class Payload(BaseModel):
            data: dict = {}
            k: int = 1
            secret: str = "secret"
            note: str | None = None

        @app.post("/", response_model=Payload, response_model_exclude={"secret"}, response_model_exclude_none=True)
        def predict(data: Payload, tags: list[str] = []):
            return data
    """,
    "responses.py": """
        import decimal, uuid
        from fastapi.responses import JSONResponse

        def predict(status: int) -> JSONResponse:
            if status:
                return JSONResponse({"status": status, "ok": True}, status)
            return {"id": uuid.UUID(int=0), "sum": decimal.Decimal("1.5")}
    """,
    "loose.py": """
        from fastapi import FastAPI

        app = FastAPI()

        @app.post("/")
        def predict(data: dict):
            return {"keys": set(data), **data}
    """,
    "embedded.py": """
        from fastapi import Body, FastAPI

        app = FastAPI()

        @app.post("/")
        def predict(data: dict = Body(embed=True)) -> list[str]:
            return list(data)
    """,
    "vector.py": "def predict(x: list[float]) -> float:\n    return sum(x)",
}
HOME = {"area": 50, "city": " bern ", "built": "2020-02-28", "address": {"zipCode": "3000"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), MODELS)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with inferry.Client(f"http://{server.http}") as client:
        yield client


@pytest.fixture(scope="module")
def fastapi_app(folder):
    spec = importlib.util.spec_from_file_location("app", folder / "app.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return TestClient(module.app)


@pytest.mark.parametrize(
    ("changes", "query", "named"),
    [
        ({}, "", None),
        ({"area": "50.5", "unknown": 1}, "?mark-up=2", None),
        ({"area": -1}, "", "area: Input should be greater than 0"),
        ({"city": "b3rn"}, "", "city: Value error, a city has only letters"),
        ({"rooms": 99}, "", "more rooms than square metres"),
        ({"address": {"zip_code": "3000"}}, "", "address.zipCode: Field required"),
        ({"built": "soon"}, "", "built: "),
        ({"kind": "house"}, "", "houses are not priced"),
        ({}, "?mark-up=0.5", "option 'mark-up'"),
    ],
)
def test_a_route_of_a_fastapi_app_answers_as_it_does_there(server, fastapi_app, changes, query, named):
    theirs = fastapi_app.post(f"/predict{query}", json=HOME | changes)
    ours = server.post(f"/v1/models/app:predict{query}", {"instances": [HOME | changes]})
    if named is None:
        assert ours.json == {"predictions": [theirs.json()]}
        assert b"secret" not in ours.body
    else:
        assert (theirs.status_code, ours.status) == (422, 400)
        assert named in ours.error


def test_a_pydantic_model_is_in_the_openapi_document_with_an_example_that_works(server):
    document = server.get("/openapi.json").json
    content = document["paths"]["/v1/models/app:predict"]["post"]["requestBody"]["content"]["application/json"]
    assert '"exclusiveMinimum": 0' in json.dumps(content["schema"])
    assert "zipCode" in document["components"]["schemas"]["Address"]["properties"]
    assert "#/$defs" not in json.dumps(document)
    assert server.post("/v1/models/app:predict", content["example"]).json["predictions"][0]["city"] == "Hello"


def test_pydantic_models_are_batched_and_need_no_result_hint(server):
    rows = [{"size": 1}, {"size": 2}]
    assert server.predict("batch", rows).json["predictions"] == [
        {"double": 2 * it["size"], "others": [it]} for it in rows
    ]
    assert (
        server.predict("batch", [*rows, {"size": 0}]).error
        == "instance 2: input 'item': size: Input should be greater than 0"
    )
    assert server.predict("unhinted", ["abc"]).json["predictions"] == [{"Size": 3, "at": "2025-01-02"}]


def test_a_routes_exclusions_apply_and_a_field_may_have_its_parameters_name(server):
    for instance in ({"data": {"a": 7}}, {"data": {"data": {"a": 7}}}):
        assert server.predict("hidden", [instance]).json == {"predictions": [{"data": {"a": 7}, "k": 1}]}
    assert "may be the input or its field" in server.predict("hidden", [{"data": {"k": 7}}]).error
    assert "'tags' is an input" in server.post("/v1/models/hidden:predict?tags=a", {"instances": [{"k": 2}]}).error


def test_a_body_that_is_a_dict_may_have_its_parameters_name_as_a_key(server, folder, tmp_path):
    for body in ({"data": {"age": 41}}, {"data": [1, 2]}):
        assert server.predict("loose", [body]).json["predictions"] == [{"keys": ["data"], **body}]
    assert server.predict("embedded", [{"data": {"age": 41}}]).json["predictions"] == [["age"]]
    operation = server.get("/openapi.json").json["paths"]["/v1/models/loose:predict"]["post"]
    assert operation["requestBody"]["content"]["application/json"]["example"] == {"instances": [{}]}
    write_files(tmp_path, {"rows.jsonl": '{"data": {"age": 41}}'})
    run_inferry("batch", folder / "loose.py", tmp_path / "rows.jsonl", "-o", tmp_path / "scored.jsonl")
    assert json.loads((tmp_path / "scored.jsonl").read_text())["keys"] == ["data"]


def test_the_results_of_rows_may_differ_in_their_keys_and_types(server):
    assert server.predict("loose", [{"a": 1}, {"b": 0.5}, {"a": "low"}, {"a": True}]).json["predictions"] == [
        {"keys": ["a"], "a": 1, "b": None},
        {"keys": ["b"], "a": None, "b": 0.5},
        {"keys": ["a"], "a": "low", "b": None},
        {"keys": ["a"], "a": True, "b": None},
    ]


def test_results_with_too_many_different_keys_are_an_error():
    def predict(key: str):
        return {key: 1}

    keys = from_nested([str(number) for number in range(2001)])
    with pytest.raises(inferry.ModelError, match="2001 rows with 2001 different keys make over 4000000 values"):
        Method("predict", predict, None).call({"key": keys}, {}, 2001)


@pytest.mark.parametrize(
    "body",
    [
        {"instances": [{"k": 2}, {"note": "a"}]},
        {"dataframe_records": [{"k": 2}, {"note": "a"}]},
        {"dataframe_split": {"columns": ["k", "note"], "data": [[2, None], [1, "a"]]}},
        {"inputs": {"k": [2, 1], "note": [None, "a"]}},
    ],
)
def test_the_columns_of_an_mlflow_request_are_the_fields_of_a_record(server, body):
    reply = server.post("/mlflow/hidden/invocations", body, {"Content-Type": "application/json"})
    assert reply.json == {"predictions": [{"data": {}, "k": 2}, {"data": {}, "k": 1, "note": "a"}]}


def test_a_returned_response_is_a_result_or_an_error(server):
    assert server.predict("responses", [200]).json == {"predictions": [{"status": 200, "ok": True}]}
    assert [server.predict("responses", [status]).status for status in (404, 503)] == [400, 500]
    assert server.predict("responses", [0]).json["predictions"] == [{"id": str(uuid.UUID(int=0)), "sum": 1.5}]


def test_an_upload_file_gets_the_bytes_and_the_type_of_an_image(server):
    reply = server.post("/v1/models/upload:predict", _grey_image(), {"Content-Type": "image/png"})
    assert reply.json == {"predictions": [f"image/png {len(_grey_image())}"]}


def _user(token: str):
    return token


def _session():
    yield


@pytest.mark.parametrize(
    ("hint", "default", "message"),
    [
        (str, Header(), "does not see the HTTP request"),
        (Request, None, "does not see the HTTP request"),
        (str, Depends(_user), "_user takes 'token' from the request"),
        (str, Depends(_session), "_session is async or yields"),
    ],
)
def test_what_needs_the_http_request_fails_the_load(hint, default, message):
    def predict(x=default):
        return x

    predict.__annotations__ = {"x": hint}
    with pytest.raises(inferry.LoadError, match=f"parameter 'x': .*{message}"):
        Method("predict", predict, None)


def test_a_polars_frame_has_nulls_in_every_type(server, client):
    rows = [{"n": 1, "x": 0.5, "city": "Bern", "day": "2025-01-31"}, dict.fromkeys(("n", "x", "city", "day"))]
    assert server.predict("table", rows).json["predictions"] == [
        {"n": 2, "x": False, "city": "Bern", "day": "2025-01-31"},
        {"n": None, "x": True, "city": None, "day": None},
    ]
    frame = pl.DataFrame({"a": [1, None], "b": ["xy", "z"]})
    assert client.model("open_table").predict(frame)["output"].tolist() == [3, None]


def test_dates_travel_as_iso_text(server, client):
    row = {"day": "2024-02-28", "moment": "2025-01-31T23:30:00+01:00"}
    later = {"day": "2024-02-29", "moment": "2025-02-01T00:30:00+01:00"}
    assert server.predict("dates", [row]).json == {"predictions": [later]}
    assert "expected an ISO date" in server.predict("dates", [row | {"day": "2023-02-29"}]).error
    assert "no time of day" in server.predict("dates", [row | {"day": "2024-02-28T10:00"}]).error
    outputs = client.model("dates").predict(day=datetime.date(2024, 2, 28), moment=datetime.datetime(2025, 1, 1))
    assert [each.tolist() for each in outputs.values()] == [["2024-02-29"], ["2025-01-01T01:00:00"]]
    csv = server.post(
        "/v1/models/dates:predict", b"day;moment\n28.02.2024;31.01.2025 10:00\n", {"Content-Type": "text/csv"}
    )
    assert csv.json == {"predictions": [{"day": "2024-02-29", "moment": "2025-01-31T11:00:00"}]}


@pytest.mark.parametrize(
    ("values", "expected"),
    [(np.array([[1, 2], [3, 4.5]], "float32"), [3, 7.5]), (np.array([1, 2, 3]), [6]), (np.ones((2, 1)), [1, 1])],
)
def test_a_list_of_floats_takes_a_numeric_tensor(server, values, expected):
    tensor = triton.InferInput("x", values.shape, triton.np_to_triton_dtype(values.dtype)).set_data_from_numpy(values)
    with triton.InferenceServerClient(server.http) as client:
        assert client.infer("vector", [tensor]).as_numpy("output").tolist() == expected


def test_a_tensor_with_too_many_axes_for_a_list_is_refused(server):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1, 1], "data": [1]}
    assert "1 or 2 axes" in server.post("/v2/models/vector/infer", {"inputs": [tensor]}).error
