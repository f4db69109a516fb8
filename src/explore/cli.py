"""The `explore` command: arguments in, exit status out. Imports wait, so --help is instant."""

import contextlib
import functools
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

import click

from explore.errors import InputError
from explore.words import plural, some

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
    help="Compare with the newest run at least this old, or with this run.  "
    "[default: the plan's previous period]",
)
_settings = click.option(
    "-p",
    "--parameter",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="Set a parameter in each notebook that has it.",
)
_device = click.option("--device", help="auto, cpu, cuda, tpu, neuron or mps. It must be present.")
_timeout = click.option(
    "--timeout", metavar="SECONDS", help="The limit for each notebook.  [default: 1800]"
)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_ONE_PARAMETER = ("-p", "--parameter", "--parameters")
_PAPERMILL = {
    ("-k", "--kernel"): (
        "The kernel is always the Python that runs explore. Leave it out, and for another "
        "environment run: /its/bin/python -m explore run ... For another release of one package, "
        "use --toolchain NAME==VERSION."
    ),
    ("--cwd",): (
        "Your notebook starts in its own folder, and a shipped one in the current folder. To read "
        "files elsewhere, declare a parameter of type Path and set it: -p NAME=PATH."
    ),
    ("-r", "--parameters_raw"): "Use -p NAME=VALUE: a text parameter is taken exactly as typed.",
    ("-y", "--parameters_yaml", "-b", "--parameters_base64", "--parameters_file"): (
        "Set each parameter with -p NAME=VALUE, or write a plan and run it with -f."
    ),
    ("--execution-timeout",): "Use --timeout SECONDS, which limits each notebook as a whole.",
}


class _RunCommand(click.Command):
    """Reads `-p NAME VALUE` as `-p NAME=VALUE`, and explains papermill's other flags."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words, rest = [], list(args)
        while rest and rest[0] != "--":
            word = rest.pop(0)
            flag = word.partition("=")[0]
            if word in _ONE_PARAMETER and len(rest) > 1 and rest[0].isidentifier():
                words += ["-p", f"{rest.pop(0)}={rest.pop(0)}"]
            elif advice := next((say for these, say in _PAPERMILL.items() if flag in these), None):
                raise click.UsageError(f"{flag} is papermill's. {advice}", ctx)
            else:
                words.append(word)
        return super().parse_args(ctx, words + rest)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        # jsonschema imports this optional module if JupyterLab has installed it, and it spends up
        # to five seconds building a grammar for a string format that notebooks do not use.
        sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
        # As an exception, so that an environment that is half built is removed.
        for ending in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(ending) is signal.SIG_DFL:  # under nohup it stays ignored
                signal.signal(ending, lambda number, _: sys.exit(128 + number))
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


@main.command(cls=_RunCommand)
@click.argument("notebooks", nargs=-1, metavar="[NOTEBOOK]...")
@_settings
@click.option(
    "-f",
    "--file",
    "plan_file",
    type=click.Path(path_type=Path),
    metavar="PLAN.yaml",
    help="Run a plan. NOTEBOOK then picks entries from it.",
)
@_device
@click.option(
    "--jobs", type=click.IntRange(min=1), help="Notebooks at once.  [default: one for each core]"
)
@_timeout
@click.option(
    "--toolchain",
    "toolchains",
    multiple=True,
    metavar="NAME==VERSION",
    help="Run on another release of xla-gpu, tvm or torch-xla, or with any pip requirement or "
    "wheel. Repeat it to compare releases.",
)
@click.option(
    "--include",
    "saved",
    multiple=True,
    type=_FILE,
    help="Add saved Results to the report, such as those of python -m explore.hardware.",
)
@_since
@click.option(
    "--fail-on",
    type=click.Choice(["regression", "attention"], case_sensitive=False),
    help="Also exit with 1 on a regression, or on anything that needs attention.",
)
@_out
@click.option("--scheduler", metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
@click.option("--tls-ca-file", type=_FILE, help="The authority that signed its certificate.")
@click.option("--tls-cert", type=_FILE, help="Your certificate for it.")
@click.option("--tls-key", type=_FILE, help="Your private key.")
@click.option("--allow-insecure", is_flag=True, help="Reach it off loopback without TLS.")
@click.option(
    "--wait-for-workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="The cluster is still starting: wait until it has this many.",
)
def run(
    notebooks: tuple[str, ...],
    settings: tuple[str, ...],
    plan_file: Path | None,
    device: str | None,
    jobs: int | None,
    timeout: str | None,
    toolchains: tuple[str, ...],
    saved: tuple[Path, ...],
    since: str | None,
    fail_on: str | None,
    out: Path,
    scheduler: str | None,
    **access: Any,
) -> None:
    """Execute notebooks and write the report.

    NOTEBOOK is a shipped notebook's name or the path of your own. The default is every shipped one.
    """
    from explore import console
    from explore.batch import included
    from explore.batch.plans.plan import Options, make_plan
    from explore.batch.plans.plan_file import read_plan
    from explore.report import site
    from explore.report.changes import history
    from explore.report.changes.summary import Summary

    site.refuse_to_overwrite(out)
    if scheduler is None and any(access.values()):
        raise click.UsageError("--tls-*, --allow-insecure and --wait-for-workers need --scheduler.")
    baseline = history.parse_since(since, out)
    with contextlib.ExitStack() as stack:
        cluster = None
        if scheduler is not None:
            from explore.batch.cluster.connection import Access
            from explore.batch.cluster.dispatch import Cluster

            cluster = stack.enter_context(Cluster(Access(scheduler, **access), jobs, console.say))
        kinds = cluster.devices if cluster else None
        options = Options(settings, device, timeout, toolchains, kinds)
        plan = (
            read_plan(plan_file, notebooks, options) if plan_file else make_plan(notebooks, options)
        )
        added = included.read_all(saved, [entry.name for entry in plan.entries])

        from explore.batch import runner

        here = runner.ThisMachine(jobs, console.say, strict=bool(toolchains))
        venue = cluster or stack.enter_context(here)
        seconds = history.History(out).last_seconds()
        ended, work = runner.start(plan, out, venue, added)
        with contextlib.suppress(OSError):  # a full disk may have room again by the end
            site.write_front(out)
        # The longest first, and one that has never run may be that.
        work.sort(key=lambda job: -seconds.get(job[0].name, float("inf")))
        runner.fill(ended, work, venue, console.announce)
        moved = Summary(ended, history.History(out), baseline).speed_changes
        if moved and ended.complete:
            console.say(f"A speed has changed, so this runs again to confirm: {some(moved, 5)}")
            runner.time_again(ended, plan, venue, moved)
    summary, page = site.publish(ended, out, baseline)
    click.echo(f"{console.verdict(summary)}\nFront page: {out / 'index.html'}\nReport: {page}")
    # A gate that had a baseline must not pass because nothing could be compared with it.
    gates = {
        "regression": summary.regressed or summary.uncompared,
        "attention": summary.concerns or summary.uncompared,
        None: False,
    }
    sys.exit(1 if gates[fail_on] or not all(each.ok for each in ended.notebooks) else 0)


@main.command()
@click.argument("notebook")
@click.option(
    "--toolchain", required=True, metavar="NAME", help="xla-gpu, tvm, torch-xla or any package."
)
@click.option("--good", required=True, metavar="VERSION", help="The release to compare with.")
@click.option("--bad", required=True, metavar="VERSION", help="One that differs, or latest.")
@click.option(
    "--check", required=True, metavar="CHECK", help="Whose verdicts count. It may hold *."
)
@click.option("--case", multiple=True, metavar="NAME=VALUE", help="Only cases with this value.")
@_settings
@_device
@_timeout
@_out
def bisect(
    notebook: str,
    toolchain: str,
    good: str,
    bad: str,
    check: str,
    case: tuple[str, ...],
    out: Path,
    **options: Any,
) -> None:
    """Find the first release on which a check's verdict differs from the good one's.

    Exit status: 0 it was found, 1 there is none or it is uncertain, 2 bad usage or input.
    """
    from explore import console
    from explore.batch import bisection
    from explore.batch.plans.plan import Options, split_settings
    from explore.report import site
    from explore.report.wording import printable

    site.refuse_to_overwrite(out)
    question = notebook, toolchain, (good, bad), check, split_settings(case, "--case")
    announce = functools.partial(console.announce, is_counted=False)
    search, ended = bisection.bisect(*question, Options(**options), out, announce, console.say)
    click.echo(f"{printable(str(search))}\nReport: {site.publish(ended, out)[1]}")
    sys.exit(0 if search.first_different and not search.undecided else 1)


@main.group(invoke_without_command=True)
@click.pass_context
def cache(context: click.Context) -> None:
    """See or clear the environments that --toolchain has built, and nvcc's output."""
    if context.invoked_subcommand:
        return
    from explore import console, packages
    from explore.batch.toolchains.environments import cached

    listing = console.cached(found) if (found := cached()) else "It is empty."
    click.echo(f"Cache: {packages.cache_folder()}\n{listing}")


@cache.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
def clear(names: tuple[str, ...]) -> None:
    """Remove these entries, or all of them. An environment that a run is using stays."""
    from explore.batch.toolchains.environments import cached

    removed = []
    for each in cached(names):
        if each.remove_if_idle():
            removed.append(each.label)
        else:
            click.echo(f"In use, so kept: {each.label}", err=True)
    click.echo(f"Removed {some(removed, 10) or 'nothing'}.")


@main.command()
@click.argument("old", required=False)
@click.argument("new", required=False)
@_since
@_out
def diff(old: str | None, new: str | None, since: str | None, out: Path) -> None:
    """Print the summary of NEW against OLD. The defaults are the newest run and its baseline."""
    from explore.report import markdown
    from explore.report.changes import history
    from explore.report.changes.summary import Summary

    if old and since:
        raise click.UsageError("Give OLD or --since, not both.")
    latest, baseline = history.load_run(out, new), history.parse_since(old or since, out)
    click.echo(markdown.to_text(Summary(latest, history.History(out), baseline)), nl=False)


@main.command()
@_since
@_out
def render(since: str | None, out: Path) -> None:
    """Rebuild every page from the stored runs. It needs no toolchain."""
    from explore.report import site
    from explore.report.changes import history

    site.refuse_to_overwrite(out)
    count, unreadable = site.render_all(out, history.parse_since(since, out))
    for why in unreadable:
        click.echo(f"Passed over: {why}", err=True)
    click.echo(f"Rendered {plural(count, 'run')}. Report: {out / 'index.html'}")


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
    from explore.report.changes.history import load_run
    from explore.report.export import to_csv, to_json

    stored = load_run(out, reference)
    for execution in stored.notebooks:
        if execution.status != "finished":
            click.echo(f"Note: {execution.name} did not finish ({execution.status}).", err=True)
    text = to_csv(stored.notebooks) if kind == "csv" else to_json(stored)
    click.echo(text.encode(errors="backslashreplace"), nl=False)


@main.command(name="list")
@click.argument("references", nargs=-1, metavar="[NOTEBOOK]...")
def list_notebooks(references: tuple[str, ...]) -> None:
    """Show notebooks with their parameters. The default is every shipped one."""
    from explore.batch.plans import notebooks
    from explore.console import describe

    click.echo("\n\n".join(map(describe, notebooks.load_all(references))))


@main.command()
@click.argument("references", nargs=-1, metavar="[NOTEBOOK]...")
def doctor(references: tuple[str, ...]) -> None:
    """Show what this machine has and can run, and the command that enables the rest."""
    from explore.batch.plans import notebooks
    from explore.doctor import examine

    click.echo(examine(notebooks.load_all(references)))


@main.command()
@click.argument("name")
def new(name: str) -> None:
    """Write a working notebook for a new topic: into notebooks/ if that is here, else here."""
    from explore.batch.plans import notebooks

    path = notebooks.create(name)
    click.echo(f"Wrote {path}. To run it: explore run {shlex.quote(str(path))}")
