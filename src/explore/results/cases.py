"""How a case is named: in words for a reader, and by a key that is the same in every run."""

import hashlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from explore.results.result import Result

Plain = str | int | float | bool | None


def case_key(case: Mapping[str, Plain]) -> str:
    """Equal for equal cases, whatever the order of their names; True is not 1, and NaN is NaN."""
    return json.dumps(case, sort_keys=True)


def case_text(case: Mapping[str, Plain]) -> str:
    return ", ".join(f"{name}={value}" for name, value in case.items())


def metrics_text(result: "Result", between: str = ", ") -> str:
    return between.join(f"{name} {metric}" for name, metric in result.metrics.items())


def identity(result: "Result") -> str:
    """What makes two results of one notebook the same case, in one run or in two."""
    return json.dumps([result.check, result.case, result.backend], sort_keys=True)


def case_id(result: "Result") -> str:
    """The identity in 16 hexadecimal digits. A case's address on its page is made from it."""
    return fingerprint(identity(result))


def fingerprint(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()
