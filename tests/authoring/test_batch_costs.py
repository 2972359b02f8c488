"""`@batched(cost=...)`: each call has rows of like cost within a budget, and each caller still gets their own."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.server import write_files

import inferry
from inferry.authoring.costs import Budget

MODELS = {
    "words.py": """
        import inferry

        @inferry.batched(max_size=8, cost=len, max_cost=12)
        def predict(word: list[str], suffix: str = "") -> dict[str, list[str]]:
            if "boom" in word:
                raise ValueError("boom")
            return {"upper": [each.upper() + suffix for each in word], "beside": [" ".join(word)] * len(word)}
    """,
    "words.toml": "max_wait_ms = 60000",
    "padded.py": """
        import numpy as np
        import inferry

        class Padded(inferry.Model):
            def load(self):
                self.weight = 2

            def size(self, x, count):
                return self.weight * count

            @inferry.batched(cost=size)
            async def predict(self, x: np.ndarray, count: list[int]) -> dict[str, np.ndarray]:
                return {"twice": 2 * x, "most": np.full(len(x), max(count))}
    """,
    "table.py": """
        import pandas as pd
        import inferry

        @inferry.batched(cost=lambda row: row["n"])
        def predict(table: pd.DataFrame) -> pd.DataFrame:
            return pd.DataFrame({"next": table["n"] + 1, "rows": len(table)})
    """,
    "short.py": """
        import inferry

        @inferry.batched(cost=lambda word: None if word == "odd" else len(word))
        def predict(word: list[str]) -> list[str]:
            return word[:1]
    """,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with inferry.Server(write_files(tmp_path_factory.mktemp("models"), MODELS)) as running:
        yield running


def test_callers_rows_meet_those_of_like_length_and_come_back_in_order(server):
    sent = [["aaaaaa", "b", "x" * 20], ["c", "dddddd"], ["eeeeee", "f", "g"]]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda words: server.model("words").predict(word=words, suffix="!"), sent))
    assert [each["upper"].tolist() for each in answers] == [[word.upper() + "!" for word in words] for words in sent]
    calls = {beside for each in answers for beside in each["beside"]}
    assert sorted(list(map(len, call.split())) for call in calls) == [[1, 1, 1, 1], [6], [6, 6], [20]]


def test_a_row_that_raises_fails_only_its_own_request(server):
    good = server.model("words").infer({"word": ["fine"] * 7})
    with pytest.raises(inferry.ModelError, match="boom"):
        server.model("words").predict(word=["boom"])
    assert next(good).outputs["upper"].tolist() == ["FINE"] * 7


def test_a_method_of_the_model_gets_several_inputs_by_name(server):
    x = np.arange(8).reshape(4, 2)
    outputs = server.model("padded").predict(x=x, count=[50, 1, 48, 1])
    assert outputs["twice"].tolist() == (2 * x).tolist()
    assert outputs["most"].tolist() == [50, 1, 50, 1]


def test_a_tables_rows_are_grouped(server):
    outputs = server.model("table").predict(pd.DataFrame({"n": [9, 1, 9]}))
    assert (outputs["next"].tolist(), outputs["rows"].tolist()) == ([10, 2, 10], [2, 1, 2])


@pytest.mark.parametrize(
    ("words", "message"), [(["a", "b"], "returned 1 rows of 'output' for 2"), (["odd"], "cost must return")]
)
def test_an_authors_mistake_is_named(server, words, message):
    with pytest.raises(inferry.ModelError, match=message):
        server.model("short").predict(word=words)


@pytest.mark.parametrize("arguments", [{"cost": 5}, {"max_cost": 5}, {"cost": len, "max_cost": 0}])
def test_arguments_that_make_no_budget_are_refused(arguments):
    with pytest.raises((TypeError, ValueError), match="cost must be"):
        inferry.batched(**arguments)


@given(st.lists(st.integers(0, 300), min_size=1, max_size=64), st.integers(1, 2000))
def test_every_row_is_in_one_call_and_no_call_of_several_is_over_the_budget(costs, most):
    groups = Budget(float, most).groups({"x": costs}, len(costs))
    assert sorted(row for group in groups for row in group) == list(range(len(costs)))
    for group in groups:
        padded = len(group) * max(costs[row] for row in group)
        assert len(group) == 1 or (padded <= most and sum(costs[row] for row in group) >= 0.85 * padded)
