"""Imports that are killed or find the disk full, and what a very large bundle costs. Linux only, for its peaks."""

import filecmp
import hashlib
import os
import shutil
import subprocess
import sys
import time

from support.server import INFERRY, environment, run_inferry, serve, write_files

from faults.clients import Http, Reply
from faults.harness import ADMIN_KEY, MB, MODELS, Result, make_row, peak_mb, repository, small_disk, until

_MAX_EXTRA_MB = 200
#: Runs a command, and prints its peak memory. A child's starts at its parent's, so the parent must be small.
_METER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


async def imports(random, rounds=10):
    """SIGKILL the server or the command, by turns, at a random byte of a new version or of a new model."""
    result = Result("SIGKILL in mid-import")
    with repository() as scratch:
        models, bundle = _old_and_new(random, scratch, scratch / "models", 8)
        data, before = bundle.read_bytes(), _contents(models)
        for number in range(rounds):
            with serve(models, env=ADMIN_KEY) as server:
                result.expect(_contents(models) == before, "the repository to be as it was after a restart")
                await _ask(result, random, server)
                remote, name = number % 2 == 0, ("invert", "other")[number // 2 % 2]
                command = [INFERRY, "import", "-", server.http if remote else models, f"--name={name}"]
                with _start(command, stdin=subprocess.PIPE, bufsize=0) as importer:
                    importer.stdin.write(data[: random.randrange(3 * MB, len(data))])
                    await until(lambda: any(models.rglob("weights.bin")), "the import to begin")
                    (server.process if remote else importer).kill()
                    importer.kill()
            shown = {path: digest for path, digest in _contents(models).items() if ".inferry-staging-" not in path}
            result.expect(shown == before, "nothing of a killed import to show")
        with serve(models, env=ADMIN_KEY) as server:
            result.expect(_contents(models) == before, "the repository to be as it was after a restart")
            await _import_whole(result, random, server, bundle)
    result.notes.append(f"{rounds} kills, of the server and of the command by turns; no trace after a restart")
    result.expect_failures({})
    return [result]


async def full_disk_import(random):
    """Once the disk is too small from the start, and once it fills while the bundle is being unpacked."""
    result = Result("full disk, import")
    with repository() as scratch, small_disk(12 * MB) as disk:
        models, bundle = _old_and_new(random, scratch, disk.folder, 16)
        data, before = bundle.read_bytes(), _contents(models)
        with serve(models, env=ADMIN_KEY) as server:
            disk.bind(server.process.pid)
            for destination in (server.http, models):
                for midway in (False, True):
                    if midway:
                        disk.enlarge()
                    with _start([INFERRY, "import", "-", destination], stdin=subprocess.PIPE) as importer:
                        if midway:
                            importer.stdin.write(data[: 3 * MB])
                            await until(lambda: any(models.rglob("weights.bin")), "the import to begin")
                        disk.shrink()
                        disk.bind(importer.pid)
                        message = importer.communicate(data[3 * MB * midway :])[1]
                    named = any(cause in message for cause in (b"has room for", b"No space left", b"File too large"))
                    result.judge_refusal(413, Reply(413 if importer.returncode == 1 and named else 500))
                    result.expect(_contents(models) == before, "the repository to be as it was")
                    await _ask(result, random, server)
            disk.enlarge()
            await _import_whole(result, random, server, bundle)
    result.notes.append(f"{disk.kind}; refused with the cause, locally and by a server, and taken once there is room")
    result.expect_failures({413: 4})
    return [result]


async def large_bundle(random, megabytes=2048):
    """Extra memory is the peak over that of a command which does nothing, and over the idle server's."""
    result = Result("a large bundle")
    with repository() as scratch:
        bundle, again = scratch / "bundle", scratch / "again"
        source = _model(random, scratch / "source/invert/1", megabytes).parent
        idle = _meter("--version")[0]

        def measure(what, *arguments):
            peak, seconds = _meter(*arguments)
            figure = f"{what} +{peak - idle:.0f} MB in {seconds:.1f} s"
            result.measure(figure, peak - idle < _MAX_EXTRA_MB, f"under {_MAX_EXTRA_MB} MB")

        result.notes.append(f"{megabytes:,} MB")
        measure("export", "export", source, "-o", bundle)
        measure("import", "import", bundle, scratch / "local")
        result.expect(_contents(scratch / "local") == _contents(source.parent), "the same files")
        for folder in (source, scratch / "local/invert"):
            shutil.rmtree(folder)
        with serve(scratch / "local", env=ADMIN_KEY) as server:
            resting = peak_mb(server)
            measure("upload", "import", bundle, server.http)
            measure("download", "export", server.http, "invert", "-o", again)
            extra = peak_mb(server) - resting
            result.measure(f"the server +{extra:.0f} MB", extra < _MAX_EXTRA_MB, f"under {_MAX_EXTRA_MB} MB")
            result.expect(filecmp.cmp(bundle, again, shallow=False), "the same bytes from the server")
            await _import_whole(result, random, server, bundle)
    result.expect_failures({})
    return [result]


def _model(random, folder, megabytes):
    """Its weights do not shrink."""
    write_files(folder, {"model.py": (MODELS / "invert.py").read_bytes()})
    block = random.randbytes(MB - 8)
    with (folder / "weights.bin").open("wb") as file:
        file.writelines(number.to_bytes(8) + block for number in range(megabytes))
    return folder


def _old_and_new(random, scratch, models, megabytes):
    """A repository with version 1, and a bundle of version 2."""
    write_files(models, {"invert/1/model.py": (MODELS / "invert.py").read_bytes()})
    source = _model(random, scratch / "source/invert/2", megabytes).parent
    run_inferry("export", source, "-o", scratch / "bundle").check_returncode()
    return models, scratch / "bundle"


def _start(command, **keywords):
    return subprocess.Popen(command, stderr=subprocess.PIPE, env=environment(**ADMIN_KEY), **keywords)


def _meter(*arguments):
    """The command's peak megabytes, and its seconds."""
    command, start = [sys.executable, "-S", "-c", _METER, INFERRY, *arguments], time.monotonic()
    peak = subprocess.check_output(command, env=environment(**ADMIN_KEY))
    return int(peak) / 1024, time.monotonic() - start


async def _import_whole(result, random, server, bundle):
    imported = run_inferry("import", bundle, server.http, "--load", env=ADMIN_KEY)
    result.expect(imported.returncode == 0, "the bundle to be imported and loaded in the end")
    await _ask(result, random, server)


async def _ask(result, random, server):
    client, row = await Http.connect(server), make_row(random, 16)
    result.judge(row, await client.infer("invert", row))
    client.close()


def _contents(folder):
    """Every file and folder, hidden or not."""
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {os.path.relpath(path, folder): path.is_file() and _digest(path) for path in paths}


def _digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
