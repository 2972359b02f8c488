"""What a request costs as it grows to the limit, and what one past the limit costs. Linux only, for its peaks."""

import resource
import time
import zlib

import msgspec

from faults.clients import Grpc, Http, Reply
from faults.harness import MB, Result, make_row, noise, peak_mb, processes, serving

_BODIES_MB = (16, 64, 256)
#: Of a larger request's cost a megabyte to the smallest one's. A quadratic cost would give 16.
_MAX_TIME_RATIO, _MAX_MEMORY_RATIO = 3, 1.5
_LIMIT_MB, _CAP_MB, _BOMB_MB = 32, 256, 1024


async def sizes(random):
    kinds = {"binary HTTP": Http, "gRPC": Grpc, "JSON": None}
    return [*[await _grow(random, name, kind) for name, kind in kinds.items()], await _oversize(random)]


async def _grow(random, name, kind):
    """The better of two tries, each on a fresh server, so that no size finds its memory already paged in."""
    result, costs = Result(f"sizes, {name}"), []
    for megabytes in _BODIES_MB:
        tries = [await _cost(result, random, kind, megabytes) for _ in range(2)]
        costs.append([min(figures) / megabytes for figures in zip(*tries, strict=True)])
    result.notes.append(f"at {_listed(_BODIES_MB, 0)} MB")
    times, peaks = zip(*costs, strict=True)
    for figures, unit, bound in ((times, "ms", _MAX_TIME_RATIO), (peaks, "MB of memory", _MAX_MEMORY_RATIO)):
        ratio = max(figures[1:]) / figures[0]
        result.measure(f"{_listed(figures, 1)} {unit} a MB (x{ratio:.2f})", ratio < bound, f"a ratio under {bound}")
    result.expect_failures({})
    return result


async def _cost(result, random, kind, megabytes):
    """The milliseconds and the peak megabytes of one request, whose answer has as many values."""
    with serving(invert="") as server:
        client = await (kind or Http).connect(server)
        await client.infer("invert", make_row(random, 16))
        idle = peak_mb(server)
        row, reply, seconds = await (_binary if kind else _json)(client, random, megabytes * MB - 1024)
        result.judge(row, reply)
        client.close()
        return seconds * 1000, peak_mb(server) - idle


async def _binary(client, random, size):
    row = make_row(random, size)
    start = time.monotonic()
    reply = await client.infer("invert", row)
    return row, reply, time.monotonic() - start


async def _json(client, random, size):
    """Indented to 16 bytes a value, so that the limits on bytes and on JSON values are reached together."""
    three_digits = bytes(100 + value % 156 for value in range(256))
    row = b"\0" + noise(random, size // 16).translate(three_digits)
    data = msgspec.Raw(msgspec.json.encode([*row]).replace(b",", b",\n".ljust(13)))
    body = msgspec.json.encode({"inputs": [{"name": "x", "datatype": "UINT8", "shape": [1, len(row)], "data": data}]})
    start = time.monotonic()
    reply = await client.send("/v2/models/invert/infer", [body])
    seconds = time.monotonic() - start
    if reply.status == 200:
        reply = Reply(200, bytes(msgspec.json.decode(reply.body)["outputs"][0]["data"]))
    return row, reply, seconds


async def _oversize(random):
    """The front may take less memory than the bomb holds, so that reading any of these whole would end it."""
    result, path = Result("oversize requests"), "/v2/models/invert/infer"
    packer = zlib.compressobj(9, wbits=31, strategy=zlib.Z_RLE)
    bomb = b"".join([*(packer.compress(bytes(MB)) for _ in range(_BOMB_MB)), packer.flush()])
    over, huge = bytes(_LIMIT_MB * MB + 1), bytes(2 * _CAP_MB * MB)
    requests = [
        (Http, path, [over]),
        (Http, path, [huge]),
        (Http, path, [b"{"], None, 1 << 50),
        (Http, path, [bomb], {"content-encoding": "gzip"}),
        (Grpc, "ModelInfer", [over]),
        (Grpc, "ModelInfer", [huge]),
        (Grpc, "ModelInfer", [b"\n"], None, 2**32 - 1),
        (Grpc, "ModelInfer", [bomb], {"grpc-encoding": "gzip"}),
    ]
    with serving(f"--max-request-mb={_LIMIT_MB}", invert="") as server:
        front, idle, slowest = processes(server)[0], peak_mb(server), 0
        cap = front.memory_info().data + _CAP_MB * MB
        front.rlimit(resource.RLIMIT_DATA, (cap, cap))
        for kind, *request in requests * 2:
            client = await kind.connect(server)
            pending, start = client.send(*request), time.monotonic()
            result.judge_refusal(413, await pending)
            slowest = max(slowest, time.monotonic() - start)
            client.close()
        client, row = await Http.connect(server), make_row(random, MB)
        result.judge(row, await client.infer("invert", row))
        client.close()
        growth = peak_mb(server) - idle
    result.notes.append(f"limit {_LIMIT_MB} MB; bodies over it, announced huge, and {_BOMB_MB} MB as gzip")
    result.measure(f"peak memory +{growth:.0f} MB", growth < 4 * _LIMIT_MB, "under four times the limit")
    result.measure(f"slowest refusal {slowest * 1000:.0f} ms", slowest < 2, "under 2 s")
    result.expect_failures({413: 2 * len(requests)})
    return result


def _listed(figures, digits):
    return " / ".join(f"{figure:.{digits}f}" for figure in figures)
