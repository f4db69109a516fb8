"""Reading a plan file. Every mistake in it is found here, and reported with its line."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path

from explore import host
from explore.batch.plans import notebooks, plan, values, yaml_text
from explore.batch.plans.notebooks import Notebook
from explore.batch.plans.plan import MAX_ENTRIES, Options, Plan, Request
from explore.batch.plans.yaml_text import Node
from explore.batch.toolchains import spec
from explore.batch.toolchains.spec import Choice, Requested
from explore.errors import InputError, nearest
from explore.runs.store import Known, Series

MAX_KNOWN = 1000
_SHARED = ("device", "timeout", "toolchain")
_TOP_KEYS = ("notebooks", "known", "name", "every", "url", *_SHARED)
_EVERY_SHIPPED = "all"
_TOO_MANY = f"a plan may have at most {MAX_ENTRIES} notebook runs, counting each matrix case."


def read_plan(path: Path, only: Sequence[str], options: Options) -> Plan:
    """The command line's `options` override the file's, and `only` picks entries from it."""
    root = yaml_text.read(path)
    top = root.fields("A plan", _TOP_KEYS)
    if "notebooks" not in top or not top["notebooks"].items():
        root.fail("the plan lists no notebooks. Add 'notebooks:', and under it '- NAME' for each.")
    folder = path.absolute().parent
    listed = list(_within_limit(_spelled_out(top["notebooks"].items()), top, folder))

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

    entries: list[plan.Entry] = []
    if options.toolchains:  # they replace the plan's, so one of each family is enough
        chosen = list({r.family or r.name: (node, r) for node, r in chosen}.values())
    for node, request in chosen:
        with _at(node):
            entries += (plan.resolve(each, options) for each in options.on_toolchains(request))
            plan.check_entries(entries)
    marks = list(_marks(top["known"], folder)) if "known" in top else []
    if len(marks) > MAX_KNOWN:
        top["known"].fail(f"a plan may have at most {MAX_KNOWN:,} known findings.")
    series = Series(
        name=top["name"].text("name") if "name" in top else path.stem,
        every_seconds=_duration(top["every"]) if "every" in top else Series.every_seconds,
        url=_url(top["url"]) if "url" in top else None,
        one_off=bool(only) or options.one_off,
    )
    requests = [request for _, request in listed]
    known = (_known(mark, requests, is_ours) for mark, is_ours in marks)
    return Plan(entries, series, [mark for mark in known if mark])


def _spelled_out(items: Sequence[Node]) -> list[Node]:
    """With `all` replaced by each shipped notebook that has no entry of its own."""
    named = (
        item.value.get("notebook", item) if isinstance(item.value, dict) else item for item in items
    )
    own = {node.value.strip() for node in named if isinstance(node.value, str)}
    rest = [name for name in notebooks.shipped() if name not in own]
    return [
        node
        for item in items
        for node in (
            [Node(item.place, name) for name in rest]
            if str(item.value).strip().lower() == _EVERY_SHIPPED
            else [item]
        )
    ]


def _marks(known: Node, folder: Path) -> Iterator[tuple[Node, bool]]:
    """Each `known:` entry, and whether it is this plan's own or borrowed from a file it names."""
    for item in known.items():
        if isinstance(item.value, str) and item.value.strip().lower().endswith((".yaml", ".yml")):
            with _at(item):
                other = yaml_text.read(folder / item.value.strip()).fields("A plan", _TOP_KEYS)
            theirs = other["known"].items() if "known" in other else []
            yield from ((mark, False) for mark in theirs if not isinstance(mark.value, str))
        else:
            yield item, True


@contextlib.contextmanager
def _at(node: Node) -> Iterator[None]:
    """Give any `InputError` in the block the file and line of `node`."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(node.place):
            raise
        node.fail(error)


def _within_limit(
    items: Sequence[Node], top: dict[str, Node], folder: Path
) -> Iterator[tuple[Node, Request]]:
    if len(items) > MAX_ENTRIES:
        items[MAX_ENTRIES].fail(_TOO_MANY)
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
            item.fail(_TOO_MANY)
        yield from ((item, request) for request in _requests(fields, folder))


def _requests(fields: dict[str, Node], folder: Path) -> Iterator[Request]:
    reference = fields["notebook"].text("notebook")
    with _at(fields["notebook"]):
        notebook = notebooks.load(reference, folder)
    fixed, axes = (
        fields[key].fields(notebook.name, dict.fromkeys([*notebook.parameters, *extra]))
        if key in fields
        else {}
        for key, extra in (("parameters", ()), ("matrix", ("device", "toolchain")))
    )
    for name, axis in axes.items():
        if name in fixed:
            axis.fail(f"{name!r} is in both parameters and matrix.")
        if not axis.items():
            axis.fail(f"the matrix has no values for {name!r}.")
    stem = fields["name"].text("name") if "name" in fields else notebook.name
    timeout = _duration(fields["timeout"]) if "timeout" in fields else plan.DEFAULT_TIMEOUT

    toolchains = _toolchains(fields["toolchain"], folder) if "toolchain" in fields else [()]
    if "toolchain" in axes and "toolchain" not in notebook.parameters:
        points = [c for node in axes.pop("toolchain").items() for c in _toolchains(node, folder)]
        toolchains = [spec.over(common, point) for common in toolchains for point in points]
    if len(toolchains) * math.prod(len(axis.items()) for axis in axes.values()) > MAX_ENTRIES:
        fields["notebook"].fail(_TOO_MANY)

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
        yield from Request(name, notebook, texts, kind, timeout, labels, aliases).on(toolchains)


def _toolchains(node: Node, folder: Path) -> list[Choice]:
    """From one requirement, a list of them, or a mapping of names to versions."""
    return spec.choices(
        requested for item in node.items() for requested in _requested(item, folder)
    )


def _requested(node: Node, folder: Path) -> Iterator[Requested]:
    if isinstance(node.value, dict):
        for name, versions in node.value.items():
            if not versions.items():
                versions.fail(f"the toolchain {name} has no versions.")
            for version in versions.items():
                text = version.text("A version")
                with _at(version):
                    yield spec.parse(f"{name}{'==' * text[0].isalnum()}{text}")
    else:
        text = node.text("A toolchain")
        with _at(node):
            yield spec.parse(text, folder)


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
    """A parameter's value as text, with any relative path made absolute."""
    parameter, text = notebook.parameters[name], _typed_text(notebook, name, node)
    with _at(node):
        value = values.parse(parameter, text, folder)
        return text if repr(value) == repr(values.parse(parameter, text)) else values.to_text(value)


def _label(notebook: Notebook, name: str, node: Node) -> str:
    """A matrix value's part of an entry's name. Respelling the value does not change it."""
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


def _known(mark: Node, requests: Sequence[Request], is_ours: bool) -> Known | None:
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
        if not is_ours:
            return None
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
        borrowed=not is_ours,
    )


def _two_digits(part: re.Match[str]) -> str:
    return f"-{part[1]:0>2}"
