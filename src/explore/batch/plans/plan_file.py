"""A plan file: PyYAML reads it, pydantic checks its keys, and it becomes entries and marks."""

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
import yaml
from pydantic import AfterValidator, BeforeValidator

from explore import host, validate
from explore.batch.plans import notebooks, parameters, plan
from explore.batch.toolchains import spec
from explore.errors import InputError, nearest, one_of
from explore.files import decode
from explore.runs.store import Known, Series
from explore.secrets import Secrets

MAX_BYTES, MAX_KNOWN = 256 * 2**10, 1000
MAX_VALUES, MAX_DEPTH = 50_000, 20  # once aliases are expanded
_USERS_NAMES = {"parameters", "matrix", "case", "toolchain"}  # under these, letter case counts
_T = TypeVar("_T")
_PROBLEMS = {  # pydantic's kinds of error, where its own words are about Python
    "missing": "the entry needs this key.",
    "string_pattern_mismatch": "an address starts with https:// or http://, and has no spaces.",
    **dict.fromkeys(["string_type", "string_too_short"], "give one value."),
    **dict.fromkeys(["dict_type", "model_type"], "write lines of 'name: value', with the space."),
    **dict.fromkeys(["too_short", "too_long"], f"list from 1 to {plan.MAX_ENTRIES} values."),
}


class _Quoted(str):
    """Text that was written in quotes, and so is neither empty nor null."""


def _is_empty(value: Any) -> bool:
    return type(value) is str and value in ("", "~")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if _is_empty(value) else [value]


def _device_kind(value: Any) -> str:
    one_of("device", kind := str(value).strip().lower(), ("auto", *host.DEVICES))
    return kind


def _day(text: str) -> str:
    padded = re.sub(r"[-/.](\d\d?)", lambda part: f"-{part[1]:0>2}", text)
    with contextlib.suppress(ValueError):
        return date.fromisoformat(padded).isoformat()
    raise InputError(f"write the date as YYYY-MM-DD, not {text!r}.")


def _mark_or_file(value: Any, as_mark: Any) -> Any:
    is_a_file = isinstance(value, str) and value.strip().lower().endswith((".yaml", ".yml"))
    return value.strip() if is_a_file else as_mark(value)


Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
Link = Annotated[Text, pydantic.Field(pattern=r"^(?i:https?)://\S+$")]
Duration = Annotated[float, BeforeValidator(lambda value: validate.duration(str(value)))]
Listed = Annotated[list[_T], BeforeValidator(_as_list)]
Named = Annotated[dict[str, _T], BeforeValidator(lambda value: {} if _is_empty(value) else value)]
Axis = Annotated[Listed[Any], pydantic.Field(min_length=1, max_length=plan.MAX_ENTRIES)]


class _Shared(pydantic.BaseModel, extra="forbid"):
    """An entry takes these from the top of the plan, unless it has its own."""

    device: Annotated[str, BeforeValidator(_device_kind)] | None = None
    timeout: Duration | None = None
    toolchain: Any = None


class Item(_Shared):
    notebook: Text
    name: Text | None = None
    parameters: Named[Any] = {}
    matrix: Named[Axis] = {}


class Mark(pydantic.BaseModel, extra="forbid"):
    notebook: Text | None = None
    check: Text | None = None
    cause: Text | None = None
    case: Named[Text] = {}
    note: Text
    link: Link | None = None
    expires: Annotated[Text, AfterValidator(_day)]


class Top(_Shared):
    notebooks: Listed[
        Annotated[Item, BeforeValidator(lambda v: {"notebook": v} if isinstance(v, str) else v)]
    ] = []
    known: Listed[Annotated[Mark, pydantic.WrapValidator(_mark_or_file)]] = []
    name: Text | None = None
    every: Duration = Series.every_seconds
    url: Link | None = None


class PlanFile:
    """Its `data`, in which every scalar is still text, and the line of each value."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.absolute().parent
        self._lines, self._count = dict[tuple[str, ...], int](), itertools.count()
        try:
            documents = yaml.compose_all(self._text(), yaml.BaseLoader)
            roots = [root for root in documents if root.value != ""]
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except (UnicodeError, RecursionError, yaml.YAMLError) as error:
            why = str(error).replace("<unicode string>", path.name)
            raise InputError(f"Cannot read {path}: {why}") from None
        for extra in roots[1:]:
            raise self._error(extra.start_mark.line, "a second document starts; remove the '---'.")
        self.data = self._plain(roots[0], ()) if roots else {}

    def checked(self) -> Top:
        try:
            return Top.model_validate(self.data)
        except pydantic.ValidationError as errors:
            raise InputError("\n".join(map(self._problem, errors.errors()[:10]))) from None

    def _problem(self, error: Any) -> str:
        keys = ["the plan", *(step for step in error["loc"] if isinstance(step, str))]
        why = _PROBLEMS.get(error["type"]) or error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            model: Any = {"notebooks": Item, "known": Mark}.get(keys[1], Top)
            hint = nearest(keys[-1], model.model_fields)
            why = f"there is no such key.{hint} Known: {', '.join(model.model_fields)}."
        return f"{self.place(*error['loc'])}: {keys[-1]}: {why}"

    def place(self, *where: str | int) -> str:
        """The file and the line. Steps that the file leaves implied are passed over."""
        found: tuple[str, ...] = ()
        for step in map(str, where):
            found = (*found, step) if (*found, step) in self._lines else found
        return f"{self.path}, line {self._lines.get(found, 0) + 1}"

    @contextlib.contextmanager
    def at(self, *where: str | int) -> Iterator[None]:
        """Give any `InputError` in the block the line of this value."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.place(*where)}: {error}") from None

    def _error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line + 1}: {problem}")

    def _text(self) -> str:
        with self.path.open("rb") as file:
            if len(raw := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise InputError(f"{self.path} is over the limit of {MAX_BYTES >> 10} KiB.")
        text = re.sub(r"\r\n?", "\n", decode(raw, "surrogateescape"))
        for number, line in enumerate(text.split("\n")):
            if yaml.reader.Reader.NON_PRINTABLE.search(line):
                raise self._error(number, "this is not UTF-8, or has a control character.")
            if re.match(r"[ -]*[\t\xa0]\s*[^\s#]", line):
                raise self._error(number, "indented with a tab or a no-break space; use spaces.")
        # Around a value, YAML refuses a tab and would keep a no-break space.
        return re.sub(r"(?m)(?<=:)[\t\xa0]+|[\t\xa0][ \t\xa0]*(?=#|$)", " ", text)

    def _plain(self, node: yaml.Node, where: tuple[str, ...]) -> Any:
        line = self._lines.setdefault(where, node.start_mark.line)
        if next(self._count) > MAX_VALUES or len(where) > MAX_DEPTH:
            raise self._error(line, f"over {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        if isinstance(node, yaml.ScalarNode):
            if not node.style and re.fullmatch(r"[\u201c\u2018].*[\u201d\u2019]", node.value):
                raise self._error(line, "curly quotes would be part of the value; use \" or '.")
            return _Quoted(node.value) if node.style else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, (*where, str(i))) for i, item in enumerate(node.value)]
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not (isinstance(key.value, str) and (name := key.value.strip())):
                raise self._error(key.start_mark.line, "a key is one word or phrase.")
            if (name := name if _USERS_NAMES & set(where) else name.casefold()) in own:
                raise self._error(key.start_mark.line, f"{name!r} is given twice.")
            self._lines[*where, name] = key.start_mark.line
            own[name] = self._plain(value, (*where, name))
        for source in _as_list(own.pop("<<", [])):
            if not isinstance(source, dict):
                raise self._error(line, "<< takes an alias of a mapping, such as *shared.")
            own = source | own
        return own


def read_plan(path: Path, only: Sequence[str], options: plan.Options) -> plan.Plan:
    """The command line's `options` override the file's, and `only` picks entries from it."""
    file = PlanFile(path)
    is_a_plan = isinstance(file.data, dict) and nearest("notebooks", file.data)  # however spelled
    if not (is_a_plan and (top := file.checked()).notebooks):
        raise InputError(
            f"{path} lists no notebooks. Add '- NAME' under 'notebooks:'. If it holds parameters, "
            "as for papermill, set each with -p NAME=VALUE instead."
        )
    every = plan.distinct(_all_entries(file, top))
    names = {name for entry in every for name in entry.aliases}
    for name in set(only) - names:
        raise InputError(f"{path} has no entry {name!r}.{nearest(name, names)}")
    entries = options.resolve([entry for entry in every if not only or entry.aliases & set(only)])
    if len(known := list(_known(file, every))) > MAX_KNOWN:
        raise InputError(f"{file.place('known')}: the limit is {MAX_KNOWN:,} known findings.")
    series = Series(top.name or path.stem, top.every, top.url, bool(only) or options.one_off)
    return plan.Plan(entries, series, known, path)


def _all_entries(file: PlanFile, top: Top) -> Iterator[plan.Entry]:
    """`all` stands for each shipped notebook that has no entry of its own."""
    own = {item.notebook for item in top.notebooks}
    rest = [Item(notebook=name) for name in notebooks.shipped() if name not in own]
    for index, item in enumerate(top.notebooks):
        is_all = item.notebook.lower() == "all" and item.model_fields_set == {"notebook"}
        for each in rest if is_all else [item]:
            yield from _entries(file, top, each, "notebooks", index)


def _entries(file: PlanFile, top: Top, item: Item, *here: str | int) -> Iterator[plan.Entry]:
    """One for each point of the item's matrix, on each of its toolchains."""
    with file.at(*here, "notebook"):
        notebook = notebooks.load(item.notebook, file.folder)
    owner, where = (top, ()) if item.toolchain is None else (item, here)
    with file.at(*where, "toolchain"):
        toolchains = _toolchains(owner.toolchain or [], file.folder)
    declared, texts = notebook.parameters, dict[str, str]()
    for written, value in item.parameters.items():
        with file.at(*here, "parameters", written):
            name = _spelling(written, declared, taken=texts)
            texts[name] = _typed(declared[name], value, file.folder)[0]
    axes: dict[str, list[tuple[str, str]]] = {}  # each value's text, and its part of a name
    for written, axis in item.matrix.items():
        with file.at(*here, "matrix", written):
            name = _spelling(written, {*declared, "device", "toolchain"}, taken=texts | axes)
            if name == "device":
                axes[name] = [(kind, kind) for kind in map(_device_kind, axis)]
            elif name in declared:
                typed = [_typed(declared[name], value, file.folder) for value in axis]
                axes[name] = [
                    (text, f"secret {place}" if Secrets().learn({name: label}) else label)
                    for place, (text, label) in enumerate(typed, 1)
                ]
            else:
                points = [choice for value in axis for choice in _toolchains(value, file.folder)]
                toolchains = [spec.over(common, point) for common in toolchains for point in points]

    stem, timeout = item.name or notebook.name, item.timeout or top.timeout or plan.DEFAULT_TIMEOUT
    for point in itertools.product(*axes.values()):
        varied = {name: text for name, (text, _) in zip(axes, point, strict=True)}
        labels = {name: label for name, (_, label) in zip(axes, point, strict=True)}
        device = varied.pop("device", None if "device" in texts else item.device or top.device)
        name = plan.file_name("-".join([stem, *(f"{k}_{v}" for k, v in labels.items())]))
        aliases, place = frozenset({name, stem, notebook.name, item.notebook}), file.place(*here)
        entry = plan.Entry(name, notebook, texts | varied, device, timeout, labels, aliases, place)
        yield from entry.on(toolchains)


def _spelling(written: str, known: Collection[str], taken: Collection[str]) -> str:
    """The `known` name that was meant, in whatever letter case it is written."""
    fitting = [name for name in known if name.casefold() == written.casefold()]
    one_of("parameter", name := fitting[0] if len(fitting) == 1 else written, sorted(known))
    if name in taken:
        raise InputError(f"{name!r} is given twice in this entry.")
    return name


def _toolchains(given: Any, folder: Path) -> list[spec.Choice]:
    """From one requirement, a list of them, or a mapping of names to versions."""
    texts = []
    for item in _as_list(given):
        if not isinstance(item, dict):
            texts.append(str(item))
            continue
        for name, versions in item.items():
            if not _as_list(versions):
                raise InputError(f"the toolchain {name} has no versions.")
            for version in (str(version).strip() for version in _as_list(versions)):
                has_an_operator = version.startswith(tuple("<>=!~@"))
                texts.append(name + version if has_an_operator else f"{name}=={version}")
    return spec.choices(spec.parse(text, folder) for text in texts)


def _typed(parameter: parameters.Parameter, given: Any, folder: Path) -> tuple[str, str]:
    """A value as it would follow `-p NAME=`, with paths made absolute; and one that names it."""
    name, text = parameter.name, _on_one_line(given)
    if type(given) is str and not given:
        raise InputError(f'{name!r} has no value. Write null for None, or "" for empty text.')
    if parameter.kind is str:
        if not isinstance(given, str):
            raise InputError(f"{name!r} takes text. Put the value in quotes.")
        text = str(given)
    elif isinstance(given, _Quoted) and text.lower() in ("none", "null"):
        text = repr(text)
    anchored, value = parameters.parse(parameter, text, folder), parameters.parse(parameter, text)
    label = str(Path(text)) if isinstance(value, Path) else parameters.to_text(value)
    return text if repr(anchored) == repr(value) else parameters.to_text(anchored), label


def _on_one_line(value: Any, is_nested: bool = False) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_on_one_line(item, True) for item in value)}]"
    if isinstance(value, dict):
        pairs = (f"{_on_one_line(k, True)}: {_on_one_line(v, True)}" for k, v in value.items())
        return f"{{{', '.join(pairs)}}}"
    if _is_empty(value):
        return "null"
    is_bare = not isinstance(value, _Quoted) and re.fullmatch(r"[-+]?[\w.][\w.+-]*", value)
    return str(value) if is_bare or not is_nested else json.dumps(value, ensure_ascii=False)


def _known(file: PlanFile, every: list[plan.Entry], is_ours: bool = True) -> Iterator[Known]:
    """The plan's own marks, and those of each plan that it names."""
    for index, mark in enumerate(file.checked().known):
        with file.at("known", index, "notebook"):
            if isinstance(mark, str):
                yield from _known(PlanFile(file.folder / mark), every, False) if is_ours else []
                continue
            if not (mark.check or mark.cause):
                raise InputError("a known finding needs a 'check' or a 'cause' to say which it is.")
            wanted = (mark.notebook or "").casefold()
            entries = [e.name for e in every if wanted in map(str.casefold, e.aliases)]
            if entries or not wanted:
                yield Known(entries, **mark.model_dump(exclude={"notebook"}), borrowed=not is_ours)
            elif is_ours:
                hint = nearest(wanted, [alias for entry in every for alias in entry.aliases])
                raise InputError(f"the plan has no entry {mark.notebook!r}.{hint}")
