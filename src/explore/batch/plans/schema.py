"""The keys of a plan file, as pydantic models. docs/plans.md says what each one means."""

import re
from collections.abc import Collection, Mapping
from datetime import date
from typing import Annotated, Any, Self, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator

from explore import host, validate
from explore.batch.plans.yaml_text import Document, MistakeAt, is_empty
from explore.errors import InputError, nearest, one_of
from explore.runs.store import Series

_T = TypeVar("_T")
_PROBLEMS = {  # pydantic's kinds of error, in a plan's words
    "missing": "this entry needs {!r}.",
    "string_type": "{} needs one value.",
    "string_too_short": "{} needs one value.",
    "dict_type": "{} needs lines of the form 'name: value', with the space.",
    "model_type": "{} needs lines of the form 'name: value', with the space.",
}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if is_empty(value) else [value]


def respelled(given: Mapping[str, _T], known: Collection[str], owner: str) -> dict[str, _T]:
    """`given` under the `known` spelling of each key, which may be written in any letter case."""
    found: dict[str, _T] = {}
    for written, value in given.items():
        fitting = [key for key in known if key.casefold() == written.casefold()]
        if written not in known and len(fitting) != 1:
            hint = f"{nearest(written, known)} It has: {', '.join(known) or 'none'}."
            raise MistakeAt(written, f"{owner} has no {written!r}.{hint}")
        if (key := written if written in known else fitting[0]) in found:
            raise MistakeAt(written, f"{key!r} is given twice.")
        found[key] = value
    return found


def device_kind(value: Any) -> str:
    """Whether the device is present is asked only if it is used."""
    one_of("device", kind := str(value).strip().lower(), ("auto", *host.DEVICES))
    return kind


def _link(text: str) -> str:
    if not re.fullmatch(r"https?://\S+", text, re.IGNORECASE):
        raise InputError(
            f"a link starts with https:// or http://, with no spaces, unlike {text!r}."
        )
    return text


def _day(text: str) -> str:
    try:
        padded = re.sub(r"[-/.](\d\d?)", lambda part: f"-{part[1]:0>2}", text)
        return date.fromisoformat(padded).isoformat()
    except ValueError:
        raise InputError(f"write the date as YYYY-MM-DD, not {text!r}.") from None


Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
Link = Annotated[Text, AfterValidator(_link)]
Duration = Annotated[float, BeforeValidator(lambda value: validate.duration(str(value)))]
Listed = Annotated[list[_T], BeforeValidator(as_list)]
Named = Annotated[dict[str, _T], BeforeValidator(lambda value: {} if is_empty(value) else value)]


class _Keys(pydantic.BaseModel):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _in_any_letter_case(cls, data: Any) -> Any:
        return respelled(data, cls.model_fields, "This") if isinstance(data, dict) else data


class _Shared(_Keys):
    """An entry takes these from the top of the plan, unless it has its own."""

    device: Annotated[str, BeforeValidator(device_kind)] | None = None
    timeout: Duration | None = None
    toolchain: Any = None


class Item(_Shared):
    notebook: Text
    name: Text | None = None
    parameters: Named[Any] = {}
    matrix: Named[Listed[Any]] = {}


class Mark(_Keys):
    notebook: Text | None = None
    check: Text | None = None
    cause: Text | None = None
    case: Named[Text] = {}
    note: Text
    link: Link | None = None
    expires: Annotated[Text, AfterValidator(_day)]

    @pydantic.model_validator(mode="after")
    def _names_a_finding(self) -> Self:
        if not (self.check or self.cause):
            raise InputError("a known finding needs a 'check' or a 'cause', to say which it is.")
        return self


def _item(value: Any) -> Any:
    return {"notebook": value} if isinstance(value, str) else value


def _mark(value: Any, as_mark: Any) -> Any:
    """Or the name of another plan's file."""
    is_a_file = isinstance(value, str) and value.strip().lower().endswith((".yaml", ".yml"))
    return value.strip() if is_a_file else as_mark(value)


class PlanFile(_Shared):
    notebooks: Listed[Annotated[Item, BeforeValidator(_item)]] = []
    known: Listed[Annotated[Mark, pydantic.WrapValidator(_mark)]] = []
    name: Text | None = None
    every: Duration = Series.every_seconds
    url: Link | None = None


def validated(document: Document) -> PlanFile:
    try:
        return PlanFile.model_validate(document.data)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    key = next((step for step in reversed(error["loc"]) if isinstance(step, str)), "A plan")
    with document.at(*error["loc"]):
        problem = _PROBLEMS.get(error["type"], "").format(key) or error["msg"]
        raise error.get("ctx", {}).get("error") or InputError(problem)
