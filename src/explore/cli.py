"""The `explore` command: arguments in, exit status out. Imports wait, so --help is instant."""

import sys
from pathlib import Path
from typing import Any

import click

from explore.errors import InputError

_out = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="reports",
    show_default=True,
    help="The folder of runs and pages.",
)
_since = click.option(
    "--since",
    metavar="7d|RUN",
    help="Compare with the newest run at least this old, or with this run.",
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
            ctx.exit(2 if isinstance(error, InputError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="accel-explore")
def main() -> None:
    """Run kernel investigations in batch, and read what they found.

    Exit status: 0 every notebook finished, 1 one did not (or --fail-on), 2 bad usage or input.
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
@click.option(
    "-f",
    "--file",
    "plan_file",
    type=click.Path(path_type=Path),
    metavar="PLAN.yaml",
    help="Run a plan. NOTEBOOK then picks entries from it.",
)
@click.option("--device", help="auto, cpu, cuda, tpu, neuron or mps. It must be present.")
@click.option(
    "--jobs", type=click.IntRange(min=1), help="Notebooks at once.  [default: one for each core]"
)
@click.option("--timeout", metavar="SECONDS", help="The limit for each notebook.  [default: 1800]")
@_since
@click.option(
    "--fail-on",
    type=click.Choice(["regression", "attention"], case_sensitive=False),
    help="Also exit with 1 on a regression, or on anything that needs attention.",
)
@_out
def run(
    notebooks: tuple[str, ...],
    settings: tuple[str, ...],
    plan_file: Path | None,
    device: str | None,
    jobs: int | None,
    timeout: str | None,
    since: str | None,
    fail_on: str | None,
    out: Path,
) -> None:
    """Execute notebooks and write the report.

    NOTEBOOK is a shipped notebook's name or the path of your own. The default is every shipped one.
    """
    from explore.batch.plan import Options, make_plan
    from explore.batch.plan_file import read_plan
    from explore.report.baselines import parse_since

    options = Options(settings, device, timeout)
    plan = read_plan(plan_file, notebooks, options) if plan_file else make_plan(notebooks, options)
    baseline = parse_since(since, out)

    from explore.batch.runner import run_plan
    from explore.report import console, history, site

    ended = run_plan(plan, out, jobs, history.read_history(out).last_seconds(), console.announce)
    summary, page = site.publish(ended, out, baseline)
    click.echo(f"{console.verdict(summary)}\nReport: {page}")
    # A gate that was given its baseline must not pass because nothing could be compared with it.
    regressed = summary.regressed or bool(since and summary.uncompared)
    gates = {"regression": regressed, "attention": summary.concerns, None: False}
    sys.exit(1 if gates[fail_on] or not all(each.ok for each in ended.notebooks) else 0)


@main.command()
@click.argument("old", required=False)
@click.argument("new", required=False)
@_since
@_out
def diff(old: str | None, new: str | None, since: str | None, out: Path) -> None:
    """Print the summary of NEW against OLD. The defaults are the newest run and its baseline."""
    from explore.report import baselines, brief, history, summary

    if old and since:
        raise click.UsageError("Give OLD or --since, not both.")
    stored, latest = history.read_history(out), history.load_run(out, new)
    baseline = baselines.parse_since(old or since, out)
    click.echo(brief.to_text(summary.summarize(latest, stored, baseline)), nl=False)


@main.command()
@_since
@_out
def render(since: str | None, out: Path) -> None:
    """Rebuild every page from the stored runs. It needs no toolchain."""
    from explore.report import baselines, site, words

    count, unreadable = site.render_all(out, baselines.parse_since(since, out))
    for why in unreadable:
        click.echo(f"Passed over: {why}", err=True)
    click.echo(f"Rendered {words.plural(count, 'run')}. Report: {out / 'index.html'}")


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
    from explore.report.export import to_csv, to_json
    from explore.report.history import load_run

    stored = load_run(out, reference)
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
