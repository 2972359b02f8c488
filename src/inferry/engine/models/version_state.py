"""The states of a model version, and the legal moves between them."""

import enum

from inferry.core.errors import Unavailable, show


class VersionState(enum.Enum):
    """Each value is the reason that clients are given for a refusal in that state."""

    LOADING = "it is loading"
    #: At least one worker serves, or is being replaced while requests wait.
    READY = ""
    #: Every worker has failed. Their supervisors keep retrying.
    FAILED = "it has failed"
    NO_WORKERS = "its workers have been stopped"
    #: The version is remote, and no worker has attached to it.
    NO_RUNNER = "no runner is attached"
    STOPPING = "the server is stopping"


_S = VersionState
_LEGAL_MOVES: dict[VersionState, set[VersionState]] = {
    _S.LOADING: {_S.READY, _S.FAILED, _S.NO_WORKERS, _S.NO_RUNNER, _S.STOPPING},
    _S.READY: {_S.FAILED, _S.NO_WORKERS, _S.NO_RUNNER, _S.STOPPING},
    _S.FAILED: {_S.READY, _S.NO_WORKERS, _S.NO_RUNNER, _S.STOPPING},
    _S.NO_WORKERS: {_S.READY, _S.FAILED, _S.STOPPING},
    _S.NO_RUNNER: {_S.READY, _S.FAILED, _S.STOPPING},
    _S.STOPPING: set(),
}


class VersionStatus:
    """The current state of one version, with the reason if it is not ready."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self.state = VersionState.LOADING
        self.reason: str = self.state.value
        #: This is an attribute and not a property because every request reads it.
        self.is_ready = False

    def move_to(self, state: VersionState, reason: str = "") -> None:
        if state is not self.state and state not in _LEGAL_MOVES[self.state]:
            raise RuntimeError(f"a version cannot move from {self.state.name} to {state.name}")
        self.state, self.reason, self.is_ready = state, reason or state.value, state is VersionState.READY

    def require_ready(self) -> None:
        if not self.is_ready:
            raise Unavailable(f"model {show(self._model_name)} is not ready: {self.reason}")
