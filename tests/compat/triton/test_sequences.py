"""Sequences, when their workers die, their callers leave, and their model is swapped or stopped."""

import pytest
from support.managed import ADMIN, KEY
from support.server import wait_for
from support.triton_site import DECOUPLED, WORDS, ensemble, fails, source, triton_site

FOR_LONG = "sequence_batching { max_sequence_idle_microseconds: 3600000000 }"
ONE_SLOT = WORDS.replace("max_batch_size: 4", "max_batch_size: 1") + FOR_LONG


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with triton_site(tmp_path_factory.mktemp("models")) as site:
        yield site


def start(id):
    return {"sequence_id": id, "sequence_start": True}


def end(id):
    return {"sequence_id": id, "sequence_end": True}


def test_sequences_keep_to_their_own_workers_and_outlive_another_workers_death(site):
    model = site.model().write(ONE_SLOT + "instance_group { count: 2 }").load()
    assert (model.ask("a", **start(1)), model.ask("x", **start("text"))) == ("a", "x")
    assert (model.ask("b", sequence_id=1), model.ask("y", sequence_id="text")) == ("a+b", "x+y")
    with model.holding("die"):
        dying, behind = model.start("die", sequence_id=1), model.enqueue("c", sequence_id=1)
        newcomer = model.enqueue("n", **start(2))
    with fails("while running this request", "INTERNAL"):
        dying.text()
    with fails("the worker of sequence 1 has ended", "UNAVAILABLE"):
        behind.text()
    with fails("must specify the START flag"):
        model.ask("d", sequence_id=1)
    assert (model.ask("z", **end("text")), newcomer.text()) == ("x+y+z", "n")
    assert (model.notes.count("die"), model.notes.count("c")) == (1, 0)


def test_an_idle_sequence_ends_with_its_worker_even_if_the_model_is_repeatable(site):
    model = site.model().write(ONE_SLOT, {"1/model.py": source(), "inferry.toml": "repeatable = true"}).load()
    model.ask("a", **start(1))
    model.processes[0].kill()
    wait_for(lambda: f"model '{model.name}': its worker" in site.server.output)
    with fails("must specify the START flag"):
        model.ask("b", sequence_id=1)
    assert model.ask("c", **start(1)) == "c"
    with fails():
        model.ask("die-once", sequence_id=1)
    assert model.notes == ["a", "c", "die-once"]


def test_the_backlog_gets_slots_in_order_and_a_caller_who_leaves_it_loses_only_that_sequence(site):
    model = site.model().write(ONE_SLOT).load()
    model.ask("a", **start(1))
    leaving, orphan = model.enqueue("gone", **start(2)), model.enqueue("orphan", sequence_id=2)
    waiting = [model.enqueue("x", **start(3)), model.enqueue("p", sequence_end=True, **start(4))]
    waiting.append(model.enqueue("y", **end(3)))
    leaving.leave()
    with fails("sequence 2 has lost an earlier request", "CANCELLED"):
        orphan.text()
    assert model.ask("b", **end(1)) == "a+b"
    assert [pending.text() for pending in waiting] == ["x", "p", "x+y"]
    assert model.notes == ["a", "b", "x", "y", "p"]


def test_a_caller_who_leaves_a_running_request_ends_the_sequence_and_an_error_does_not(site):
    model = site.model().write(ONE_SLOT).load()
    model.ask("a", **start(1))
    with fails("cannot take that"):
        model.ask("raise", sequence_id=1)
    assert model.ask("b", sequence_id=1) == "a+b"
    with model.holding("slow"):
        running, waiting = model.start("slow", sequence_id=1), model.enqueue("x", **start(2))
        running.leave()
        assert waiting.text() == "x"
    assert "cancelled slow" in model.notes
    with fails("must specify the START flag"):
        model.ask("c", sequence_id=1)


def test_an_idle_sequence_gives_up_its_slot(site):
    model = site.model().write(ONE_SLOT.replace("3600000000", "50000")).load()
    assert (model.ask("a", **start(1)), model.ask("x", **start(2))) == ("a", "x")
    with fails("must specify the START flag"):
        model.ask("b", sequence_id=1)


def test_a_sequence_goes_on_in_the_version_that_it_began_in(site):
    model = site.model().write(ONE_SLOT, {"1/model.py": source("old ")}).load()
    model.ask("a", **start(1))
    waiting = model.enqueue("p", **start(2))
    model.write(None, {"2/model.py": source("new ")}).load()
    assert (model.ask("x", **start(3)), model.ask("b", **end(1))) == ("new x", "old a+b")
    assert (waiting.text(), model.ask("q", **end(2)), model.ask("y", **end(3))) == ("old p", "old p+q", "new x+y")
    wait_for(lambda: len(model.processes) == 1)


def test_an_unload_does_not_wait_for_sequences_that_nobody_can_continue(site):
    model = site.model().write(ONE_SLOT).load()
    model.ask("a", **start(1))
    waiting = model.enqueue("x", **start(2))
    model.unload()
    assert waiting.text() == "x"
    model.wait_for("finalize")


def test_a_sequence_passes_through_an_ensemble_and_may_be_decoupled(site):
    model = site.model().write(ONE_SLOT).load()
    outer = site.model().write(ensemble((model, "WORD", "OUT"), head=WORDS.replace("size: 4", "size: 1"))).load()
    assert (outer.ask("a", **start(7)), outer.ask("b", **end(7))) == ("a", "a+b")
    streams = site.model().write(DECOUPLED + FOR_LONG).load()
    for word, controls, expected in [("a", start(7), ["a", None]), ("b,c", end(7), ["a+b", "a+b+c", None])]:
        with streams.streaming(word, **controls) as following:
            assert [following() for _ in expected] == expected


def test_neither_stopping_the_workers_nor_a_shutdown_waits_for_an_idle_sequence(tmp_path):
    with triton_site(tmp_path, env=ADMIN) as site:
        model = site.model().write(ONE_SLOT).load(headers={"authorization": f"Bearer {KEY}"})
        model.ask("a", **start(1))
        model.call("ScaleWorkers", count=0)
        model.wait_for("finalize")
        model.call("ScaleWorkers", count=1)
        model.ask("a", **start(1))
        waiting = [model.enqueue("x", **start(2)), model.enqueue("y", sequence_id=2)]
        site.server.process.terminate()
        assert [pending.text() for pending in waiting] == ["x", "x+y"]
        assert site.server.process.wait(60) == 0
        assert model.notes[-1] == "finalize"
