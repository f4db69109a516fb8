"""Loading a Hugging Face model and its text, and capturing one layer's Q, K, V and dO."""

import contextlib
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from explore import files, packages, validate
from explore.errors import InputError, one_line
from explore.running.progress import progress
from explore.topics.fp8.arguments import Tensors, as_tensor, described, on_cpu
from explore.topics.fp8.loaders import read_mask

_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_MASK_EVERY = 7  # about the 15% that masked language models train with
_HUB_SECONDS = 5
PASSAGE = Path(__file__).with_name("passage.txt")
FEWEST_PREDICTIONS = 16


class ModelUnavailable(InputError):
    """The model cannot be had here: transformers is missing, or the hub does not serve it."""


@on_cpu()
def capture(
    model: str | os.PathLike[str], text: str | None = None, *, layer: int = -1, tokens: int = 512
) -> Tensors:
    """What one layer's attention receives, after any rotary embedding, and its gradient.

    The model runs in fp32, and dO is that of the mean cross-entropy. Code that comes with a model
    is never run.

    Args:
        model: A causal or masked language model's name on the hub, or its folder.
        text: What it reads. By default, a page of prose, figures and code.
        layer: Which layer to capture. Negative numbers count from the last.
        tokens: The most tokens of the text to use.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"model must be a name on the hub, or a folder; found {type(model).__name__}. For a "
            "model in memory, save_pretrained() it and its tokenizer into one folder."
        )
    validate.whole_number("tokens", tokens, 2)
    if text is not None and not isinstance(text, str):
        raise InputError(f"text must be one string; found {type(text).__name__}.")
    network, tokenizer, masked = fetch(name := os.fspath(model), to_capture=True)
    with _quiet(), torch.inference_mode(False), torch.enable_grad():
        layers = network.config.get_text_config().num_hidden_layers
        validate.whole_number(f"layer, for {name},", layer, -layers, layers - 1)
        room = getattr(network.config, "max_position_embeddings", None) or tokens
        limit = min(tokens, room, tokenizer.model_max_length)
        passage = PASSAGE.read_text(encoding="utf-8") if text is None else text
        ids = tokenizer(passage, return_tensors="pt", truncation=True, max_length=limit).input_ids
        if ids.shape[1] < 2 + masked:
            raise InputError(f"text must give a loss at least 2 tokens; found {ids.shape[1]}.")
        labels = ids
        if masked:
            hidden = torch.arange(ids.shape[1]) % _MASK_EVERY == 1
            labels = ids.masked_fill(~hidden, -100)
            ids = ids.masked_fill(hidden, tokenizer.mask_token_id)
        with _Tap(layer % layers) as tap:
            loss = network(input_ids=ids, labels=labels).loss
        if tap.calls != layers:
            raise InputError(
                f"{name} must call scaled_dot_product_attention once in each of its {layers} "
                f"layers; it made {tap.calls} calls. Save the tensors yourself, and use fp8.load."
            )
        (grad_out,) = torch.autograd.grad(loss, tap.out)
    call = tap.arguments
    return Tensors(
        *(call["query"], call["key"], call["value"], grad_out),
        causal=_is_causal(call, name),
        softmax_scale=call.get("scale"),
        layout="bhsd",
        name=f"{Path(name).name} layer {layer % layers}",
    )


class _Tap(TorchFunctionMode):
    """Keeps one call of torch's attention, and starts the backward graph at its output."""

    def __init__(self, wanted: int) -> None:
        super().__init__()
        self.wanted, self.calls = wanted, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.nn.functional.scaled_dot_product_attention:
            if self.calls == self.wanted:
                self.arguments = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | (kwargs or {})
                self.out = result = result.detach().requires_grad_()
            self.calls += 1
        return result


def _is_causal(call: dict[str, Any], name: str) -> bool:
    try:
        mask = call.get("attn_mask")
        by_mask = mask is not None and read_mask(mask, 1, call["key"].shape[2], None)[1]
    except InputError:
        raise InputError(
            f"This layer of {name} has a sliding window or a position bias, and the kernel has "
            "only full and causal attention. Try another layer, or fewer tokens than the window."
        ) from None
    return by_mask or bool(call.get("is_causal"))


def fetch(model: str | os.PathLike[str], to_capture: bool = False) -> tuple[Any, Any, bool]:
    """The model of this name or folder in fp32, its tokenizer, and whether it is a masked one.

    For `capture`, attention must be SDPA's. Otherwise the model must be causal.
    """
    if absent := packages.missing(["transformers"], "models"):
        raise ModelUnavailable(absent)
    import huggingface_hub

    name = os.path.expanduser(model)  # noqa: PTH111 (a hub name is not a path)
    with progress(f"fp8: fetch {name}", 1), _quiet(), on_cpu(), torch.inference_mode(False):
        try:
            return _open(name, to_capture, local_files_only=True)
        except OSError as error:
            if Path(name).exists():
                raise InputError(f"{name} is not a model's folder: {one_line(error)}") from None
        try:
            # One request, since offline the loaders would retry each file for a long time.
            address = huggingface_hub.hf_hub_url(name, "config.json")
            huggingface_hub.get_hf_file_metadata(address, timeout=_HUB_SECONDS)
            return _open(name, to_capture, local_files_only=False)
        except InputError:
            raise
        except Exception as error:  # the hub's client raises its HTTP library's own errors
            raise ModelUnavailable(
                f"{name} is not in the Hugging Face cache and could not be downloaded "
                f"({one_line(error, 160)}). Check the name and go online, or give a model's folder."
            ) from None


def _open(name: str, to_capture: bool, local_files_only: bool) -> tuple[Any, Any, bool]:
    import transformers

    options = {"local_files_only": local_files_only, "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **options)
        can_mask = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        masked = can_mask and not getattr(config, "is_decoder", False)
        if config.is_encoder_decoder or (masked and not to_capture):
            raise ValueError(f"it is a {config.model_type} model")
        if getattr(config, "quantization_config", None):
            raise ValueError("it is already quantized")
        loader = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
        attention = "sdpa" if to_capture else None
        network = loader.from_pretrained(name, attn_implementation=attention, **options)
    except ValueError as error:
        kind = "causal or masked model with SDPA attention" if to_capture else "causal model"
        problem = f"{name} must be an unquantized {kind} ({one_line(error)})."
        advice = " Otherwise save its tensors yourself, and use fp8.load." if to_capture else ""
        raise InputError(problem + advice) from None
    return network.float().eval().requires_grad_(False), _tokenizer(name, local_files_only), masked


def _tokenizer(name: str, local_files_only: bool) -> Any:
    import transformers

    options = {"local_files_only": local_files_only, "trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except (ValueError, TypeError) as error:
        raise OSError(f"its tokenizer is missing ({one_line(error)})") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what is made up when files are missing
        raise OSError("its tokenizer is missing")
    return tokenizer


def _saved_tokenizer(model: Any) -> Any:
    """The tokenizer in the folder or the cache that a model in memory was loaded from."""
    with contextlib.suppress(OSError), _quiet():
        if name := model.config.name_or_path:
            return _tokenizer(name, local_files_only=True)
    raise InputError(
        "No tokenizer is saved with this model. Pass tokenizer=, or give token ids as the text, "
        "as in torch.randint(model.config.vocab_size, (1536,))."
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """No progress bars or advice on stderr, and the user's settings back afterwards."""
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as restore:
        restore.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        from transformers.utils import logging as hub_logging

        if hub_logging.is_progress_bar_enabled():
            restore.callback(hub_logging.enable_progress_bar)
        hub_logging.disable_progress_bar()
        yield


def read_documents(text: Any, tokenizer: Any, model: Any, most: int) -> tuple[list[Tensor], Tensor]:
    """The ids of each document until `most` tokens are in hand, and the ids that open a window."""
    nothing = torch.empty(0, dtype=torch.int64, device="cpu")
    given = PASSAGE if text is None else text
    given = [given] if isinstance(given, str | os.PathLike) else given
    if not (isinstance(given, Sequence) and all(isinstance(x, str | os.PathLike) for x in given)):
        return _checked_ids(as_tensor("text", given).cpu(), model), nothing
    tokenizer = _saved_tokenizer(model) if tokenizer is None else tokenizer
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
