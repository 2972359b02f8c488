"""Chooses the environment of a model version, and prepares it without blocking the event loop."""

import asyncio
import dataclasses
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from inferry.core.errors import LoadError
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.engine.pool.child_process import WorkerCommand
from inferry.runtimes.registry import RUNTIMES

if TYPE_CHECKING:
    from inferry.engine.environments.interpreter import Interpreter

#: After a failure, the next attempt waits this many times as long as the failed one took, up to the maximum.
_RETRY_DELAY_FACTOR = 10
_MAX_RETRY_DELAY_S = 300.0


@dataclasses.dataclass(frozen=True)
class Environments:
    """Decides which of a server's models run outside the server's own environment."""

    installs_requirements: bool = False

    def has_own(self, spec: ModelSpec) -> bool:
        """Return whether the version may need another interpreter. This looks up at most two paths, and reads none."""
        if RUNTIMES[spec.runtime].module is None:
            return False
        return spec.settings.python is not None or (self.installs_requirements and bool(_requirements_files(spec)))


class ModelEnvironment:
    """The environment of one version. All of the version's workers, including replacements, run in the same one."""

    def __init__(self, environments: Environments | None = None) -> None:
        self._environments = environments or Environments()
        self._is_prepared = False
        #: Once the environment is prepared, `None` means the server's own.
        self._interpreter: Interpreter | None = None
        self._lock = asyncio.Lock()
        self._failure, self._retry_at = "", 0.0

    async def prepare(self, spec: ModelSpec) -> None:
        """Find, build or unpack the environment. Await this before each worker is started. Raises `LoadError`.

        The spec is the version's current one, which may point to its last good copy.
        """
        async with self._lock:
            if self._is_prepared and (self._interpreter is None or self._interpreter.exists()):
                return
            if not (self._is_prepared or self._environments.has_own(spec)):
                self._is_prepared = True
                return
            if time.monotonic() < self._retry_at:
                raise LoadError(self._failure)
            # These imports are slow, and most servers never need them.
            from inferry.engine.environments.cache import Progress
            from inferry.engine.environments.choice import find_interpreter

            # A build may take minutes, so it must not occupy one of the few threads that `to_thread` uses.
            progress, thread = Progress(spec.name), ThreadPoolExecutor(1, "inferry-environment")
            try:
                self._interpreter = await asyncio.wrap_future(
                    thread.submit(find_interpreter, spec, _requirements_files(spec), progress)
                )
            except Exception as error:  # Any other exception than `LoadError` would end the worker's supervisor.
                if not isinstance(error, LoadError | OSError):
                    logger.error("internal error", exc_info=error)
                self._failure = str(error) if isinstance(error, LoadError) else f"its environment is unusable: {error}"
                self._retry_at = time.monotonic() + min(_RETRY_DELAY_FACTOR * progress.elapsed_s, _MAX_RETRY_DELAY_S)
                raise LoadError(self._failure) from None
            finally:
                progress.cancel()
                thread.shutdown(wait=False)
            self._is_prepared = True

    def adapt(self, command: WorkerCommand) -> WorkerCommand:
        """Return the command that starts the same worker in this environment, which must have been prepared."""
        if self._interpreter is None:
            return command
        program = (str(self._interpreter.python), *command.program[1:])
        return dataclasses.replace(
            command, program=program, variables={**command.variables, **self._interpreter.variables}
        )


def _requirements_files(spec: ModelSpec) -> list[Path]:
    """Return the files in the model's folder and in its version's folder, or the one beside a single-file model."""
    folders = (
        dict.fromkeys([Path(spec.folder or spec.directory), spec.directory, spec.file_folder]) if spec.file else {}
    )
    return [file for folder in folders if os.path.isfile(file := folder / "requirements.txt")]  # noqa: PTH113
