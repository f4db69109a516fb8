"""Whatever has been public stays public. `public_names.txt` lists it, a name or a command a line.

To add new names to the list, run this file: `.venv/bin/python tests/test_public_names.py`.
"""

import importlib
import inspect
from pathlib import Path

import click
import pytest

from explore import cli

pytestmark = pytest.mark.quick

LISTED = Path(__file__).with_name("public_names.txt")
TOPICS = ("allreduce", "coloring", "fp8", "rotary", "split")
MODULES = [
    "explore",
    *(f"explore.{name}" for name in ("cuda", "figures", "host", "measure", "results")),
]
MODULES += [f"explore.topics.{topic}" for topic in TOPICS]


def arguments(function):
    """`0:x` can be given first, and `seed` by its name. `!` marks one that must be given."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # not a function, or one written in C
        return set()
    words = set()
    for position, p in enumerate(parameters):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            words.add("*" if p.kind is p.VAR_POSITIONAL else "**")
            continue
        words.add(p.name if p.kind is p.KEYWORD_ONLY else f"{position}:{p.name}")
        if p.default is p.empty:
            words.add(f"!{p.name}")
    return words


def commands(name, command):
    options = [p for p in command.params if isinstance(p, click.Option)]
    yield name, {flag for option in options for flag in option.opts}
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)


def offered():
    names = dict(commands("$ explore", cli.main))
    for module in map(importlib.import_module, MODULES):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            names[name] = arguments(value)
            if inspect.isclass(value) and value.__module__.startswith("explore"):
                members = {*vars(value), *getattr(value, "__dataclass_fields__", ())}
                for member in (each for each in members if not each.startswith("_")):
                    names[f"{name}.{member}"] = arguments(getattr(value, member, None))
    return names


def listed():
    lines = (line.partition(" | ") for line in LISTED.read_text().splitlines())
    return {name: set(words.split()) for name, _, words in lines}


def breaks(before, now):
    for name, words in before.items():
        if name not in now:
            yield f"{name} is gone"
            continue
        for word in sorted(words ^ now[name]):
            if word.startswith("!") and word not in words:
                yield f"{name} now requires {word[1:]}"
            elif not word.startswith("!") and word in words:
                yield f"{name} lost {word}"


def test_no_name_argument_or_flag_has_gone():
    assert list(breaks(listed(), offered())) == []


def test_new_names_are_listed():
    assert offered() == listed(), __doc__


def test_each_kind_of_break_is_noticed():
    before = {"f": arguments(lambda x, y=1, *, z=2: 0)}
    assert list(breaks(before, {"f": arguments(lambda x=0, y=1, w=3, *, z=2: 0)})) == []
    assert list(breaks(before, {})) == ["f is gone"]
    changed = {"f": arguments(lambda y, x: 0)}
    lost = ["f now requires y", "f lost 0:x", "f lost 1:y", "f lost z"]
    assert list(breaks(before, changed)) == lost


if __name__ == "__main__":
    names = offered()
    if broken := list(breaks(listed(), names)):
        raise SystemExit("\n".join(broken))
    lines = (
        " | ".join(filter(None, [name, " ".join(sorted(names[name]))])) for name in sorted(names)
    )
    LISTED.write_text("\n".join(lines) + "\n")
