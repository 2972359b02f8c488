"""Each kind of hint, served by a real server and compared with a direct call."""

import dataclasses
import runpy
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from support.server import serve, write_files
from support.tables import ROUTES, ask, assert_same

IMPORTS = """
import asyncio, dataclasses, enum
from typing import *
import numpy as np
import inferry
"""
MODELS = {
    "repeat": """
        def predict(text: str, repeat: int = 1) -> str:
            if text == "rude":
                raise inferry.InvalidInput("be polite")
            return text * repeat
    """,
    "whole": """
        def predict(x: np.ndarray) -> np.ndarray:
            return x.T
    """,
    "declared": """
        def predict(x: Annotated[np.ndarray, inferry.Tensor("float32", (-1, 2))]) -> np.ndarray:
            x *= 2
            return x
    """,
    "scalars": """
        class Seen(NamedTuple):
            types: str
            total: float
            data: bytes

        def predict(text: str, data: bytes, count: int, weight: float, flag: bool) -> Seen:
            types = " ".join(type(value).__name__ for value in (text, data, count, weight, flag))
            return Seen(types, count * weight + flag, data + text.encode())
    """,
    "options": """
        class Tone(enum.Enum):
            LOW = "low"
            HIGH = "high"

        async def predict(
            text: str, scale: float = 1.0, top: int | None = None, tone: Tone = Tone.LOW,
            side: Literal["left", "right"] = "left", loud=False,
        ) -> str:
            await asyncio.sleep(0)
            return repr((text, scale, top, tone.name, side, loud))
    """,
    "optional": """
        def predict(x: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
            return x if mask is None else x * mask
    """,
    "chat": """
        class Message(TypedDict):
            role: Literal["user", "system"]
            text: str

        @dataclasses.dataclass
        class Style:
            separator: str = " "

        @dataclasses.dataclass
        class Answer:
            text: str
            lengths: list[int]

        def predict(messages: list[Message], style: Style | None = None) -> Answer:
            texts = [message["text"] for message in messages]
            return Answer((style or Style()).separator.join(texts), list(map(len, texts)))
    """,
    "table": """
        import pandas as pd

        Sales = Annotated[pd.DataFrame, inferry.Columns(amount=float, items=int, country="category", note=str)]

        def predict(sales: Sales) -> pd.DataFrame:
            assert list(sales) == ["amount", "items", "country", "note"]
            return sales.assign(country=sales.country.cat.rename_categories(str.upper), items=sales["items"] * 2)
    """,
    "any_table": """
        import pandas as pd

        @inferry.batched
        def predict(table: pd.DataFrame) -> np.ndarray:
            return table.isna().sum(axis=1).to_numpy()
    """,
    "stateful/model": """
        class Greeter(inferry.Model):
            async def load(self):
                self.loop = asyncio.get_running_loop()
                self.greeting = (self.directory / "greeting.txt").read_text()

            async def predict(self, name: str) -> str:
                assert asyncio.get_running_loop() is self.loop
                return f"{self.greeting}, {name}{self.settings['mark']} ({self.device})"
    """,
    "joined": """
        @inferry.batched(max_size=4)
        def predict(text: list[str], suffix: str = "") -> list[dict]:
            if "rude" in text:
                raise inferry.InvalidInput("be polite")
            return [{"text": one + suffix, "codes": np.array(list(one.encode())), "among": len(text)} for one in text]
    """,
    "stacked": """
        @inferry.batched(max_size=4)
        def predict(x: np.ndarray) -> dict[str, np.ndarray]:
            return {"double": x * 2, "among": np.full(len(x), len(x))}
    """,
    "faulty": """
        @inferry.batched
        def predict(fault: list[str]) -> list[int]:
            return {"short": [], "text": ["one"], "fraction": [1.5], "none": [None]}[fault[0]]
    """,
}
#: A batch leaves only once it is full, so a test knows which requests share it.
WAIT_UNTIL_FULL = "max_wait_ms = 60000"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = {f"{name}.py": IMPORTS + textwrap.dedent(source) for name, source in MODELS.items()}
    files |= {"stateful/greeting.txt": "Hello", "stateful/inferry.toml": "[settings]\nmark = '!'"}
    files |= {"joined.toml": WAIT_UNTIL_FULL, "stacked.toml": WAIT_UNTIL_FULL}
    return write_files(tmp_path_factory.mktemp("models"), files)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as server:
        yield server


@pytest.fixture(scope="module")
def direct(folder):
    return lambda name: runpy.run_path(str(folder / f"{name}.py"))["predict"]


def predictions(reply):
    assert reply.status == 200, reply.body
    return reply.json["predictions"]


def together(server, model, *requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: server.post(f"/v1/models/{model}:predict", request), requests))


@pytest.mark.parametrize("route", ROUTES)
def test_a_function_of_text_is_called_once_a_row(server, direct, route):
    texts = ["a", "naïve 日本"]
    got = ask(server, route, "repeat", {"text": np.array(texts, object)}, ["output"])
    assert_same(got["output"], [direct("repeat")(text) for text in texts])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64"])
def test_an_array_is_handed_over_whole_in_its_own_datatype(server, direct, dtype):
    x = np.arange(24).reshape(2, 3, 4).astype(dtype)
    got = ask(server, "grpc", "whole", {"x": x}, ["output"])["output"]
    np.testing.assert_array_equal(got, direct("whole")(x), strict=True)


@pytest.mark.parametrize("route", ROUTES)
def test_a_model_may_write_to_its_declared_array(server, direct, route):
    x = np.array([[0.96, 2], [3, 555557.5]], np.float32)
    assert_same(ask(server, route, "declared", {"x": x}, ["output"])["output"], direct("declared")(x.copy()))


def test_scalars_arrive_as_their_python_types_and_a_named_tuple_gives_one_output_a_field(server):
    row = {"text": "a", "data": {"b64": "/wA="}, "count": 3.0, "weight": 2, "flag": True}
    expected = {"types": "str bytes int float bool", "total": 7.0, "data": {"b64": "/wBh"}}
    assert predictions(server.predict("scalars", [row])) == [expected]


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({}, (1.0, None, "LOW", "left", False)),
        ({"scale": 2, "top": 3}, (2.0, 3, "LOW", "left", False)),
        ({"top": None, "tone": "high", "side": "right", "loud": True}, (1.0, None, "HIGH", "right", True)),
    ],
)
def test_an_option_comes_from_the_parameters_or_from_an_input_of_its_name(server, options, seen):
    expected = [repr(("a", *seen))]
    assert predictions(server.predict("options", ["a"], parameters=options)) == expected
    assert predictions(server.predict("options", [{"text": "a", **options}])) == expected


def test_an_optional_input_may_be_left_out(server):
    assert predictions(server.predict("optional", [[1, 2]])) == [[1, 2]]
    assert predictions(server.predict("optional", [{"x": [1, 2], "mask": [0, 1]}])) == [[0, 2]]


def test_structured_values_are_real_json_on_the_json_route(server, direct):
    messages = [{"role": "system", "text": "be brief"}, {"role": "user", "text": "hé"}]
    rows = [{"messages": messages, "style": {"separator": "|"}}, {"messages": messages[:1]}]
    expected = [{"text": "be brief|hé", "lengths": [8, 2]}, dataclasses.asdict(direct("chat")(messages[:1]))]
    assert predictions(server.predict("chat", rows)) == expected
    assert predictions(server.predict("chat", [messages[:1]])) == expected[1:]


@pytest.mark.parametrize("route", ["http", "grpc"])
def test_structured_values_are_json_text_inside_a_tensor(server, route):
    inputs = {"messages": np.array(['[{"role": "user", "text": "hi"}]', "[]"], object)}
    got = ask(server, route, "chat", inputs, ["text", "lengths"])
    assert (got["text"].tolist(), got["lengths"].tolist()) == (["hi", ""], ["[2]", "[]"])


def test_a_declared_table_keeps_its_column_order_types_and_empty_cells(server):
    rows = [
        {"note": "", "country": "fr", "items": 2**53 + 1, "amount": None},
        {"amount": 1.5, "items": None, "country": None, "note": None},
    ]
    assert predictions(server.predict("table", rows)) == [
        {"amount": None, "items": 2**54 + 2, "country": "FR", "note": ""},
        {"amount": 1.5, "items": None, "country": None, "note": None},
    ]


def test_an_undeclared_table_takes_any_columns(server, direct):
    table = pd.DataFrame({"a": [1.0, None, None], "b": ["x", "y", None], "c": [True, False, True]})
    assert_same(ask(server, "v1", "any_table", table, ["output"])["output"], direct("any_table")(table))


def test_a_model_class_loads_with_its_directory_and_settings_and_keeps_one_event_loop(server):
    assert predictions(server.predict("stateful", ["Ada"])) == ["Hello, Ada! (cpu)"]


def test_batched_rows_of_several_requests_share_a_call_though_their_results_differ_in_shape(server):
    short, long = together(server, "joined", {"instances": ["a", "b", "c"]}, {"instances": ["de"]})
    assert predictions(short) == [{"text": text, "codes": [ord(text)], "among": 4} for text in "abc"]
    assert predictions(long) == [{"text": "de", "codes": [100, 101], "among": 4}]


def test_batched_arrays_are_joined_along_the_first_axis(server):
    replies = together(server, "stacked", *({"instances": [[n, 1], [n, 2]]} for n in (10, 20)))
    for n, reply in zip((10, 20), replies, strict=True):
        assert predictions(reply) == [{"double": [2 * n, 2], "among": 4}, {"double": [2 * n, 4], "among": 4}]


def test_an_option_of_a_batched_function_gets_no_outer_list(server):
    reply = server.predict("joined", list("abcd"), parameters={"suffix": "!"}, outputs=["text"])
    assert predictions(reply) == ["a!", "b!", "c!", "d!"]


def test_invalid_input_raised_in_a_batch_reaches_that_caller_only(server):
    rude, polite = together(server, "joined", {"instances": ["rude"]}, {"instances": ["a", "b", "c"]})
    assert (rude.status, rude.error) == (400, "be polite")
    assert [row["text"] for row in predictions(polite)] == ["a", "b", "c"]


def test_results_of_unequal_shape_within_one_request_are_an_error(server):
    reply = server.predict("joined", ["a", "b", "c", "de"])
    assert reply.status == 500
    assert "output 'codes': the rows of one request must be alike" in reply.error


@pytest.mark.parametrize(
    ("model", "instances", "parameters", "message"),
    [
        ("repeat", ["rude"], {}, "be polite"),
        ("repeat", [7], {}, "input 'text': expected a string, got 7"),
        ("repeat", ["a", None], {}, "input 'text': expected a value, got null"),
        ("repeat", [{"txet": "a"}], {}, "did you mean 'text'?"),
        ("repeat", ["a"], {"repeat": "2"}, "option 'repeat': expected int, got '2'"),
        ("repeat", ["a"], {"repaet": 2}, "did you mean 'repeat'?"),
        ("repeat", [{"text": "a", "repeat": n} for n in (1, 2)], {}, "expected one value for the whole request"),
        ("options", ["a"], {"tone": "mid"}, "option 'tone': expected one of ['low', 'high'], got 'mid'"),
        ("declared", [[1, 2, 3]], {}, "input 'x': expected [-1, 2], got [1, 3]"),
        ("declared", [["1", "2"]], {}, "input 'x': expected a number (FP32), got '1'"),
        ("chat", [[], [{"role": "bot", "text": ""}]], {}, "instance 1: input 'messages': Invalid enum value 'bot'"),
        ("chat", [[{"role": "user"}]], {}, "missing required field `text`"),
        ("table", [{"amount": 1, "items": 1.5, "country": "", "note": ""}], {}, "input 'items': expected a whole"),
        ("table", [{"amount": 1, "items": 1, "country": ""}], {}, "missing input 'note'"),
    ],
)
def test_a_request_that_breaks_the_signature_is_told_how(server, model, instances, parameters, message):
    reply = server.predict(model, instances, parameters=parameters)
    assert reply.status == 400
    assert message in reply.error


def test_unequal_row_counts_are_refused(server):
    inputs = [
        {"name": "messages", "datatype": "BYTES", "shape": [2], "data": ["[]", "[]"]},
        {"name": "style", "datatype": "BYTES", "shape": [1], "data": ["{}"]},
    ]
    reply = server.post("/v2/models/chat/infer", {"inputs": inputs})
    assert (reply.status, reply.error) == (400, "input 'style': expected 2 rows, as in 'messages', got 1")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("short", "returned 0 rows of 'output' for 1 rows"),
        ("text", "output 'output': expected a whole number (INT64), got 'one'"),
        ("fraction", "got 1.5"),
        ("none", "expected a value, got None at row 0"),
        ("unknown", "KeyError: 'unknown'"),
    ],
)
def test_a_model_that_raises_or_breaks_its_own_hint_is_blamed(server, fault, message):
    reply = server.predict("faulty", [fault])
    assert reply.status == 500
    assert message in reply.error
