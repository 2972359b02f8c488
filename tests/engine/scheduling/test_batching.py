"""Which requests share a call of the model, and that sharing never changes an answer. Then the shared memory."""

import asyncio
import contextlib
import mmap
import os

import numpy as np
import pytest
import tritonclient.http as triton
from support.fake_workers import make_version
from support.scripted import MODEL, Scripted, scripted
from support.server import serve, write_files

from inferry.core.request import Request
from inferry.core.settings import ModelSpec, Settings
from inferry.core.tensors import to_array
from inferry.core.values import from_array
from inferry.engine.pool.orphan_reaper import OrphanReaper
from inferry.engine.pool.process_worker import ProcessWorker
from inferry.ipc.shared_memory import SHARE_FROM, Arena

#: `rows` tells how many rows the call had. It spoils its input, keeps it, and returns the same buffer every time.
GREEDY = """
    import numpy as np
    import inferry

    kept, buffer = [], np.empty(1 << 20)

    @inferry.batched(max_size=4)
    def predict(x: np.ndarray) -> dict[str, np.ndarray]:
        assert x.flags.aligned and all((array == copy).all() for array, copy in kept), "an input has changed"
        double = np.multiply(x, 2, out=buffer[: x.size].reshape(x.shape))
        x -= 1000
        kept.append((x, x.copy()))
        if (double < 0).any():
            raise ValueError(f"negative: {double / 2}")
        return {"double": double, "rows": np.full(len(x), len(x))}
"""
SHORT = """
    import inferry

    @inferry.batched
    def predict(word: list[str]) -> list[str]:
        return [each for each in word if each != "dropped"]
"""
#: A batch leaves as soon as it is full, and no sooner.
WHEN_FULL = "max_wait_ms = 60000\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {"m/model.py": MODEL, "once/model.py": MODEL, "once/inferry.toml": "repeatable = false"}
    files |= {"greedy.py": GREEDY, "full.py": GREEDY, "full.toml": WHEN_FULL}
    files |= {"short.py": SHORT, "short.toml": WHEN_FULL + "max_batch_size = 2"}
    folder = write_files(tmp_path_factory.mktemp("models"), files)
    with serve(folder) as server:
        server.folder = folder
        yield server


@pytest.fixture
def model(server, request):
    with contextlib.ExitStack() as stack:
        model = Scripted(server, server.folder / getattr(request, "param", "m"), stack)
        for name in ("calls", "wait"):
            (model.folder / f"{name}.tmp").unlink(missing_ok=True)
        yield model


@contextlib.contextmanager
def busy(model):
    """What is sent inside waits together. Only the calls after it are left in the model's journal."""
    running = model.hold()
    try:
        yield
    finally:
        model.remove("calls")
        model.touch("wait")
    assert running.result() == (200, ["WAIT"])


def infer_together(server, name, *requests):
    """Each request is an array, or that and the outputs wanted. Each result is its outputs, or its error's text."""

    def begin(x, *outputs):
        tensor = triton.InferInput("x", x.shape, triton.np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        return client.async_infer(name, [tensor], outputs=[*map(triton.InferRequestedOutput, outputs)] or None)

    def result(call):
        try:
            answer = call.get_result()
        except triton.InferenceServerException as error:
            return str(error)
        return {each["name"]: answer.as_numpy(each["name"]).tolist() for each in answer.get_response()["outputs"]}

    with triton.InferenceServerClient(server.http, concurrency=len(requests)) as client:
        return [*map(result, [begin(*each) if isinstance(each, tuple) else begin(each) for each in requests])]


def test_a_lone_request_runs_without_waiting_for_others(model):
    assert model.ask("a") == (200, ["A"])
    assert model.calls == [["a"]]


def test_what_queued_while_the_worker_was_busy_is_one_batch_across_protocols(model):
    with busy(model):
        calls = [model.send("a", "b"), model.send_grpc("c"), model.send("d")]
    assert [call.result() for call in calls] == [(200, ["A", "B"]), ("OK", "C"), (200, ["D"])]
    assert model.calls == [list("abcd")]


def test_the_limit_counts_rows_and_requests_keep_their_order(model):
    requests = ["abcde", "fgh", "ijklmnop", "qrstu", "vwxy", "z"]
    with busy(model):
        calls = [model.send(*words) for words in requests]
    assert [call.result() for call in calls] == [(200, list(words.upper())) for words in requests]
    assert ["".join(call) for call in model.calls] == ["abcdefgh", "ijklmnop", "qrstu", "vwxyz"]


def test_a_request_over_the_limit_is_run_in_parts_and_joined(model):
    words = [f"w{index}" for index in range(1001)]
    assert model.ask(*words) == (200, [word.upper() for word in words])
    assert model.calls == [words[start : start + 8] for start in range(0, 1001, 8)]


def test_only_requests_with_equal_options_share_a_batch(model):
    with busy(model):
        calls = [model.send("a"), model.send("b", suffix="!"), model.send("c", suffix=""), model.send("d", suffix="!")]
    assert [call.result()[1] for call in calls] == [["A"], ["B!"], ["C"], ["D!"]]
    assert model.calls == [["a", "c"], ["b", "d"]]


def test_only_requests_of_one_datatype_and_trailing_shape_share_a_batch(server):
    forms = [((2, 3), "f8"), ((2, 6), "f8"), ((2, 3, 2), "f8"), ((2, 3), "i8")] * 2
    arrays = [np.full(shape, index, dtype) for index, (shape, dtype) in enumerate(forms)]
    assert infer_together(server, "full", *arrays) == [{"double": (2 * x).tolist(), "rows": [4, 4]} for x in arrays]


def test_requests_for_unlike_outputs_share_a_batch_and_each_gets_its_own(server):
    x = np.arange(4.0)[:, None]
    *answers, error = infer_together(server, "full", (x[0], "rows"), (x[1], "double"), x[2], (x[3], "triple"))
    assert answers == [{"rows": [4]}, {"double": [2]}, {"double": [4], "rows": [4]}]
    assert error.startswith("[400] unexpected inference output 'triple'")


@pytest.mark.parametrize(("word", "status"), [("raise-1", 500), ("refuse-1", 400), ("quit", 500)])
def test_one_request_that_raises_fails_alone_and_costs_no_worker(model, word, status):
    with busy(model):
        calls = [model.send(each) for each in ("a", "b", word, "c", "d")]
    results = [call.result() for call in calls]
    assert results.pop(2)[0] == status
    assert results == [(200, [each]) for each in "ABCD"]
    assert (model.calls[0], len(model.noted("loads"))) == (["a", "b", word, "c", "d"], 1)


@pytest.mark.parametrize("width", [1, SHARE_FROM], ids=["channel", "shared memory"])
def test_a_rerun_sees_inputs_that_the_model_had_spoilt_and_an_error_quotes_no_other_request(server, width):
    arrays = [np.full((1, width), value) for value in (111.0, -7.0, 222.0, 333.0)]
    results = infer_together(server, "full", *arrays)
    error = results.pop(1).partition(" (request")[0]
    assert error.startswith("[500] ValueError: negative: [[-7.")
    assert not set(error) & set("123")
    assert [result["double"] for result in results] == [[[value] * width] for value in (222, 444, 666)]


@pytest.mark.parametrize("model", ["once"], indirect=True)
def test_a_batch_that_may_not_run_twice_fails_whole_without_the_exceptions_message(model):
    with busy(model):
        calls = [model.send("a"), model.send("refuse-secret")]
    for status, message in (call.result() for call in calls):
        assert (status, "not repeatable" in message, "secret" in message) == (500, True, False)
    assert model.calls == [["a", "refuse-secret"]]


def test_a_model_that_returns_too_few_rows_gives_nobody_anothers_row(server):
    with contextlib.ExitStack() as stack:
        short = Scripted(server, server.folder / "short", stack)
        dropped, kept = short.send("dropped"), short.send("kept")
        assert "predict returned 0 rows of 'output' for 1 rows" in dropped.result()[1]
        assert kept.result() == (200, ["kept"])


@pytest.mark.parametrize("shape", [(1, 5), (1, SHARE_FROM), (11, 5), (11, SHARE_FROM)])
def test_a_model_may_keep_its_inputs_and_reuse_its_outputs(server, shape):
    for start in range(3):
        x = start + np.arange(np.prod(shape), dtype=float).reshape(shape)
        assert infer_together(server, "greedy", x)[0]["double"] == (2 * x).tolist()


def test_max_wait_ms_holds_a_batch_until_it_is_full_or_the_time_is_up():
    brief = {"brief/model.py": MODEL, "brief/inferry.toml": "max_wait_ms = 20"}
    with scripted(WHEN_FULL + "max_batch_size = 2", files=brief) as model:
        first = model.send("a")
        assert model.server.predict("brief", ["c"]).json == {"predictions": ["C"]}
        assert (model.ask("b"), first.result()) == ((200, ["B"]), (200, ["A"]))
        assert model.calls == [["a", "b"]]


def test_several_workers_run_at_once_and_the_first_to_fall_free_takes_the_queue():
    with scripted("workers = 2") as model:
        first, second = model.hold("wait-1"), model.hold("wait-2")
        queued = [model.send("a"), model.send("b")]
        model.touch("wait-2")
        assert [call.result()[1] for call in (second, *queued)] == [["WAIT-2"], ["A"], ["B"]]
        model.touch("wait-1")
        assert (first.result()[1], model.calls[2:]) == (["WAIT-1"], [["a", "b"]])


BLOCK = max(SHARE_FROM, mmap.PAGESIZE)


@pytest.fixture
def arena():
    with contextlib.closing(Arena(4 * BLOCK)) as arena:
        yield arena


@pytest.mark.skipif(not hasattr(mmap, "MADV_REMOVE"), reason="only Linux gives such pages back")
def test_the_pages_of_a_burst_go_back_to_the_system_once_unused_and_those_in_use_stay():
    async def check():
        with contextlib.closing(Arena(256 << 20)) as arena:
            low, dropped, kept = (arena.allocate(size << 20) for size in (64, 32, 1))
            np.asarray(dropped)[:] = np.asarray(kept)[:] = 1
            del dropped
            while os.fstat(arena.descriptor).st_blocks * 512 > 1 << 20:
                await asyncio.sleep(0.05)
            assert np.asarray(kept).all()
            del low, kept
            while os.fstat(arena.descriptor).st_blocks:
                await asyncio.sleep(0.05)

    asyncio.run(asyncio.wait_for(check(), 60))


def test_blocks_never_overlap_and_small_or_surplus_ones_are_private(arena):
    assert arena.offset_of(arena.allocate(SHARE_FROM - 1)) is None
    blocks = [arena.allocate(BLOCK) for _ in range(5)]
    for index, block in enumerate(blocks):
        block[:] = bytes([index]) * BLOCK
    assert [arena.offset_of(block) for block in blocks] == [0, BLOCK, 2 * BLOCK, 3 * BLOCK, None]
    assert [set(block) for block in blocks] == [{index} for index in range(5)]
    assert os.pread(arena.descriptor, 2, BLOCK - 1) == b"\0\1"


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (0, 2, 3, 1), (1, 3, 0, 2)])
def test_freed_blocks_merge_with_their_neighbours(arena, order):
    blocks = {index: arena.allocate(BLOCK) for index in range(4)}
    for index in order:
        assert arena.offset_of(arena.allocate(4 * BLOCK)) is None
        del blocks[index]
    assert arena.offset_of(arena.allocate(4 * BLOCK)) == 0


@pytest.mark.parametrize("view", [lambda block: block[5:9], np.asarray, lambda block: np.ndarray(4, "u1", block)])
def test_a_block_is_not_reused_while_any_view_of_it_lives(arena, view):
    kept = view(arena.allocate(4 * BLOCK))
    assert arena.offset_of(arena.allocate(BLOCK)) is None
    del kept
    assert arena.offset_of(arena.allocate(BLOCK)) == 0


def test_requests_that_the_arena_has_no_room_for_are_answered_too_and_it_ends_up_empty(arena, tmp_path):
    file = write_files(tmp_path, {"greedy.py": GREEDY}) / "greedy.py"
    arrays = [np.full((1, 3 * BLOCK // 8), float(index)) for index in range(4)]

    async def main():
        spec = ModelSpec("greedy", "1", "python", str(file), None, Settings())
        reaper = OrphanReaper()
        version = make_version(spec, lambda spec: ProcessWorker(spec, arena, reaper))
        await version.start()
        try:
            calls = [version.processor.infer(Request({"x": from_array(x)})) for x in arrays]
            return [to_array((await call).outputs["double"]).tolist() for call in calls]
        finally:
            await version.kill()
            reaper.close()

    assert asyncio.run(main()) == [(2 * x).tolist() for x in arrays]
    assert arena.offset_of(arena.allocate(4 * BLOCK)) == 0
