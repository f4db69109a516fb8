"""What papermill's users type out of habit: it works, or the error gives the equivalent."""

import contextlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from explore.errors import InputError

_ONE_PARAMETER = ("-p", "--parameter", "--parameters")
_RAW = "A parameter that is text is taken exactly as typed."
_ADVICE = {
    ("-k", "--kernel"): (
        "The kernel is always the Python that runs explore. Leave it out, and for another "
        "environment run: /its/bin/python -m explore run ... For another release of one package, "
        "use --toolchain NAME==VERSION."
    ),
    ("--cwd",): (
        "Your notebook starts in its own folder, and a shipped one in the current folder. To read "
        "files elsewhere, declare a parameter of type Path and set it: -p NAME=PATH."
    ),
    ("-b", "--parameters_base64"): "Set each parameter with -p NAME=VALUE.",
    ("--execution-timeout",): "Use --timeout SECONDS, which limits each notebook as a whole.",
}


class RunCommand(click.Command):
    """Reads `-p NAME VALUE` as `-p NAME=VALUE`, and explains papermill's other flags."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words, rest = [], list(args)
        while rest and rest[0] != "--":
            word = rest.pop(0)
            if word in _ONE_PARAMETER and len(rest) > 1 and rest[0].isidentifier():
                words += ["-p", f"{rest.pop(0)}={rest.pop(0)}"]
            elif advice := _advice(word, rest):
                raise click.UsageError(f"{word.partition('=')[0]} is papermill's. {advice}", ctx)
            else:
                words.append(word)
        return super().parse_args(ctx, words + rest)


def _advice(word: str, following: list[str]) -> str | None:
    flag, equals, value = word.partition("=")
    values = [value] if equals else following
    if flag in ("-r", "--parameters_raw"):
        setting = "=".join(values[:2]) if len(values) > 1 else "NAME=VALUE"
        return f"{_RAW} Use: -p {shlex.quote(setting)}"
    if flag in ("-y", "--parameters_yaml"):
        import yaml

        with contextlib.suppress(yaml.YAMLError, IndexError, AttributeError, RecursionError):
            return f"Use: {_as_flags(yaml.load(values[0], yaml.BaseLoader))}"
        return "Set each parameter with -p NAME=VALUE."
    if flag == "--parameters_file":
        return "Set each parameter with -p NAME=VALUE, or write a plan and run it with -f."
    return next((advice for flags, advice in _ADVICE.items() if flag in flags), None)


def refuse_output_notebook(notebooks: Sequence[str]) -> None:
    """papermill's second argument is the notebook to write, and explore's is another to run."""
    if len(notebooks) == 2 and notebooks[1].endswith(".ipynb"):
        from explore.batch.plans.notebooks import load

        try:
            load(notebooks[1])
        except InputError as error:
            if Path(notebooks[1]).exists():
                raise
            raise InputError(
                f"{error}\nIf it is the notebook to write, as for papermill, leave it out: each "
                "executed notebook is stored in its run's folder, under --out."
            ) from None


def refuse_parameters_file(path: Path) -> None:
    """papermill's -f takes a file of parameters, and explore's takes a plan."""
    from explore.batch.plans import yaml_text

    if not path.is_file():  # a pipe can be read only once
        return
    content = yaml_text.Document(path).data
    if not isinstance(content, dict) or not content:
        return
    # A plan with a misspelled key gets the plan reader's own advice.
    if any(name.casefold().startswith("note") or name.casefold() == "known" for name in content):
        return
    flags = _as_flags({name: yaml_text.flow(value) for name, value in content.items()})
    raise InputError(
        f"{path} lists no notebooks, and -f takes a plan. If it is a file of parameters, as for "
        f"papermill, use: explore run NOTEBOOK {flags}\nTo keep them in a file, put them under "
        "'parameters:' in an entry of a plan:\nnotebooks:\n- notebook: NOTEBOOK\n  parameters: ..."
    )


def _as_flags(parameters: dict[str, Any]) -> str:
    import yaml

    def typed(value: Any) -> str:
        if isinstance(value, str):
            return value
        return yaml.safe_dump(value, default_flow_style=True).replace("'", "").strip()

    settings = (f"{name}={typed(value)}" for name, value in parameters.items())
    return " ".join(f"-p {shlex.quote(setting)}" for setting in settings)
