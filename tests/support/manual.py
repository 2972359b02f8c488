"""Reads the manual's fenced blocks, and runs them as a reader would. Only their ports are changed."""

import contextlib
import dataclasses
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

from support.server import REPOSITORY, ServerProcess, environment, write_files

PAGES = {path.stem: path for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]}
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
RUNNABLE = {"sh", "python", "toml"}


@dataclasses.dataclass(frozen=True)
class Block:
    language: str
    text: str

    @property
    def steps(self):
        """What must be run: each command of a shell block, and another block as a whole."""
        if self.language != "sh":
            return [self.text] * (self.language in RUNNABLE)
        commands, command = [], ""
        for line in self.text.splitlines(keepends=True):
            command += line
            with contextlib.suppress(ValueError):  # A quote is still open.
                if not line.endswith("\\\n"):
                    commands += [command.strip()] * bool(shlex.split(command, comments=True))
                    command = ""
        assert not command, f"this command does not end: {command}"
        return commands


def blocks(page):
    return [Block(language, textwrap.dedent(text)) for _, language, text in FENCE.findall(PAGES[page].read_text())]


def prose(path):
    return FENCE.sub("", path.read_text())


def anchors(path):
    """Those that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class Terminal(ServerProcess):
    """A shell command that runs until it is stopped."""

    def __init__(self, script, folder, variables, log):
        self._log, self.front = log, "listener"
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                ["bash", "-c", script], cwd=folder, env=variables, stdout=output, stderr=output
            )

    def stop(self):
        assert super().stop() == 0, self.output


class Reader:
    """Follows one page in an empty folder. A block is named by some words that only it holds.

    `unread` is the steps that have not been run. A new server takes the place of the one before.
    """

    def __init__(self, page, scratch, excused):
        self.blocks, self.folder, self._scratch, self._excused = blocks(page), scratch / "work", scratch, excused
        self.unread = [step for block in self.blocks for step in block.steps if not step.startswith(excused)]
        self.ports, self.server, self._exports, self._terminals = {}, None, "", contextlib.ExitStack()
        self.folder.mkdir()
        write_files(scratch, {".curlrc": "fail-with-body\nsilent\nshow-error\n"})
        self.variables = environment(
            PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            CURL_HOME=str(scratch),
            XDG_STATE_HOME=str(scratch),
            INFERRY_HTTP_PORT="0",
            INFERRY_GRPC_PORT="0",
            INFERRY_METRICS_PORT="0",
            INFERRY_HEALTH_PORT="0",
        )

    def close(self):
        self._terminals.close()

    def block(self, words):
        found = [block for block in self.blocks if words in block.text]
        assert len(found) == 1, f"{len(found)} blocks hold {words!r}"
        return found[0]

    def write(self, files):
        write_files(self.folder, files)

    def save(self, words, path):
        """Write a block to a file, for the caller to load."""
        self.write({path: self._take(self.block(words).text)})

    def sh(self, words):
        """Run a block's commands, and give what each printed."""
        return [self.type(self._take(step)) for step in self.block(words).steps if not step.startswith(self._excused)]

    def type(self, command):
        """Run one command, which must succeed. A server or a runner gets a terminal of its own."""
        if command.startswith("export "):
            self._exports += f"{command}\n"
            return ""
        script = f"set -eo pipefail\n{self._with_ports(self._exports + command)}"
        lasting = re.search(r"\binferry (serve|runner) ", command)
        if lasting is None:
            return self._run("bash", "-c", script)
        if lasting[1] == "serve":
            self.close()
        script = script.replace(lasting[0], f"exec {lasting[0]}")  # So that a signal reaches it.
        terminal = Terminal(script, self.folder, self.variables, self._scratch / f"{lasting[1]}.log")
        self._terminals.callback(terminal.stop)
        if lasting[1] == "serve":
            terminal.wait_until_started()
            self.server = terminal
            self.ports |= {"8000": terminal.port, "8001": terminal.grpc.rpartition(":")[2]}
            self.variables["INFERRY_URL"] = f"http://{terminal.http}"
        return terminal.output

    def python(self, words, within="BLOCK"):
        """Run a block as a script, and give what it printed. `within` holds what a fragment takes for granted."""
        text = self._take(self.block(words).text)
        script = re.sub(
            r"^( *)BLOCK$", lambda match: textwrap.indent(text, match[1]), textwrap.dedent(within), flags=re.MULTILINE
        )
        self.write({"example.py": self._with_ports(script)})
        return self._run(sys.executable, "example.py")

    def _take(self, step):
        self.unread = [each for each in self.unread if each != step]
        return step

    def _with_ports(self, text):
        hosts = set(re.findall(r"(?:http|grpc)s?://([\w.-]+)", text)) - {"localhost"}
        assert not hosts, f"an example that is run may call only localhost, and not {hosts}"
        return re.sub(r"(?<=localhost:)\d+", lambda port: str(self.ports[port[0]]), text)

    def _run(self, *command):
        ended = subprocess.run(
            command, cwd=self.folder, env=self.variables, capture_output=True, text=True, check=False, timeout=150
        )
        assert ended.returncode == 0, f"{command[-1]}\n{ended.stdout}\n{ended.stderr}"
        return ended.stdout
