"""The command's entry point."""

import click

from inferry.cli.batch import batch
from inferry.cli.bench import bench
from inferry.cli.bundles import export, import_
from inferry.cli.check import check
from inferry.cli.infer import infer
from inferry.cli.models import models
from inferry.cli.serve import serve
from inferry.cli.workers import workers
from inferry.compat.clarifai.command import runner
from inferry.core.about import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="inferry")
def main() -> None:
    """Serve machine-learning models over HTTP and gRPC."""


for command in (serve, runner, check, infer, batch, bench, models, workers, export, import_):
    main.add_command(command)
