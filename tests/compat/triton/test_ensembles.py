"""Ensembles: what fails their load, their steps' lives, and steps that are models of our own."""

import contextlib

import numpy as np
import pytest
from support.server import wait_for
from support.triton_site import DECOUPLED, WORDS, ensemble, fails, said, source, triton_site

TWO_OUTPUTS = WORDS + 'output { name: "MORE" data_type: TYPE_STRING dims: 1 }\n'
NATIVE = """
def predict(WORD: str, times: int = 1) -> str:
    return WORD.upper() * times
"""
NATIVE_STREAM = """
from collections.abc import Iterator

def generate(WORD: str) -> Iterator[str]:
    yield from WORD
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with triton_site(tmp_path_factory.mktemp("models")) as site:
        yield site


@pytest.fixture(scope="module")
def left(site):
    return site.model("left").write(WORDS, {"1/model.py": source("<")}).load()


@pytest.fixture(scope="module")
def right(site):
    return site.model("right").write(WORDS, {"1/model.py": source(">")}).load()


@pytest.fixture(scope="module")
def parts(site):
    return site.model("parts").write(DECOUPLED).load()


def step(model, given="WORD", made="OUT", *, takes="WORD", gives="OUT", version=-1):
    maps = f'input_map {{ key: "{takes}" value: "{given}" }} output_map {{ key: "{gives}" value: "{made}" }}'
    return f'model_name: "{model}" model_version: {version} {maps}'


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ensemble(step("absent")), "it depends on 'absent': there is no model"),
        (ensemble(step("left", version=9)), "it depends on 'left': .*version 9 is not found"),
        (ensemble(step("left", takes="WORT")), "model 'left' has no input 'WORT'; did you mean 'WORD'"),
        (ensemble(step("left", gives="OUTS")), "model 'left' has no output 'OUTS'"),
        (ensemble(step("left", made="ELSE")), "nothing makes the ensemble's tensor 'OUT'"),
        (ensemble(step("left"), step("left")), "'OUT' has more than one source"),
        (ensemble(step("left"), step("left", "A", "B"), step("left", "B", "A")), "its steps wait for one another"),
        (ensemble(step("left"), head=WORDS + 'input { name: "B" data_type: TYPE_BOOL dims: 1 }'), "'B' is not used"),
        (ensemble(step("left"), head=WORDS.replace("STRING", "INT32", 1)), "'WORD' is made as .*INT32.* read as"),
        (ensemble(step("left"), head=WORDS.replace("size: 4", "size: 8")), "that of model 'left' only 4"),
        (ensemble(step("left"), head=WORDS + "instance_group {}"), "an ensemble has no instance_group"),
        (ensemble(), "steps in ensemble_scheduling"),
        (ensemble(step("parts"), step("parts", made="MORE"), head=TWO_OUTPUTS), "from different decoupled models"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_an_ensemble_that_cannot_run_does_not_load(site, left, parts, config, message):
    with fails(f"failed to load.*{message}"):
        site.model().write(config).load()


def test_a_step_that_fails_to_load_is_named_with_its_cause(site):
    broken = site.model().write(WORDS, {"1/model.py": source("broken")})
    with fails(f"it depends on '{broken.name}'.*the weights are missing"):
        site.model().write(ensemble(step(broken.name))).load()


def test_ensembles_that_hold_one_another_do_not_load_even_by_a_reload(site, left):
    one, other = site.model(), site.model()
    with fails("cycle"):
        one.write(ensemble(step(one.name))).load()
    one.write(ensemble(step(other.name)))
    with fails("cycle"):
        other.write(ensemble(step(one.name))).load()
    other.write(ensemble(step("left")))
    assert one.load().ask("a") == "<a"
    with fails("cycle"):
        other.write(ensemble(step(one.name))).load()
    assert (one.ready, other.ready, one.ask("a")) == (True, True, "<a")


def test_an_ensemble_needs_no_version_folder_and_no_process(site, left, right):
    chain = ensemble(("right", "A", "OUT"), ("left", "WORD", "A"))
    bare, usual = site.model().write(chain), site.model().write(chain)
    (usual.folder / "3").mkdir()
    for model, version in [(bare, "1"), (usual, "3")]:
        assert model.load().ask("a", "b", model_version=version) == "><a ><b"
        assert model.processes == []


def test_branches_run_at_once_and_all_stop_when_the_caller_leaves(site, left, right):
    steps = ("left", "WORD", "A"), ("right", "WORD", "MORE"), ("right", "A", "OUT")
    model = site.model().write(ensemble(*steps, head=TWO_OUTPUTS)).load()
    with left.holding("both"), right.holding("both"):
        pending = model.send("both")
        for each in (left, right):
            each.wait_for("both")
        pending.leave()
        for each in (left, right):
            each.wait_for("cancelled both")
    assert model.ask("next") == "><next"
    assert "<both" not in right.notes


def test_a_steps_failure_or_death_fails_only_that_request(site, left):
    first = site.model().write()
    model = site.model().write(ensemble((first, "WORD", "A"), ("left", "A", "OUT"))).load()
    with fails(f"in ensemble '{model.name}', .*cannot take that", "INTERNAL"):
        model.ask("raise")
    with fails("while running this request", "INTERNAL"):
        model.ask("die")
    assert (model.ask("a"), first.notes) == ("<a", ["raise", "die", "a"])


def test_steps_are_loaded_for_an_ensemble_and_unloaded_when_nothing_else_needs_them(site, left):
    own, shared = site.model().write(), site.model().write()
    inner = site.model().write(ensemble((own, "WORD", "A"), (shared, "A", "OUT")))
    outer = site.model().write(ensemble((inner, "WORD", "A"), ("left", "A", "OUT"))).load()
    other = site.model().write(ensemble((shared, "WORD", "OUT"))).load()
    with own.holding("slow"):
        pending = outer.send("slow")
        own.wait_for("slow")
        unloading = site.later(outer.unload, unload_dependents=True)
        wait_for(lambda: not outer.ready)
    assert pending.text() == "<slow"
    unloading.result(60)
    assert [each.ready for each in (inner, own, shared, left)] == [False, False, True, True]
    other.unload()
    assert shared.ready


def test_an_ensemble_is_ready_while_its_steps_are_and_follows_their_reloads(site):
    inner = site.model().write()
    model = site.model().write(ensemble((inner, "WORD", "OUT"))).load()
    inner.unload()
    assert (model.ready, site.grpc.is_server_ready()) == (False, False)
    with fails(f"in ensemble .*'{inner.name}' has no available versions"):
        model.ask("a")
    inner.write(None, {"2/model.py": source("new ")}).load()
    assert (model.ready, site.grpc.is_server_ready(), model.ask("a")) == (True, True, "new a")


def test_a_step_may_be_a_model_of_our_own_which_gets_only_its_options(site, left):
    native = site.model().write(None, {"model.py": NATIVE})
    last = site.model().write(ensemble(step(native.name, gives="output"))).load()
    result = last.infer(WORD=np.array([["a"], ["b"], ["c"]], object))
    assert (result.as_numpy("OUT").shape, said(result)) == ((3, 1), "A B C")
    first = site.model().write(ensemble(step(native.name, made="A", gives="output"), ("left", "A", "OUT"))).load()
    assert first.ask("a", "b", parameters={"times": 2, "other": "x"}) == "<AA <BB"


def test_each_response_of_a_stream_goes_through_the_later_steps(site, left, parts):
    native = site.model().write(None, {"model.py": NATIVE_STREAM})
    steps = ("parts", "WORD", "A"), step(native.name, "A", "B", gives="output"), ("left", "B", "OUT")
    model = site.model().write(ensemble(*steps)).load()
    with model.streaming("ab,c") as following:
        assert list(iter(following, None)) == ["<a", "<b", "<c"]
    with parts.holding("held"):
        with model.streaming("d,held") as following:
            assert following() == "<d"
        parts.wait_for("cancelled held")


def test_steps_stay_until_the_streams_of_an_ensemble_that_is_unloaded_have_ended(site, parts):
    last = site.model().write()
    model = site.model().write(ensemble(("parts", "WORD", "A"), (last, "A", "OUT"))).load()
    with contextlib.ExitStack() as stack:
        with last.holding("a"):
            following = stack.enter_context(model.streaming("a,b"))
            last.wait_for("a")
            unloading = site.later(model.unload, unload_dependents=True)
            wait_for(lambda: not model.ready)
        assert list(iter(following, None)) == ["a", "b"]
    unloading.result(60)
    assert not last.ready
