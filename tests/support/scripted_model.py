"""A model that does as each word says, and writes down every call. Files beside it steer its load and its close.

Their names end in `.tmp`, or a worker's replacement would take them for an edit, and reload the model.
"""

import ctypes
import json
import os
import resource
import signal
import time

import inferry


class Scripted(inferry.Model):
    def load(self):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        self.note("loads", os.getpid())
        self.wait_while(lambda: self.has("hold-load"))
        if self.has("raise-in-load"):
            raise OSError("the weights are missing")
        if self.has("crash-in-load"):
            os.abort()

    @inferry.batched(max_size=8)
    def predict(self, word: list[str], suffix: str = "") -> list[str]:
        self.note("calls", word)
        for each in word:
            self.obey(each)
        return [each.upper() + suffix for each in word]

    def close(self):
        self.note("closes", os.getpid())
        self.wait_while(lambda: self.has("hold-close"))
        if self.has("raise-in-close"):
            raise OSError("the disk is full")

    def obey(self, word):
        match word.partition("-")[0]:
            case "wait":
                self.wait_while(lambda: not self.has(word))
            case "raise":
                raise ValueError(f"cannot take {word}")
            case "refuse":
                raise inferry.InvalidInput(f"will not take {word}")
            case "segfault":
                ctypes.string_at(0)
            case "oom":
                os.kill(os.getpid(), signal.SIGKILL)
            case "exit":
                os._exit(3)
            case "quit":
                raise SystemExit(4)
            case "hang":
                ctypes.PyDLL(None).sleep(170)  # In native code, holding the GIL.
            case "fork":
                if not os.fork():
                    self.note("forks", os.getpid())
                    time.sleep(170)
                    os._exit(0)

    def has(self, name):
        return (self.directory / f"{name}.tmp").exists()

    def note(self, name, entry):
        with (self.directory / f"{name}.tmp").open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def wait_while(self, condition):
        while condition():
            time.sleep(0.005)
