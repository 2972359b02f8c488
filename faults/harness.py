"""What scenarios are made of: a server, rows whose answers are known, and the count of what came back."""

import asyncio
import contextlib
import dataclasses
import itertools
import re
import resource
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import psutil
from support.server import serve, write_files

from faults.clients import Grpc, Http
from faults.models.invert import CRASH, HANG, RAISE

CALLERS = 32
MB = 1 << 20
MODELS = Path(__file__).with_name("models")
ADMIN_KEY = {"INFERRY_ADMIN_KEY": "admin-key"}
#: Rows that travel through the channel, and now and then one that travels through shared memory.
SIZES = (16,) * 12 + (1000,) * 3 + (100_000,)

_INVERTED = bytes(range(255, -1, -1))
_NUMBERS = itertools.count()


@dataclasses.dataclass
class Result:
    """One line of the table. A request has failed if it got no answer, and is wrong if it got a false one."""

    name: str
    sent: int = 0
    answered: int = 0
    #: By status.
    failed: Counter = dataclasses.field(default_factory=Counter)
    wrong: int = 0
    notes: list = dataclasses.field(default_factory=list)
    #: Expectations that were not met: of counts, which hold on any machine, and of time and memory.
    missed_counts: list = dataclasses.field(default_factory=list)
    missed_measures: list = dataclasses.field(default_factory=list)

    def judge(self, row, reply):
        """Count a reply. A row that asks for a fault must get just that fault, and no other row may be told of one."""
        status, body = reply
        self.sent += 1
        if status == 200:
            self.answered += 1
            self.wrong += row[0] != 0 or not body.endswith(row.translate(_INVERTED))
            return
        self.failed[status] += 1
        own = {RAISE: (500, row[1:9].hex().encode()), CRASH: (500, b"SIGSEGV"), HANG: (504, b"timeout_s")}.get(row[0])
        self.wrong += (status != own[0] or own[1] not in body) if own else b"asked for this" in body

    def judge_refusal(self, status, reply):
        """Count the reply to a request that has to be refused with `status`."""
        self.sent += 1
        self.failed[reply.status] += 1
        self.wrong += reply.status != status

    def expect(self, holds, what):
        if not holds:
            self.missed_counts.append(what)

    def expect_failures(self, by_status):
        self.expect(self.failed == Counter(by_status), f"failures by status of {dict(by_status)}")

    def measure(self, figure, holds, bound):
        self.notes.append(figure)
        if not holds:
            self.missed_measures.append(f"{bound}, not {figure}")

    @property
    def missed(self):
        return ["no wrong answer"] * bool(self.wrong) + self.missed_counts + self.missed_measures


@contextlib.contextmanager
def repository(source="invert.py", **settings):
    """A folder with a copy of `source` for each keyword, whose value is that model's `inferry.toml`."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in settings.items():
            write_files(Path(scratch, name), {"model.py": (MODELS / source).read_bytes(), "inferry.toml": text})
        yield Path(scratch)


@contextlib.contextmanager
def serving(*flags, **models):
    """A server of such a repository, with management on."""
    with repository(**models) as folder, serve(folder, *flags, env=ADMIN_KEY) as server:
        server.models = folder
        yield server


async def manage(server, path, fields=None):
    key = {"authorization": f"Bearer {ADMIN_KEY['INFERRY_ADMIN_KEY']}"}
    return await asyncio.to_thread(server.post, f"/admin/v1/{path}", fields or {}, key)


class SmallDisk:
    """A tmpfs of `size` bytes. Where none can be mounted, the processes that are bound to it write no larger file."""

    def __init__(self, folder, size):
        self.folder, self._small, self._size, self._bound = folder, size, size, []
        self.mounted = _succeeds("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder)
        self.kind = f"a tmpfs of {size // MB} MB" if self.mounted else f"RLIMIT_FSIZE of {size // MB} MB"

    def bind(self, pid):
        self._bound.append(psutil.Process(pid))
        self._resize(self._size)

    def enlarge(self):
        self._resize(64 * self._small)

    def shrink(self):
        self._resize(self._small)

    def _resize(self, size):
        self._size = size
        if self.mounted:
            subprocess.run(["mount", "-o", f"remount,size={size}", self.folder], check=True)
            return
        for process in filter(psutil.Process.is_running, self._bound):
            process.rlimit(resource.RLIMIT_FSIZE, (size, process.rlimit(resource.RLIMIT_FSIZE)[1]))


@contextlib.contextmanager
def small_disk(size):
    with tempfile.TemporaryDirectory() as scratch:
        disk = SmallDisk(Path(scratch), size)
        try:
            yield disk
        finally:
            if disk.mounted:
                subprocess.run(["umount", "--lazy", scratch], check=True)


def _succeeds(*command):
    with contextlib.suppress(OSError):
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    return False


def noise(random, size):
    """Its period is prime, so that bytes moved by any page or buffer's length still differ."""
    return (random.randbytes(min(size, 1009)) * (size // 1009 + 1))[:size]


def make_row(random, size=None, fate=0):
    """Bytes that no other request has."""
    return bytes([fate]) + next(_NUMBERS).to_bytes(8) + noise(random, (size or random.choice(SIZES)) - 9)


async def connect_all(server):
    """A connection for each caller: half of them HTTP, and half gRPC."""
    return [await (Http, Grpc)[index % 2].connect(server) for index in range(CALLERS)]


async def run_callers(clients, caller):
    try:
        await asyncio.gather(*map(caller, clients))
    finally:
        for client in clients:
            client.close()


async def until(condition, what):
    try:
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.005)
    except TimeoutError:
        raise TimeoutError(f"timed out waiting for {what}") from None


def processes(server):
    return [psutil.Process(server.process.pid), *server.workers()]


def memory(server):
    """Resident megabytes of all the server's processes. A shared page counts once for each that has touched it."""
    return sum(process.memory_info().rss for process in processes(server)) / MB


def peak_mb(server):
    """The sum of its processes' peaks. Linux only."""
    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in processes(server)]
    return sum(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses) / 1024


def threads(server):
    """The front's, and those of all its workers."""
    front, *workers = (process.num_threads() for process in processes(server))
    return front, sum(workers)


def descriptors(server):
    return sum(process.num_fds() for process in processes(server))
