"""The `explore` command: arguments in, exit status out. Imports wait, so --help is instant."""

import sys
from pathlib import Path
from typing import Any

import click

from explore.errors import InputError

DEFAULT_TIMEOUT = 1800

_out = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="reports",
    show_default=True,
    help="The folder of runs and pages.",
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        # jsonschema imports this optional module if JupyterLab has installed it, and it spends up
        # to five seconds building a grammar for a string format that notebooks do not use.
        sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (InputError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="accel-explore")
def main() -> None:
    """Run kernel investigations in batch, and read what they found.

    Exit status: 0 every notebook finished, 1 one did not, 2 bad usage or input.
    """


@main.command()
@click.argument("notebooks", nargs=-1, metavar="[NOTEBOOK]...")
@click.option(
    "-p",
    "--parameter",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="Set a parameter in each notebook that has it.",
)
@click.option("--device", help="auto, cpu, cuda, tpu, neuron or mps. It must be present.")
@click.option(
    "--jobs",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    help="How many notebooks run at once.",
)
@click.option(
    "--timeout",
    type=float,
    default=DEFAULT_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="The limit for each notebook.",
)
@_out
def run(
    notebooks: tuple[str, ...],
    settings: tuple[str, ...],
    device: str | None,
    jobs: int,
    timeout: float,
    out: Path,
) -> None:
    """Execute notebooks and write the report.

    NOTEBOOK is a shipped notebook's name or the path of your own. The default is every shipped one.
    """
    from explore.batch.plan import make_plan

    plan = make_plan(notebooks, settings, device, timeout)

    from explore.batch.runner import run_plan
    from explore.report import console, pages

    finished = run_plan(plan, out, jobs, console.announce)
    click.echo(f"Report: {pages.write_site(finished, out)}")
    sys.exit(0 if all(execution.ok for execution in finished.notebooks) else 1)


@main.command()
@click.argument("reference", required=False, metavar="[RUN]")
@click.option(
    "--format",
    "kind",
    type=click.Choice(["json", "csv"], case_sensitive=False),
    default="json",
    show_default=True,
)
@_out
def export(reference: str | None, kind: str, out: Path) -> None:
    """Print a run's results. RUN is an id, its start, or a folder; the default is the newest."""
    from explore.batch import store
    from explore.report.export import to_csv, to_json

    stored = store.load(store.find(out, reference))
    for execution in stored.notebooks:
        if execution.status != "finished":
            click.echo(f"Note: {execution.name} did not finish ({execution.status}).", err=True)
    text = to_csv(stored) if kind == "csv" else to_json(stored)
    click.echo(text.encode(errors="backslashreplace"), nl=False)


@main.command(name="list")
@click.argument("references", nargs=-1, metavar="[NOTEBOOK]...")
def list_notebooks(references: tuple[str, ...]) -> None:
    """Show notebooks with their parameters. The default is every shipped one."""
    from explore.batch import notebooks
    from explore.report.console import describe

    loaded = map(notebooks.load, references or notebooks.shipped())
    click.echo("\n\n".join(map(describe, loaded)))
