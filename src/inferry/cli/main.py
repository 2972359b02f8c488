"""The command's entry point."""

import gc
import pkgutil

import click

from inferry.core.about import __version__

COMMANDS = {
    "serve": "inferry.cli.serve:serve",
    "runner": "inferry.compat.clarifai.command:runner",
    "check": "inferry.cli.check:check",
    "infer": "inferry.cli.infer:infer",
    "batch": "inferry.cli.batch:batch",
    "bench": "inferry.cli.bench:bench",
    "models": "inferry.cli.models:models",
    "workers": "inferry.cli.workers:workers",
    "export": "inferry.cli.bundles:export",
    "import": "inferry.cli.bundles:import_",
}


class _LazyGroup(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        gc.disable()  # Imports create many objects and no garbage.
        try:
            for name in [cmd_name] if cmd_name in COMMANDS else COMMANDS:  # A misspelt name is compared with all.
                self.add_command(pkgutil.resolve_name(COMMANDS[name]), name)
        finally:
            gc.freeze()
            gc.enable()
        return super().get_command(ctx, cmd_name)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="inferry")
def main() -> None:
    """Serve machine-learning models over HTTP and gRPC."""
