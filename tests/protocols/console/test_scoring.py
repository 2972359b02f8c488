"""The route through which the console scores a file."""

import io

import joblib
import numpy as np
import pandas as pd
import pytest
from support.console_models import churn_pipeline
from support.server import serve, write_files

MODELS = {
    "halve.py": "def predict(n: int) -> float:\n    return 1 / n\n",
    "look.py": "import inferry\ndef predict(image: inferry.Image) -> int:\n    return 1\n",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("models"), MODELS)
    joblib.dump(churn_pipeline(), folder / "churn.joblib")
    with serve(folder) as running:
        yield running


def score(server, text, model="churn", query=""):
    return server.post(f"/console/models/{model}/1/score{query}", text.encode())


def downloaded(reply):
    assert reply.status == 200, reply.body
    return pd.read_csv(io.StringIO(reply.json["csv"]))


def test_many_rows_get_the_pipelines_own_scores_in_their_order(server):
    table = pd.DataFrame({"age": np.random.default_rng(0).uniform(0, 90, 30_000), "plan": "plus"})
    table.loc[[7, 29_999], "plan"] = "gold"
    result = downloaded(reply := score(server, table.to_csv(index=False)))
    is_good = table["plan"] == "plus"
    np.testing.assert_allclose(
        result["predict_proba_stays"][is_good], churn_pipeline().predict_proba(table[is_good])[:, 1]
    )
    assert result["error"].isna().equals(is_good)
    assert [sum(each["counts"]) for each in reply.json["distributions"]] == [29_998] * 2


def test_a_value_that_the_model_always_refuses_is_sent_only_once(server):
    def refused():
        return server.get("/console/state?model=churn").json["model"]["versions"][0]["outcomes"]["invalid"]

    before, rows = refused(), ["30,plus", "30,gold", ",plus", "40,=basic"] * 300
    result = downloaded(score(server, "\n".join(["age,plan", *rows])))
    causes = result["error"].fillna("").str.extract("(unknown category 'gold'|is missing|^$)")[0]
    assert causes.tolist() == ["", "unknown category 'gold'", "is missing", ""] * 300
    assert refused() - before == 2


def test_every_row_and_column_of_the_file_is_in_the_download(server):
    result = downloaded(score(server, "n,output,error,,error\n2,a,b,c,d\n0,e,f,g,h\n1,2,3,4,5,6\n4,i,j,k,l\n", "halve"))
    assert list(result) == ["n", "output", "error", "column 4", "error_2", "output_predicted", "error_3"]
    np.testing.assert_equal(result["output_predicted"].to_numpy(), [0.5, np.nan, np.nan, 0.25])
    assert "ZeroDivisionError" in result["error_3"][1]
    assert result["error_3"][2].endswith("1,2,3,4,5,6")


def test_a_file_of_bad_rows_alone_gets_their_causes(server):
    assert [each["line"] for each in score(server, "age,plan\nold,plus\n").json["bad_rows"]] == [2]


@pytest.mark.parametrize(
    ("text", "arguments", "status", "cause"),
    [
        ("age,plan\n", {}, 400, "no rows"),
        ("", {}, 400, "no header"),
        ("age,colour\n1,red\n", {}, 400, "'plan'"),
        ("age,plan\n1,plus\n", {"query": "?decimal=x"}, 400, "the file options"),
        ("image\n/etc/hostname\n", {"model": "look"}, 400, "does not take the rows of a table"),
        pytest.param("age,plan\n" + "1,plus\n" * 100_001, {}, 413, "use inferry batch", id="too many rows"),
    ],
)
def test_a_file_that_cannot_be_scored_is_refused_with_its_cause(server, text, arguments, status, cause):
    reply = score(server, text, **arguments)
    assert (reply.status, cause in reply.error) == (status, True), reply.error
