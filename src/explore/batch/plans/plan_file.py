"""From a plan file to the entries of a run. Every mistake is found here, and given its line."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from explore.batch.plans import notebooks, plan, schema, values, yaml_text
from explore.batch.plans.parameters import Parameter
from explore.batch.plans.plan import MAX_ENTRIES, Options, Plan, Request
from explore.batch.plans.schema import Item, PlanFile, as_list
from explore.batch.plans.yaml_text import Document, MistakeAt, Quoted
from explore.batch.toolchains import spec
from explore.batch.toolchains.spec import Choice
from explore.errors import InputError, nearest
from explore.runs.store import Known, Series
from explore.secrets import Secrets

MAX_KNOWN = 1000
_TOO_MANY = f"a plan may have at most {MAX_ENTRIES} notebook runs, counting each matrix case."


def read_plan(path: Path, only: Sequence[str], options: Options) -> Plan:
    """The command line's `options` override the file's, and `only` picks entries from it."""
    file = Document(path)
    top = schema.validated(file)
    with file.at():
        if not top.notebooks:
            raise InputError(
                "the plan lists no notebooks. Under 'notebooks:', add '- NAME' for each."
            )
        if sum(math.prod(map(len, item.matrix.values())) for item in top.notebooks) > MAX_ENTRIES:
            raise InputError(_TOO_MANY)
    listed: dict[str, tuple[int, Request]] = {}  # by name, with its index under `notebooks`
    for index, item in _spelled_out(top.notebooks):
        with file.at("notebooks", index):
            for request in _requests(file, top, index, item):
                if first := listed.get(request.name.casefold()):
                    raise InputError(
                        f"{request.name} is also the entry at {file.place(('notebooks', first[0]))}"
                        ". Give each its own 'name', and list a matrix value once."
                    )
                listed[request.name.casefold()] = index, request
    requests = [request for _, request in listed.values()]
    names = {name for request in requests for name in request.aliases}
    for name in set(only) - names:
        raise InputError(f"{path} has no entry {name!r}.{nearest(name, names)}")
    chosen = [(i, r) for i, r in listed.values() if not only or r.aliases & set(only)]
    options.check([request.notebook for _, request in chosen])
    if options.toolchains:  # they replace the plan's, so one of each family is enough
        chosen = list({r.family or r.name: (index, r) for index, r in chosen}.values())

    entries: list[plan.Entry] = []
    for index, request in chosen:
        with file.at("notebooks", index):
            entries += (plan.resolve(each, options) for each in options.on_toolchains(request))
            plan.check_entries(entries)
    with file.at("known"):
        if len(known := list(_known(file, top, requests))) > MAX_KNOWN:
            raise InputError(f"a plan may have at most {MAX_KNOWN:,} known findings.")
    one_off = bool(only) or options.one_off
    return Plan(entries, Series(top.name or path.stem, top.every, top.url, one_off), known)


def _spelled_out(items: Sequence[Item]) -> Iterator[tuple[int, Item]]:
    """With `all` replaced by each shipped notebook that has no entry of its own."""
    own = {item.notebook for item in items}
    rest = [Item(notebook=name) for name in notebooks.shipped() if name not in own]
    for index, item in enumerate(items):
        is_all = item.notebook.lower() == "all" and item.model_fields_set == {"notebook"}
        yield from ((index, each) for each in (rest if is_all else [item]))


def _requests(file: Document, top: PlanFile, index: int, item: Item) -> Iterator[Request]:
    folder, here = file.path.absolute().parent, ("notebooks", index)
    with file.at(*here, "notebook"):
        notebook = notebooks.load(item.notebook, folder)
    with file.at(*here, "parameters"):
        fixed = schema.respelled(item.parameters, notebook.parameters, notebook.name)
        texts = {n: _typed(notebook.parameters[n], value, folder)[0] for n, value in fixed.items()}
    with file.at(*(() if item.toolchain is None else here), "toolchain"):
        asked = top.toolchain if item.toolchain is None else item.toolchain
        toolchains = [()] if asked is None else _toolchains(asked, folder)
    keys = dict.fromkeys([*notebook.parameters, "device", "toolchain"])
    with file.at(*here, "matrix"):
        matrix = schema.respelled(item.matrix, keys, notebook.name)
    axes: dict[str, list[tuple[str, str]]] = {}  # each value's text, and its part of a name
    for name, axis in matrix.items():
        with file.at(*here, "matrix", name):
            if name in fixed:
                raise InputError(f"{name!r} is in both parameters and matrix.")
            if not axis:
                raise InputError(f"the matrix has no values for {name!r}.")
            if name == "device":
                axes[name] = [(kind, kind) for kind in map(schema.device_kind, axis)]
            elif name in notebook.parameters:
                typed = [_typed(notebook.parameters[name], value, folder) for value in axis]
                axes[name] = [
                    (text, f"secret {place}" if Secrets().learn({name: label}) else label)
                    for place, (text, label) in enumerate(typed, 1)
                ]
            else:
                points = [choice for value in axis for choice in _toolchains(value, folder)]
                toolchains = [spec.over(common, point) for common in toolchains for point in points]
    if len(toolchains) * math.prod(map(len, axes.values())) > MAX_ENTRIES:
        raise InputError(_TOO_MANY)

    stem, timeout = item.name or notebook.name, item.timeout or top.timeout or plan.DEFAULT_TIMEOUT
    for point in itertools.product(*axes.values()):
        varied = {name: text for name, (text, _) in zip(axes, point, strict=True)}
        labels = {name: label for name, (_, label) in zip(axes, point, strict=True)}
        device = varied.pop("device", None if "device" in fixed else item.device or top.device)
        name = plan.file_name("-".join([stem, *(f"{k}_{v}" for k, v in labels.items())]))
        aliases = frozenset({name, stem, notebook.name, item.notebook})
        request = Request(name, notebook, texts | varied, device, timeout, labels, aliases)
        yield from request.on(toolchains)


def _toolchains(given: Any, folder: Path) -> list[Choice]:
    """From one requirement, a list of them, or a mapping of names to versions."""
    texts = []
    for item in as_list(given):
        if not isinstance(item, dict):
            texts.append(str(item))
            continue
        for name, versions in item.items():
            if not as_list(versions):
                raise InputError(f"the toolchain {name} has no versions.")
            for version in (str(version).strip() for version in as_list(versions)):
                has_an_operator = version.startswith(tuple("<>=!~@"))
                texts.append(name + version if has_an_operator else f"{name}=={version}")
    return spec.choices(spec.parse(text, folder) for text in texts)


def _typed(parameter: Parameter, given: Any, folder: Path) -> tuple[str, str]:
    """A value as it would follow `-p NAME=`, with paths made absolute; and one that names it."""
    name, text = parameter.name, yaml_text.flow(given)
    if type(given) is str and not given:
        raise MistakeAt(name, f'{name!r} has no value. Write null for None, or "" for empty text.')
    if parameter.kind is str:
        if not isinstance(given, str):
            raise MistakeAt(name, f"{name!r} takes text. Put the value in quotes.")
        text = str(given)
    elif isinstance(given, Quoted) and text.lower() in ("none", "null"):
        text = repr(text)
    try:
        anchored, value = values.parse(parameter, text, folder), values.parse(parameter, text)
    except InputError as error:
        raise MistakeAt(name, str(error)) from None
    label = str(Path(text)) if isinstance(value, Path) else values.to_text(value)
    return text if repr(anchored) == repr(value) else values.to_text(anchored), label


def _known(
    file: Document, top: PlanFile, requests: Sequence[Request], is_ours: bool = True
) -> Iterator[Known]:
    """The plan's own marks, and those of each plan that it names."""
    for index, mark in enumerate(top.known):
        with file.at("known", index, "notebook"):
            if isinstance(mark, str):
                if is_ours:
                    other = Document(file.path.absolute().parent / mark)
                    yield from _known(other, schema.validated(other), requests, is_ours=False)
                continue
            wanted = (mark.notebook or "").casefold()
            entries = [r.name for r in requests if wanted in map(str.casefold, r.aliases)]
            if entries or not wanted:
                yield Known(entries, **mark.model_dump(exclude={"notebook"}), borrowed=not is_ours)
            elif is_ours:
                hint = nearest(wanted, [alias for request in requests for alias in request.aliases])
                raise InputError(f"the plan has no entry {mark.notebook!r}.{hint}")
