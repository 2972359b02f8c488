"""Many streams at once, sync and async, while some callers leave and workers are killed."""

import asyncio
import json
import re
import struct

from faults.clients import Grpc
from faults.harness import CALLERS, Result, descriptors, memory, serving, threads, until
from inferry.wire.protobuf import message_class

_MODELS = ("sync", "async")
#: The workers are killed in the first round. The second fills the new ones' pools before the first measurement.
_ROUNDS, _WARM_UP = 5, 2
_MAX_GROWTH_MB = 16
_Request = message_class("inference.ModelInferRequest")
_Response = message_class("inference.ModelStreamInferResponse")


async def streams(random, count=20_000, kills=6):
    """One caller in five leaves. A stream may be cut short only by a kill, and must then say so."""
    result, left, killed = Result("streams"), [], []

    async def caller(numbers):
        for number in numbers:
            model, length = random.choice(_MODELS), random.choice([1, 10, 10, 40, 200])
            words = [f"{number}-{random.getrandbits(32)}" for _ in range(length)]
            call = random.choice([_generate, _stream])(server, model, words)
            patience = random.choice([0, 0.002, 0.01, 0.03]) if random.random() < 0.2 else 60
            try:
                chunks, error = await asyncio.wait_for(call, patience)
            except TimeoutError:
                result.expect(patience < 60, "every stream to end")
                left.append(number)
                continue
            expected = [f"{index}:{word}" for index, word in enumerate(words)]
            result.sent += 1
            result.answered += error is None
            result.wrong += chunks != (expected if error is None else expected[: len(chunks)])
            if error is not None:
                result.failed[503 if "cannot be run again" in error else 500] += 1
                result.expect("SIGKILL" in error, f"no failure but by a kill, such as {error!r}")

    async def kill():
        for index in range(kills):
            goal = min(result.sent + CALLERS, count // _ROUNDS // 2)
            await until(lambda goal=goal: result.sent >= goal, "answers")
            await _count_open(server, model := _MODELS[index % 2])  # So that it is never killed while it loads.
            [worker] = server.workers(model)
            worker.kill()
            killed.append(worker.pid)
            await until(lambda: server.output.count("starting another") == len(killed), "the kill to be noticed")

    with serving(source="spell.py", **dict.fromkeys(_MODELS, "max_streams = 12")) as server:
        for model in _MODELS:
            await _generate(server, model, ["warm"])
        await _all_closed(server)
        before, sizes = (descriptors(server), *threads(server)), []
        for round_ in range(_ROUNDS):
            numbers = iter(range(count // _ROUNDS))
            await asyncio.gather(*(caller(numbers) for _ in range(CALLERS)), *([] if round_ else [kill()]))
            await _all_closed(server)
            await until(lambda: descriptors(server) <= before[0], "the server to close every connection")
            await until(lambda: threads(server)[1] <= before[2], "the streams' threads to end")
            sizes.append(memory(server))
        after = descriptors(server), *threads(server)
    result.notes.append(f"{len(left):,} more were abandoned; {kills} workers killed")
    result.notes.append(f"descriptors {before[0]}, then {after[0]}; threads {sum(before[1:])}, then {sum(after[1:])}")
    # A restart looks at the model's files on the front's pool, which may add a thread while its first is still busy.
    result.expect(after[1] <= before[1] + 1, "no thread left in the front for each kill")
    first, last = sizes[_WARM_UP - 1], sizes[-1]
    figure = f"memory {first:.0f} MB, then {last:.0f} MB"
    result.measure(figure, last - first < _MAX_GROWTH_MB, f"growth under {_MAX_GROWTH_MB} MB")
    result.expect(left, "some callers to leave")
    result.expect(result.failed.total() <= kills * CALLERS, "no more failures than the killed workers had streams")
    return [result]


async def _count_open(server, model):
    return (await asyncio.to_thread(server.predict, model, [""])).json["predictions"][0]


async def _all_closed(server):
    async with asyncio.timeout(60):
        for model in _MODELS:
            while await _count_open(server, model):
                await asyncio.sleep(0.005)


async def _generate(server, model, words):
    """Over HTTP. Gives the chunks, and the error's message if there is one."""
    body = json.dumps({"word": " ".join(words)})
    head = f"POST /v2/models/{model}/generate_stream HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    try:
        writer.write(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
        events = [json.loads(found) for found in re.findall(rb"{.*}", await reader.read())]
    finally:
        writer.transport.abort()
    error = events.pop()["error"] if events and "error" in events[-1] else None
    return [event.get("output") for event in events], error


async def _stream(server, model, words):
    """Over gRPC, where each row is a piece of the input."""
    request = _Request(
        model_name=model,
        parameters={"method": {"string_param": "stream"}},
        inputs=[{"name": "word", "datatype": "BYTES", "shape": [len(words)]}],
        raw_input_contents=[b"".join(struct.pack("<I", len(word)) + word.encode() for word in words)],
    )
    client = await Grpc.connect(server)
    try:
        status, body = await client.send("ModelStreamInfer", [request.SerializeToString()])
    finally:
        client.close()
    if status != 200:
        return [], f"status {status}"
    answers, start = [], 0
    while start < len(body):
        end = start + 5 + int.from_bytes(body[start + 1 : start + 5])
        answers.append(_Response.FromString(body[start + 5 : end]))
        start = end
    error = answers.pop().error_message if answers and answers[-1].error_message else None
    return [answer.infer_response.raw_output_contents[0][4:].decode() for answer in answers], error
