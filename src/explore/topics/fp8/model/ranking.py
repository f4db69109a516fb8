"""`rank_model`: which recipe changes a whole language model's predictions least."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explore import validate
from explore.errors import InputError, one_line
from explore.measure.progress import progress
from explore.results import Metric, Result, Results
from explore.topics.fp8 import hub
from explore.topics.fp8.formats import FormatName, format_name
from explore.topics.fp8.model.divergence import Samples, by_token, mean_of
from explore.topics.fp8.model.recipes import BOTH, CACHE, LINEAR, ModelRecipe, read_recipes
from explore.topics.fp8.model.report import ModelRanking, recommendation, ties_among
from explore.topics.fp8.model.sensitivity import Sensitivity
from explore.topics.fp8.model.simulation import (
    Calibration,
    Casts,
    Hooks,
    Network,
    borrowed,
    castable_weights,
)
from explore.topics.fp8.model.text import (
    FEWEST_PREDICTIONS,
    predictions,
    read_documents,
    split_windows,
)
from explore.words import dtype_name, some

_BACKEND = "fp8-model"
_NO_CACHE = "this model does not pass K and V through a DynamicCache, so they cannot be cast"
_NAMED = 4  # layers in one sentence


def rank_model(
    model: Any,
    text: Any = None,
    *,
    tokens: int = 1024,
    recipes: Any = None,
    fmt: FormatName = "e4m3",
    keep: int | None = 4,
    context: int = 512,
    tokenizer: Any = None,
    name: str | None = None,
    seed: int = 0,
) -> ModelRanking:
    """Simulate FP8 recipes through a whole model, and rank them by how far its predictions move.

    Each Result has `kl`, the KL divergence from the unquantized model, and `loss`, the change in
    cross-entropy. Both are in nats a token, with 95% intervals. The Results also have a `summary`,
    `ties`, `layers` (their sensitivities), `combined`, `show()` and `show_layers()`.

    Args:
        model: A Hugging Face causal language model, which runs on its own device in its own dtype
            and is left as it was. Or its name or folder, which is loaded on the CPU in fp32.
        text: A string, a Path, a list of those, or token ids as `[tokens]` or `[sequences, tokens]`
            without padding. By default, a page of prose and code of about 600 tokens.
        tokens: The most tokens to judge on. Static scales are calibrated on up to half as many
            that follow them, so a shorter text is split two to one.
        recipes: Some of "tensor_static", "tensor_dynamic", "row", "block", "mx_floor", "mx_ceil",
            "kv_unscaled", "kv_static" and "kv_token"; by default all. Or a dict of labels to your
            own, as in {"mine": {"weights": "128x128", "activations": "static", "kv": None}}.
        fmt: The FP8 format, unless a recipe of your own has a "fmt".
        keep: How many of the most sensitive layers to try keeping out of FP8. None also leaves
            out the estimate of sensitivities, which takes a backward pass.
        context: The most tokens in one forward pass, which sets the memory that is needed.
        tokenizer: By default, the one that is saved with the model. Token ids need none.
        name: What the results call the model.
        seed: For the tokens that the estimate of sensitivities draws.
    """
    tokens = validate.whole_number("tokens", tokens, FEWEST_PREDICTIONS + 1)
    context = validate.whole_number("context", context, 4)
    keep = None if keep is None else validate.whole_number("keep", keep)
    seed, table = validate.seed(seed), read_recipes(recipes, fmt)
    if isinstance(model, str | os.PathLike):
        model, saved = hub.causal_model(model)
        tokenizer = saved if tokenizer is None else tokenizer
    model = _checked(model)
    room = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    documents, opening = read_documents(text, tokenizer, model, 2 * tokens)
    context = min(context, room) if room > 1 else context
    judged, calibration = split_windows(documents, opening, tokens, context)
    name = name or Path(model.config.name_or_path or "").name or type(model).__name__
    case: dict[str, Any] = {"model": name, "fmt": format_name(fmt), "tokens": predictions(judged)}
    template = Result("fp8/rank_model", case, _BACKEND, "simulated", "measured")

    passes = 1 + len(table) + (2 if keep is None else 4)
    steps = len(calibration) + len(judged) * passes
    with borrowed(model), progress("fp8/rank_model", steps) as step:
        network, missed = _calibrated(model, calibration, step)
        trial = _Trial(network, judged, step)
        usable = {label: r for label, r in table.items() if network.caches or not r.kv}
        runs = trial.measure([Casts(network, recipe) for recipe in usable.values()])
        samples = dict(zip(usable, runs, strict=True))
        ranked = _ranked(template, table, samples, missed)
        chosen = _chosen(ranked, table)
        layers, combined = Results(), Results()
        if chosen:
            template = replace(template, case=template.case | {"recipe": " + ".join(chosen)})
            first, last = table[chosen[0]], table[chosen[-1]]
            together = replace(first, kv=last.kv)
            layers = layers if keep is None else trial.sensitivities(template, together, seed)
            worst = [str(r.case["layer"]) for r in layers.where(verdict="measured")[:keep]]
            known = samples[chosen[0]] if len(chosen) == 1 else None
            combined = trial.combined(template, together, worst, known)
    descriptions = {label: table[label].description for label in chosen}
    caveats = [missed] if missed else []
    if len(usable) < len(table):
        caveats.append(f"Not run: {_NO_CACHE}.")
    summary = recommendation(ranked, descriptions, combined, caveats)
    return ModelRanking(ranked, layers, combined, summary)


def _checked(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    generates = isinstance(model, torch.nn.Module) and hasattr(model, "generate")
    if not generates or model.config.is_encoder_decoder:
        raise InputError(
            "model must be a causal language model, as AutoModelForCausalLM loads it, or the name "
            f"or folder of one; found {type(model).__name__}."
        )
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise InputError(f"{name} is offloaded or was never loaded. Load the whole model.")
        if not weight.is_floating_point() or weight.element_size() == 1:
            raise InputError(
                f"{name} is {dtype_name(weight.dtype)}. Recipes are judged against the unquantized "
                "model, so load that one."
            )
    return model


def _calibrated(model: Any, windows: list[Tensor], step: Callable[[], None]) -> tuple[Network, str]:
    """The network, and a sentence that names any weights that no linear layer was seen to use."""
    weights = castable_weights(model)
    hooks = Calibration(Network(model, weights, {}, caches=True))
    for window in windows:
        try:
            hooks.logits(window)
        except (AttributeError, TypeError, ValueError):  # it may have a cache class of its own
            hooks = Calibration(Network(model, weights, {}, caches=False))
            for again in windows:
                hooks.logits(again)
            break
        step()
    used = {name: x for name, x in weights.items() if (name, "activations") in hooks.amax}
    if not used:
        raise InputError(f"{type(model).__name__} runs no linear layer that can be cast.")
    network = Network(model, used, hooks.amax, caches=any(kind == "K" for _, kind in hooks.amax))
    if not (unused := [name for name in weights if name not in used]):
        return network, ""
    share = 1 - _size(used) / _size(weights)
    return network, (
        f"Not cast, since no linear layer was seen to use them: {some(unused, _NAMED)} "
        f"({share:.1%} of the weights)."
    )


def _size(weights: Mapping[str, Tensor]) -> int:
    return sum(weight.numel() for weight in weights.values())


class _Trial:
    """The passes over the judged windows. Only one window's logits are kept at a time."""

    def __init__(self, network: Network, windows: list[Tensor], step: Callable[[], None]) -> None:
        self.network, self.windows, self.step = network, windows, step
        self._latest: tuple[Tensor, Tensor] | None = None

    def measure(self, variants: Sequence[Hooks]) -> list[Samples]:
        """For each variant of the model, each token's divergence and change in loss."""
        pieces: list[list[Samples]] = [[] for _ in variants]
        for window in self.windows if variants else []:
            reference = self._reference(window)
            for variant, samples in zip(variants, pieces, strict=True):
                samples.append(by_token(reference, variant.logits(window), window))
                self.step()
        return [np.concatenate(samples, axis=1) for samples in pieces]

    def _reference(self, window: Tensor) -> Tensor:
        if self._latest is None or self._latest[0] is not window:
            logits = Hooks(replace(self.network, weights={})).logits(window)
            if not logits.amax(-1).isfinite().all():
                raise InputError("The model's logits are NaN or infinite before any cast.")
            self._latest = (window, logits)
        self.step()
        return self._latest[1]

    def sensitivities(self, template: Result, recipe: ModelRecipe, seed: int) -> Results:
        template = replace(template, check="fp8/layer_sensitivity")
        sensitivity = Sensitivity(self.network, recipe, seed)
        try:
            for window in self.windows:
                sensitivity.add(window)
                self.step()
        except RuntimeError as error:  # out of memory, or an operation without a gradient
            why = f"the backward pass failed ({one_line(error)})"
            return Results([replace(template, evidence="none", verdict="skipped", detail=why)])
        count, total = predictions(self.windows), sum(sensitivity.kl.values()) or 1
        return Results(
            replace(
                template,
                case=template.case | {"layer": layer},
                metrics={"kl": Metric(kl / count, "nats"), "share": Metric(kl / total)},
                detail="estimated from gradients",
            )
            for layer, kl in sorted(sensitivity.kl.items(), key=lambda item: -item[1])
        )

    def combined(
        self, template: Result, recipe: ModelRecipe, worst: list[str], known: Samples | None
    ) -> Results:
        """The recipe on every layer, unless that is `known`, and on all but the `worst`."""
        variants = [Casts(self.network, recipe)] if known is None else []
        variants += [Casts(self.network, recipe, worst)] if worst else []
        runs = ([] if known is None else [known]) + self.measure(variants)
        template = replace(template, check="fp8/keep_layers")
        results = [replace(template, case=template.case | {"kept": 0}, metrics=_metrics(runs[0]))]
        if worst:
            weights = self.network.weights
            share = _size({name: x for name, x in weights.items() if name in worst}) / _size(
                weights
            )
            kept = replace(
                template,
                case=template.case | {"kept": len(worst)},
                metrics=_metrics(runs[1]) | {"kl_change": mean_of(runs[1][0] - runs[0][0])},
                detail=f"not cast: {some(worst, _NAMED)} ({share:.1%} of the linear weights)",
            )
            results.append(kept)
        return Results(results)


def _metrics(samples: Samples) -> dict[str, Metric]:
    # The change in loss is mostly noise from token to token, so no direction of it is a regression.
    return {"kl": mean_of(samples[0], least=0), "loss": replace(mean_of(samples[1]), better=None)}


def _ranked(
    template: Result, table: Mapping[str, ModelRecipe], samples: Mapping[str, Samples], missed: str
) -> Results:
    def divergence(label: str) -> float:
        kl = float(samples[label][0].mean()) if label in samples else math.nan
        return math.inf if math.isnan(kl) else kl

    results: list[Result] = []
    best: dict[str, str] = {}
    for label in sorted(table, key=divergence):
        part = table[label].part
        result = replace(template, case=template.case | {"part": part, "recipe": label})
        if label not in samples:
            results.append(
                replace(result, evidence="none", verdict="unsupported", detail=_NO_CACHE)
            )
            continue
        metrics, standing = _metrics(samples[label]), "the lowest for its part"
        if (leader := best.setdefault(part, label)) != label:
            gap = mean_of(samples[label][0] - samples[leader][0])
            metrics["kl_over_best"] = replace(gap, better=None)
            is_tie = ties_among([replace(result, metrics=metrics)])
            standing = f"{'ties with' if is_tie else 'worse than'} {leader}"
        caveat = f". {missed}" if missed and part != CACHE else ""
        detail = f"{table[label].description}; {standing}{caveat}"
        results.append(replace(result, metrics=metrics, detail=detail))
    return Results(results)


def _chosen(ranked: Results, table: Mapping[str, ModelRecipe]) -> list[str]:
    """The best for the linear layers and the best for the cache, or else the best for both."""
    best: dict[str, str] = {}
    for result in ranked.where(verdict="measured"):
        label = str(result.case["recipe"])
        best.setdefault(table[label].part, label)
    parts = (BOTH,) if BOTH in best and LINEAR not in best else (LINEAR, CACHE)
    return [best[part] for part in parts if part in best]
