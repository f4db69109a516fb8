"""Taking secrets out of what a run stores. Every page and export is made from what is left."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from explore.results import Result
from explore.results.cases import identity
from explore.results.recording import MIME_TYPE, as_output
from explore.secrets import Secrets

_BINARY = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


def without_secrets(
    stored: dict[str, Any], document: Any = None, variables: Iterable[tuple[str, str]] = ()
) -> tuple[dict[str, Any], Any]:
    """A part of run.json and its executed notebook, with what is secret in either masked in both.

    `variables` are the environment variables that its kernel had, if they may be secret.
    """
    secrets = Secrets(variables)
    # Each kind of output is searched in the form in which no secret is cut, escaped or encoded.
    aside = [(bundle, _set_aside(bundle)) for bundle in _bundles(document)]
    records = [json.loads(held[MIME_TYPE]["json"]) for _, held in aside if MIME_TYPE in held]
    if holds_one := secrets.learn([stored, document, records]):
        stored, document = secrets.without(stored), secrets.without(document)
        if "results" in stored:
            stored["results"] = [r.to_dict() for r in _distinct(stored["results"])]
    for bundle, (original, held) in zip(_bundles(document), aside, strict=True):
        original |= held
        bundle |= held
        if holds_one and MIME_TYPE in held:
            record = secrets.without(records.pop(0))
            shown = as_output(_distinct(record["results"]), record.get("headline"))
            bundle |= {kind: shown[kind] for kind in held.keys() & shown.keys()}
    return stored, document


def _set_aside(bundle: dict[str, Any]) -> dict[str, Any]:
    """Take pictures out of an output, and the whole of a record."""
    kinds = [kind for kind in bundle if kind in _BINARY or MIME_TYPE in bundle]
    return {kind: bundle.pop(kind) for kind in kinds}


def _bundles(document: Any) -> Iterator[dict[str, Any]]:
    for cell in document["cells"] if document else []:
        yield from cell.get("attachments", {}).values()
        yield from (output["data"] for output in cell.get("outputs", []) if "data" in output)


def _distinct(rows: list[dict[str, Any]]) -> list[Result]:
    """Cases that differed only in a secret are told apart by a number."""
    results, seen = [], Counter[str]()
    for result in map(Result.from_dict, rows):
        seen[key := identity(result)] += 1
        numbered = {"copy": seen[key]} if seen[key] > 1 else {}
        results.append(replace(result, case=result.case | numbered))
    return results
