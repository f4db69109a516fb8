"""The user's text as windows of token ids: some to judge on, and others to calibrate on."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from explore import files
from explore.errors import InputError, one_line
from explore.topics.fp8 import hub
from explore.topics.fp8.arguments import as_tensor, described

FEWEST_PREDICTIONS = 16


def read_documents(text: Any, tokenizer: Any, model: Any, most: int) -> tuple[list[Tensor], Tensor]:
    """The ids of each document until `most` tokens are in hand, and the ids that open a window."""
    nothing = torch.empty(0, dtype=torch.int64, device="cpu")
    given = hub.PASSAGE if text is None else text
    given = [given] if isinstance(given, str | os.PathLike) else given
    if not (isinstance(given, Sequence) and all(isinstance(x, str | os.PathLike) for x in given)):
        return _checked_ids(as_tensor("text", given).cpu(), model), nothing
    tokenizer = hub.tokenizer_of(model) if tokenizer is None else tokenizer
    documents: list[Tensor] = []
    for entry in given:
        if most <= 0:
            break
        words = entry if isinstance(entry, str) else _read(Path(entry).expanduser())
        ids = tokenizer(words, add_special_tokens=False, verbose=False).input_ids[:most]
        documents += _checked_ids(nothing.new_tensor(ids), model)
        most -= len(ids)
    # A model that was trained with a start token behaves badly without it.
    first = tokenizer("a").input_ids[:1]
    return documents, nothing.new_tensor(first) if first == [tokenizer.bos_token_id] else nothing


def _read(file: Path) -> str:
    try:
        return files.decode(file.read_bytes())
    except (OSError, UnicodeError) as error:
        raise InputError(f"{file} is not a readable UTF-8 text: {one_line(error)}") from None


def _checked_ids(ids: Tensor, model: Any) -> list[Tensor]:
    if ids.is_floating_point() or ids.dtype == torch.bool or ids.ndim not in (1, 2):
        raise InputError(
            "text must be a string, a Path, a list of those, or token ids as [tokens] or "
            f"[sequences, tokens]; found {described(ids)}."
        )
    ids, vocabulary = ids.long(), len(model.get_input_embeddings().weight)
    if (outside := ids[(ids < 0) | (ids >= vocabulary)]).numel():
        raise InputError(f"The model's token ids are 0 to {vocabulary - 1}; found {outside[0]}.")
    return list(torch.atleast_2d(ids))


def split_windows(
    documents: list[Tensor], opening: Tensor, tokens: int, context: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Windows of the first `tokens` tokens, and of up to half as many that follow them.

    A short text is split two to one. No window reaches across two documents.
    """
    total = sum(map(len, documents))
    split = min(tokens, 2 * total // 3)

    def windows(start: int, stop: int) -> Iterator[Tensor]:
        for document in documents:
            for piece in document[max(start, 0) : max(stop, 0)].split(context - len(opening)):
                if len(piece) > 1:
                    yield torch.cat([opening, piece])
            start, stop = start - len(document), stop - len(document)

    judged, calibration = list(windows(0, split)), list(windows(split, split + split // 2))
    if predictions(judged) < FEWEST_PREDICTIONS or not calibration:
        raise InputError(
            f"text must give at least {FEWEST_PREDICTIONS} tokens to predict, and half as many to "
            f"calibrate on; found {total} in all. To read a file, pass a Path and not its name."
        )
    return judged, calibration


def predictions(windows: list[Tensor]) -> int:
    """Every token is predicted, except the first of its window."""
    return sum(len(window) - 1 for window in windows)
