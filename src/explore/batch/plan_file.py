"""A plan file as a Plan. Every mistake is found here, and reported with its line."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path

from explore import host
from explore.batch import notebooks, plan, values, yaml_text
from explore.batch.notebooks import Notebook
from explore.batch.plan import Options, Plan, Request
from explore.batch.store import Known, Series
from explore.batch.yaml_text import Node
from explore.errors import InputError, nearest

MAX_ENTRIES = 200
MAX_KNOWN = 1000
_SHARED = ("device", "timeout")


def read_plan(path: Path, only: Sequence[str], options: Options) -> Plan:
    """The command line's `options` override the file's, and `only` picks entries from it."""
    root = yaml_text.read(path)
    top = root.fields("A plan", ("notebooks", "known", "name", "every", "url", *_SHARED))
    if "notebooks" not in top or not top["notebooks"].items():
        root.fail("the plan lists no notebooks. Add 'notebooks:', and under it '- NAME' for each.")
    folder = path.absolute().parent
    listed = list(_within_limit(top["notebooks"].items(), top, folder))

    by_name: dict[str, Node] = {}
    for node, request in listed:
        if (first := by_name.get(request.name.casefold())) is not None:
            node.fail(
                f"{request.name} is also the entry at {first.place}. "
                "Give each its own 'name', and list a matrix value once."
            )
        by_name[request.name.casefold()] = node
    names = {name for _, request in listed for name in request.aliases}
    for name in only:
        if name not in names:
            raise InputError(f"{path} has no entry {name!r}.{nearest(name, names)}")
    chosen = [(n, r) for n, r in listed if not only or r.aliases & set(only)]
    options.check([request.notebook for _, request in chosen])

    entries = []
    for node, request in chosen:
        with _at(node):
            entries.append(plan.resolve(options.override(request)))
    marks = top["known"].items() if "known" in top else []
    if len(marks) > MAX_KNOWN:
        top["known"].fail(f"a plan may have at most {MAX_KNOWN:,} known findings.")
    series = Series(
        name=top["name"].text("name") if "name" in top else path.stem,
        every_seconds=_duration(top["every"]) if "every" in top else Series.every_seconds,
        url=_url(top["url"]) if "url" in top else None,
        one_off=bool(only or options.settings),
    )
    return Plan(entries, series, [_known(mark, [r for _, r in listed]) for mark in marks])


@contextlib.contextmanager
def _at(node: Node) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if str(error).startswith(node.place):
            raise
        node.fail(error)


def _within_limit(
    items: Sequence[Node], top: dict[str, Node], folder: Path
) -> Iterator[tuple[Node, Request]]:
    too_many = f"a plan may have at most {MAX_ENTRIES} notebook runs, counting each matrix case."
    if len(items) > MAX_ENTRIES:
        items[MAX_ENTRIES].fail(too_many)
    shared = {key: top[key] for key in _SHARED if key in top}
    total = 0
    for item in items:
        keys = ("notebook", "name", "parameters", "matrix", *_SHARED)
        is_bare = isinstance(item.value, str)
        fields = shared | ({"notebook": item} if is_bare else item.fields("An entry", keys))
        if "notebook" not in fields:
            item.fail("an entry needs 'notebook:', with a shipped name or a path.")
        axes = fields["matrix"].mapping("matrix").values() if "matrix" in fields else []
        total += math.prod(len(axis.items()) for axis in axes)
        if total > MAX_ENTRIES:
            item.fail(too_many)
        yield from ((item, request) for request in _requests(fields, folder))


def _requests(fields: dict[str, Node], folder: Path) -> Iterator[Request]:
    reference = fields["notebook"].text("notebook")
    with _at(fields["notebook"]):
        notebook = notebooks.load(reference, folder)
    fixed, axes = (
        fields[key].fields(notebook.name, dict.fromkeys([*notebook.parameters, *extra]))
        if key in fields
        else {}
        for key, extra in (("parameters", ()), ("matrix", ("device",)))
    )
    for name, axis in axes.items():
        if name in fixed:
            axis.fail(f"{name!r} is in both parameters and matrix.")
        if not axis.items():
            axis.fail(f"the matrix has no values for {name!r}.")
    stem = fields["name"].text("name") if "name" in fields else notebook.name
    timeout = _duration(fields["timeout"]) if "timeout" in fields else plan.DEFAULT_TIMEOUT

    for point in itertools.product(*(axis.items() for axis in axes.values())):
        varied = dict(zip(axes, point, strict=True))
        device = varied.pop("device", None) or (None if "device" in fixed else fields.get("device"))
        kind = _device(device) if device else None
        texts = {
            name: _text(notebook, name, node, folder) for name, node in (fixed | varied).items()
        }
        labels = {
            name: str(kind) if name == "device" else _label(notebook, name, varied[name])
            for name in axes
        }
        name = plan.file_name("-".join([stem, *(f"{k}_{v}" for k, v in labels.items())]))
        aliases = frozenset({name, stem, notebook.name, reference})
        yield Request(name, notebook, texts, kind, timeout, labels, aliases)


def _device(node: Node) -> str:
    kind = node.text("device").lower()
    if kind not in ("auto", *host.DEVICES):  # whether it is present is asked only if it is used
        with _at(node):
            host.pick_device(kind)
    return kind


def _typed_text(notebook: Notebook, name: str, node: Node) -> str:
    """A parameter's value as it would follow `-p NAME=`."""
    if node.is_empty and node.value == "":
        node.fail(f'{name!r} has no value. Write null for None, or "" for empty text.')
    if notebook.parameters[name].kind is str:
        return (
            node.value
            if isinstance(node.value, str)
            else node.fail(f"{name!r} takes text. Put the value in quotes.")
        )
    if node.quoted and node.flow().lower() in ("none", "null"):
        return repr(node.value)
    return "null" if node.is_empty else node.flow()


def _text(notebook: Notebook, name: str, node: Node, folder: Path) -> str:
    """The same, as text that means the same from any folder."""
    parameter, text = notebook.parameters[name], _typed_text(notebook, name, node)
    with _at(node):
        value = values.parse(parameter, text, folder)
        return text if repr(value) == repr(values.parse(parameter, text)) else values.to_text(value)


def _label(notebook: Notebook, name: str, node: Node) -> str:
    """The same for each spelling of one value, so that an entry keeps its history."""
    typed = _typed_text(notebook, name, node)
    value = values.parse(notebook.parameters[name], typed)
    return str(Path(typed)) if isinstance(value, Path) else values.to_text(value)


def _duration(node: Node) -> float:
    text = node.text("A duration")
    with _at(node):
        return plan.parse_duration(text)


def _url(node: Node) -> str:
    text = node.text("A link")
    if not re.fullmatch(r"https?://\S+", text, re.IGNORECASE):
        node.fail(f"a link starts with https:// or http:// and has no spaces, unlike {text!r}.")
    return text


def _known(mark: Node, requests: Sequence[Request]) -> Known:
    keys = ("notebook", "check", "cause", "case", "note", "link", "expires")
    fields = mark.fields("A known finding", keys)
    if not {"check", "cause"} & set(fields):
        mark.fail("a known finding needs a 'check' or a 'cause', to say which it is.")
    for key in ("note", "expires"):
        if key not in fields:
            mark.fail(f"a known finding needs '{key}'.")
    texts = {key: node.text(key) for key, node in fields.items() if key != "case"}
    wanted = texts.get("notebook", "").casefold()
    entries = [r.name for r in requests if wanted in map(str.casefold, r.aliases)]
    if wanted and not entries:
        hint = nearest(wanted, [alias for request in requests for alias in request.aliases])
        fields["notebook"].fail(f"the plan has no entry {texts['notebook']!r}.{hint}")
    try:
        expires = date.fromisoformat(re.sub(r"[-/.](\d\d?)", _two_digits, texts["expires"]))
    except ValueError:
        fields["expires"].fail(f"write the date as YYYY-MM-DD, not {texts['expires']!r}.")
    case = fields["case"].mapping("case") if "case" in fields else {}
    return Known(
        entries=entries,
        check=texts.get("check"),
        cause=texts.get("cause"),
        case={name: node.text(name) for name, node in case.items()},
        note=texts["note"],
        link=_url(fields["link"]) if "link" in fields else None,
        expires=expires.isoformat(),
    )


def _two_digits(part: re.Match[str]) -> str:
    return f"-{part[1]:0>2}"
