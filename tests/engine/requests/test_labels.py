"""`[thresholds]` and `[rename]`, as the server applies them to a model's answers."""

import joblib
import numpy as np
import pytest
import tritonclient.grpc
from sklearn.tree import DecisionTreeClassifier
from support.managed import managed, refused
from support.server import write_files

import inferry

MODELS = {
    "tagger/model.py": """
        from collections.abc import Iterator
        from typing import TypedDict

        from inferry import Concept, Region

        class Seen(TypedDict):
            tags: list[Concept]
            best: Concept
            regions: list[Region]
            note: str

        TAGS = [Concept("cat", 0.9), Concept("dog", 0.5), Concept("fox", 0.1)]

        def predict(word: str) -> Seen:
            regions = [Region((0, 0, 1, 1), TAGS[:2]), Region((0, 0, 0.5, 0.5), TAGS[2:]), Region((0, 0, 0, 0))]
            return {"tags": TAGS, "best": TAGS[0], "regions": regions, "note": "cat"}

        def generate(word: str) -> Iterator[list[Concept]]:
            yield TAGS
    """,
    "tagger/inferry.toml": "thresholds = {fox = 0.2}",
    "unhinted.py": """
        import inferry

        def predict(word: str):
            return [inferry.Concept("cat", 0.9), inferry.Concept("dog", 0.5)]
    """,
    "count.py": "def predict(word: str) -> int:\n    return len(word)",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    models = write_files(tmp_path_factory.mktemp("models"), MODELS)
    joblib.dump(DecisionTreeClassifier().fit([[0], [1], [2]], [0, 1, 2]), models / "tree.joblib")
    with managed(models) as site:
        yield site


@pytest.fixture(params=["http", "grpc"])
def configure(site, request):
    """Sets a model's tables afresh, which must take no new worker."""
    site.transport, before = request.param, site.server.workers()
    yield lambda name, **tables: site.call("ConfigureModel", name=name, unset=["thresholds", "rename"], **tables)
    assert site.server.workers() == before


def seen(site):
    return site.server.predict("tagger", ["a"]).json["predictions"][0]


def names(concepts):
    return [concept["name"] for concept in concepts]


def test_a_concept_below_its_threshold_goes_and_so_does_a_region_that_loses_all(site, configure):
    assert configure("tagger", thresholds={"dog": 0.5})["thresholds"] == {"fox": 0.2, "dog": 0.5}
    answer = seen(site)
    assert names(answer["tags"]) == ["cat", "dog"]
    assert [names(region["concepts"]) for region in answer["regions"]] == [["cat", "dog"], []]

    configure("tagger", thresholds={"*": 0.95, "fox": 0})
    answer = seen(site)
    assert (names(answer["tags"]), answer["best"]) == (["fox"], None)
    assert [region["box"][2] for region in answer["regions"]] == [0.5, 0]


def test_thresholds_go_by_the_models_own_labels_and_names_change_once(site, configure):
    configure("tagger", rename={"cat": "dog", "dog": "Hündchen"}, thresholds={"Hündchen": 1})
    answer = seen(site)
    assert names(answer["tags"]) == names(answer["regions"][0]["concepts"]) == ["dog", "Hündchen"]
    assert (answer["best"], answer["note"]) == ({"name": "dog", "value": 0.9}, "cat")


def test_they_apply_to_streams_on_each_protocol_and_to_a_model_with_no_hint(site, configure):
    for name in ("tagger", "unhinted"):
        configure(name, rename={"cat": "kitten"}, thresholds={"dog": 0.6})
    assert site.server.predict("unhinted", ["a"]).json["predictions"] == [[{"name": "kitten", "value": 0.9}]]
    for url in (f"http://{site.server.http}", f"grpc://{site.server.grpc}"):
        with inferry.Client(url) as client:
            (chunk,) = client.model("tagger").generate(word="a")
        assert all((label in repr(chunk)) == (label == "kitten") for label in ("kitten", "cat", "dog"))


def test_a_classifiers_numbers_become_text_while_any_has_a_name(site, configure):
    def ask(client):
        rows = tritonclient.grpc.InferInput("x", [3, 1], "FP32").set_data_from_numpy(np.float32([[0], [1], [2]]))
        datatype = client.get_model_metadata("tree").outputs[0].datatype
        return datatype, client.infer("tree", [rows]).as_numpy("predict").tolist()

    with tritonclient.grpc.InferenceServerClient(site.server.grpc) as client:
        configure("tree", rename={"0": "setosa", "2": "virginica"})
        assert ask(client) == ("BYTES", [b"setosa", b"1", b"virginica"])
        answer = site.server.predict("tree", [[0]], outputs=["predict", "predict_proba"]).json
        assert answer["predictions"] == [{"predict": "setosa", "predict_proba": [1, 0, 0]}]
        configure("tree")
        assert ask(client) == ("INT64", [0, 1, 2])


def test_a_table_that_could_have_no_effect_is_refused_and_not_kept(site, configure):
    with refused(400, r"\[thresholds\] apply to Concept and Region results"):
        configure("count", thresholds={"cat": 0.5})
    with refused(400, r"\[rename\] applies to"):
        configure("count", rename={"1": "one"})
    with refused(400, r"\[thresholds\] apply to"):
        configure("tree", thresholds={"0": 0.5})
    assert not (site.models / "count.site.toml").exists()
