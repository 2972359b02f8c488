"""The `inferry` command with its counting taken out, to show what that costs."""

from unittest import mock

from inferry.cli.main import main
from inferry.engine.scheduling.statistics import Statistics


def _nothing(*_):
    pass


if __name__ == "__main__":
    with mock.patch.multiple(
        Statistics, record_ended=_nothing, record_batch=_nothing
    ):  # This fails if either is renamed.
        main()
