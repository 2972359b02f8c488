"""A model that says a mark in whichever way a request names. A way that changes the worker puts it back."""

import asyncio
import contextlib
import ctypes
import io
import logging
import multiprocessing
import os
import resource
import subprocess
import sys
import threading
import warnings
from collections.abc import AsyncIterator, Iterator

import inferry

print("imported")


class Talkative(inferry.Model):
    def load(self):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print("loaded")

    def predict(self, word: str, mark: str = "") -> str:
        WAYS.get(word, print)(mark or word)
        return word

    def generate(self, word: str) -> Iterator[str]:
        yield word
        print(word)

    async def stream(self, word: AsyncIterator[str]) -> AsyncIterator[str]:
        async for each in word:
            await asyncio.sleep(0)
            print(each)
            yield each

    def close(self):
        print("closed", end="")


def exception(mark):
    try:
        raise ValueError("the cause")
    except ValueError:
        logging.getLogger("scorer").exception(mark)


def own_handler(mark):
    log = logging.getLogger("library")
    log.addHandler(handler := logging.StreamHandler())
    log.warning(mark)
    log.removeHandler(handler)


def configured(mark, **settings):
    before, logging.root.handlers = logging.root.handlers, []
    logging.basicConfig(format="mine: %(message)s", **settings)
    logging.error(mark)
    logging.root.handlers = before


def threads(mark):
    def count(name):
        for index in range(300):
            print(mark, name, index)

    sys.setswitchinterval(1e-6)
    for thread in [each.start() or each for each in (threading.Thread(target=count, args=(n,)) for n in "abcd")]:
        thread.join()
    sys.setswitchinterval(0.005)


def forked(mark):
    (child := multiprocessing.get_context("fork").Process(target=print, args=(mark,))).start()
    child.join()


def progress(mark):
    from tqdm import tqdm

    for _ in tqdm(range(50), mark, mininterval=0):
        pass


def inspecting(mark):
    import click

    stream = sys.stdout
    assert (stream.fileno(), stream.isatty(), stream.encoding, stream.mode) == (1, False, "utf-8", "w")
    stream.reconfigure(line_buffering=True)
    with contextlib.redirect_stdout(io.StringIO()) as kept:
        print(mark)
    stream.write(kept.getvalue()[:3])
    click.echo(kept.getvalue()[3:], nl=False)


def replacing(mark):
    before, sys.stdout = sys.stdout, io.TextIOWrapper(sys.stdout.buffer, "utf-8")
    print(mark)
    sys.stdout.detach()
    sys.stdout = before


def flood(mark):
    for index in range(3000):
        print(mark, index)
        os.write(2, f"{mark} native {index}\n".encode())


def raising(mark):
    raise ValueError(mark)


WAYS = {
    "stderr": lambda mark: print(mark, file=sys.stderr),
    "info": lambda mark: logging.getLogger("scorer").info(mark),
    "error": lambda mark: logging.getLogger("scorer").error(mark),
    "warn": lambda mark: warnings.warn(mark, stacklevel=1),
    "native": lambda mark: ctypes.CDLL(None).puts(mark.encode()),
    "bytes": lambda mark: sys.stdout.buffer.write(mark.encode() + b" \xff\n"),
    "surrogate": lambda mark: print(mark, "\udcff"),
    "program": lambda mark: subprocess.run(["echo", mark], check=True),
    "endless": lambda mark: sys.stdout.write(mark * 5000),
    "to_file": lambda mark: configured("in the file", filename=mark),
    "crash": lambda _: ctypes.string_at(0),
    **{way.__name__: way for way in (exception, own_handler, configured, threads, forked, progress)},
    **{way.__name__: way for way in (inspecting, replacing, flood, raising)},
}
