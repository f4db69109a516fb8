"""`rank_model`: which recipe changes a whole language model's predictions least."""

import functools
import itertools
import math
import os
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from explore import validate
from explore.errors import InputError, one_line
from explore.figures import Picture
from explore.results import Case, Metric, Result, Results
from explore.running import interrupts
from explore.running.calls import finished
from explore.running.outcomes import NOT_FINISHED
from explore.topics.fp8 import figures, hub
from explore.topics.fp8.formats import FormatName, format_name
from explore.topics.fp8.model import simulation
from explore.topics.fp8.model.simulation import BOTH, CACHE, LINEAR, Casts, ModelRecipe, Network
from explore.topics.fp8.ranking import includes_zero, mean_of, table_of, ties_among
from explore.words import dtype_name, listed, plural, some

Samples = NDArray[np.float64]
_BACKEND = "fp8-model"
_NO_CACHE = "this model does not pass K and V through a DynamicCache, so they cannot be cast"
_NAMED = 4  # layers in one sentence
_LOWEST_LOG = -80.0  # keeps exp() of a difference finite in fp32, also where a logit is -inf
_VALUES_AT_ONCE = 1 << 20
_PERPLEXITY_REACH = 0.005  # an interval of ±0.5% is narrow enough to act on


class ModelRanking(Results):
    """One Result for each recipe, lowest `kl` first, and what follows from them.

    Attributes:
        layers: Each layer's estimated `kl` under the recommended recipes, highest first.
        combined: The recommended recipes together: on every layer, and then with the most
            sensitive layers kept out of FP8.
        summary: The recommendation in words and, on a second line, the evidence for it.
    """

    def __init__(self, ranked: Results, layers: Results, combined: Results, summary: str) -> None:
        super().__init__(ranked)
        self.layers, self.combined, self.summary = layers, combined, summary

    @property
    def ties(self) -> Results:
        """The recipes that this text cannot tell from the best of those that cast the same part."""
        return ties_among(self, "kl_over_best")

    def show(self) -> Picture:
        """Each recipe's KL divergence and change in loss, with their intervals."""
        return figures.recipes(self.where(verdict="measured"))

    def show_layers(self) -> Picture:
        """Each layer's estimated KL divergence, by its depth in the model."""
        if not (estimated := self.layers.where(verdict="measured")):
            why = self.layers[0].detail if self.layers else "keep was None, or nothing was cast."
            raise InputError(f"No layer's sensitivity was estimated: {why}")
        return figures.layers(estimated)

    def __repr__(self) -> str:
        return f"{self.summary}\n\n{table_of(self, 'part', 'recipe')}"

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{escape(line)}</p>" for line in self.summary.splitlines())
        return paragraphs + table_of(self, "part", "recipe").html()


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
    tokens = validate.whole_number("tokens", tokens, hub.FEWEST_PREDICTIONS + 1)
    context = validate.whole_number("context", context, 4)
    keep = None if keep is None else validate.whole_number("keep", keep)
    seed, table = validate.seed(seed), simulation.read_recipes(recipes, fmt)
    if isinstance(model, str | os.PathLike):
        model, saved, _ = hub.fetch(model)
        tokenizer = saved if tokenizer is None else tokenizer
    model = _checked(model)
    room = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    documents, opening = hub.read_documents(text, tokenizer, model, 2 * tokens)
    context = min(context, room) if room > 1 else context
    judged, calibration = hub.split_windows(documents, opening, tokens, context)
    name = name or Path(model.config.name_or_path or "").name or type(model).__name__
    case = Case("fp8/rank_model", {"model": name, "fmt": format_name(fmt)}, _BACKEND, "simulated")

    layers, combined = Results(), Results()
    with interrupts.scope(), simulation.borrowed(model):
        network, missed = _calibrated(model, calibration)
        trial = _Trial(network, judged)
        usable = {label: r for label, r in table.items() if network.caches or "kv" not in r.casts}
        samples = trial.measure({label: Casts(network, r) for label, r in usable.items()})
        counts = (len(kl) for kl, _ in samples.values())  # an interrupt leaves fewer
        case = case.having(tokens=next(counts, hub.predictions(judged)))
        ranked, chosen = _ranked(case, table, usable, samples, missed)
        if chosen and not interrupts.requested():
            case = case.having(recipe=" + ".join(chosen))
            together = ModelRecipe(table[chosen[0]].casts | table[chosen[-1]].casts, "")
            layers = layers if keep is None else trial.sensitivities(case, together, seed)
            worst = [str(r.case["layer"]) for r in layers.where(verdict="measured")[:keep]]
            known = {"all": samples[chosen[0]]} if len(chosen) == 1 else {}
            combined = trial.combined(case, together, worst, known)
        if interrupts.requested():
            summary = f"Interrupted after {len(samples)} of {len(table)}, so none is recommended."
            return ModelRanking(ranked, layers, combined, summary)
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


def _calibrated(model: Any, windows: list[Tensor]) -> tuple[Network, str]:
    """The network, and a sentence that names any weights that no linear layer was seen to use."""
    network = Network(model, simulation.castable_weights(model))
    hooks = simulation.Calibration(network)
    finished("fp8: calibrate", [functools.partial(hooks.add, window) for window in windows])
    if interrupts.requested():
        return network, ""
    weights = {name: x for name, x in network.weights.items() if name not in hooks.routers}
    network.weights = {k: x for k, x in weights.items() if (k, "activations") in network.amax}
    network.caches &= any(kind == "K" for _, kind in network.amax)
    if not network.weights:
        raise InputError(f"{type(model).__name__} runs no linear layer that can be cast.")
    unused = [name for name in weights if name not in network.weights]
    which = f"{some(unused, _NAMED)} ({_share(unused, weights):.1%} of the weights)"
    missed = f"Not cast, since no linear layer was seen to use them: {which}."
    return network, missed if unused else ""


def _share(names: Container[str], weights: Mapping[str, Tensor]) -> float:
    chosen = sum(weight.numel() for name, weight in weights.items() if name in names)
    return chosen / sum(weight.numel() for weight in weights.values())


class _Trial:
    """The passes over the judged windows. Only one window's logits are kept at a time."""

    def __init__(self, network: Network, windows: list[Tensor]) -> None:
        self.network, self.windows = network, windows
        self._reference = functools.lru_cache(1)(functools.partial(_uncast_logits, network))

    def measure(self, variants: Mapping[str, Casts]) -> dict[str, Samples]:
        """After an interrupt, on the windows that every variant has finished, or else the first."""

        def run(window: Tensor, variant: Casts) -> Samples:
            return by_token(self._reference(window), variant.logits(window), window)

        runs, count = itertools.product(self.windows, variants.values()), len(variants)
        done = finished("fp8/rank_model", [functools.partial(run, *each) for each in runs])
        if len(done) > count:
            del done[len(done) // count * count :]
        begun = enumerate(list(variants)[: len(done)])
        return {label: np.concatenate(done[i::count], axis=1) for i, label in begun}

    def sensitivities(self, case: Case, recipe: ModelRecipe, seed: int) -> Results:
        case = replace(case, check="fp8/layer_sensitivity")
        sensitivity = simulation.Sensitivity(self.network, recipe, seed)
        try:
            finished(case.check, [functools.partial(sensitivity.add, w) for w in self.windows])
        except RuntimeError as error:  # out of memory, or an operation without a gradient
            return Results([case.skipped(f"the backward pass failed ({one_line(error)})")])
        if interrupts.requested():
            return Results()
        count, total = hub.predictions(self.windows), sum(sensitivity.kl.values()) or 1
        results = []
        for layer, kl in sorted(sensitivity.kl.items(), key=lambda item: -item[1]):
            metrics = {"kl": Metric(kl / count, "nats"), "share": Metric(kl / total)}
            own = case.having(layer=layer)
            results.append(own.result("measured", "estimated from gradients", metrics))
        return Results(results)

    def combined(
        self, case: Case, recipe: ModelRecipe, worst: list[str], known: dict[str, Samples]
    ) -> Results:
        """The recipe on "all" layers, unless that is `known`, and on all but the `worst`."""
        variants = {} if known else {"all": Casts(self.network, recipe)}
        variants |= {"kept": Casts(self.network, recipe, worst)} if worst else {}
        samples, case = known | self.measure(variants), replace(case, check="fp8/keep_layers")
        if interrupts.requested():
            return Results()
        results = [case.having(kept=0).result("measured", metrics=_metrics(samples["all"]))]
        if worst:
            kept, share = samples["kept"], _share(worst, self.network.weights)
            metrics = _metrics(kept) | {"kl_change": mean_of(kept[0] - samples["all"][0])}
            detail = f"not cast: {some(worst, _NAMED)} ({share:.1%} of the linear weights)"
            results.append(case.having(kept=len(worst)).result("measured", detail, metrics))
        return Results(results)


def _uncast_logits(network: Network, window: Tensor) -> Tensor:
    logits = simulation.Hooks(replace(network, weights={})).logits(window)
    if not logits.amax(-1).isfinite().all():
        raise InputError("The model's logits are NaN or infinite before any cast.")
    return logits


def _metrics(samples: Samples) -> dict[str, Metric]:
    # The change in loss is mostly noise from token to token, so no direction of it is a regression.
    return {"kl": mean_of(samples[0], least=0), "loss": replace(mean_of(samples[1]), better=None)}


def _ranked(
    case: Case,
    table: Mapping[str, ModelRecipe],
    usable: Container[str],
    samples: Mapping[str, Samples],
    missed: str,
) -> tuple[Results, list[str]]:
    """Best first; and the best for the linear layers and for the cache, or else that for both."""

    def divergence(label: str) -> float:
        kl = float(samples[label][0].mean()) if label in samples else math.nan
        return math.inf if math.isnan(kl) else kl

    results: list[Result] = []
    best: dict[str, str] = {}
    for label in sorted(table, key=divergence):
        part = table[label].part
        own = case.having(part=part, recipe=label)
        if label not in samples:
            unsupported = own.ran_on(None).result("unsupported", _NO_CACHE)
            results.append(own.skipped(NOT_FINISHED) if label in usable else unsupported)
            continue
        metrics, standing = _metrics(samples[label]), "the lowest for its part"
        if (leader := best.setdefault(part, label)) != label:
            gap = mean_of(samples[label][0] - samples[leader][0])
            metrics["kl_over_best"] = replace(gap, better=None)
            standing = f"{'ties with' if includes_zero(gap) else 'worse than'} {leader}"
        caveat = f". {missed}" if missed and part != CACHE else ""
        detail = f"{table[label].description}; {standing}{caveat}"
        results.append(own.result("measured", detail, metrics))
    parts = (BOTH,) if BOTH in best and LINEAR not in best else (LINEAR, CACHE)
    return Results(results), [best[part] for part in parts if part in best]


def by_token(reference: Tensor, logits: Tensor, ids: Tensor) -> Samples:
    """`[2, tokens - 1]`: KL(reference ‖ logits), and the change in the loss on `ids`, in nats."""
    rows = max(1, _VALUES_AT_ONCE // logits.shape[1])
    targets = ids[1:, None].to(logits.device)
    pieces = []
    for *pair, target in zip(*(x.split(rows) for x in (reference, logits, targets)), strict=True):
        before, after = (x.float().log_softmax(-1).clamp_(min=_LOWEST_LOG) for x in pair)
        change = after.sub_(before)
        # The added terms sum to zero. They cancel the first-order rounding error of the softmax.
        kl = change.expm1().sub_(change).mul_(before.exp_()).sum(-1)
        pieces.append(torch.stack([kl, -change.gather(1, target)[:, 0]]))
    return torch.cat(pieces, 1).cpu().numpy().astype(np.float64)


def _tokens_for(metric: Metric, tokens: int, reach: float) -> str:
    """How many would narrow its interval to `reach` each way. It shrinks with their square root."""
    low, high = metric.interval or (0, 0)
    needed = tokens * ((high - low) / 2 / reach) ** 2
    return f"about {float(f'{needed:.2g}'):,.0f} tokens"


def recommendation(
    ranked: Results, chosen: Mapping[str, str], combined: Results, caveats: Iterable[str]
) -> str:
    """Two paragraphs: what to use, and how sure that is.

    `chosen` has the description of each recommended recipe, and `combined` their joint runs.
    """
    case = ranked[0].case
    tokens = int(str(case.get("tokens", 0)))
    if not chosen:
        nothing = f"Nothing in {case['model']} was cast, so nothing is recommended."
        return " ".join([nothing, *caveats])
    advice: list[str] = []
    evidence = []
    for label, description in chosen.items():
        part = ranked.where(recipe=label)[0].case["part"]
        rivals = ranked.where(part=part, verdict="measured")
        what = "linear layers and KV cache" if part == BOTH else part
        subject = f"its {what}" if advice else f"the {what} of {case['model']}"
        if len(rivals) == 1:
            advice.append(f"For {subject}, only {label} was tried: {description}.")
            continue
        ties = [str(result.case["recipe"]) for result in ties_among(rivals, "kl_over_best")]
        tied = f", tied with {listed(ties)}" if ties else ""
        advice.append(f"For {subject}, use {description} (the recipe {label}{tied}).")
        if ties:
            gap = rivals.where(recipe=ties[0])[0].metrics["kl_over_best"]
            more = f"; {_tokens_for(gap, tokens, gap.value)} may" if gap.value else ""
            evidence.append(f"This text cannot tell {label} from {listed(ties)}{more}.")
        worst, lowest = rivals[-1], rivals[0].metrics["kl"].value
        if lowest and worst.case["recipe"] not in ties:
            times = worst.metrics["kl"].value / lowest
            evidence.append(
                f"The divergence of {worst.case['recipe']} is {times:.1f} times {label}'s."
            )
    kl, loss = (combined[0].metrics[name] for name in ("kl", "loss"))
    low, high = map(math.expm1, loss.interval or (loss.value, loss.value))
    advice.append(
        f"Simulated on {tokens:,} tokens, that moves its predictions by a KL divergence of "
        f"{kl.value:.2g} nats a token."
    )
    if includes_zero(loss) and high - low > 2 * _PERPLEXITY_REACH:
        needed = _tokens_for(loss, tokens, _PERPLEXITY_REACH)
        advice.append(f"Measuring the change in perplexity to ±0.5% would take {needed}.")
        evidence.insert(0, f"This text puts it between {low:+.1%} and {high:+.1%}.")
    else:
        advice.append(f"It changes perplexity by {low:+.1%} to {high:+.1%}.")
    for result in combined[1:]:
        kept = plural(int(str(result.case["kept"])), "most sensitive layer")
        change = result.metrics["kl_change"].value / (kl.value or 1)
        effect = f"{'lowers' if change < 0 else 'raises'} the divergence by {abs(change):.0%}"
        if includes_zero(result.metrics["kl_change"]):
            effect = "makes no difference that this text can show"
        evidence.append(f"Keeping the {kept} out of FP8 {effect}.")
    return f"{' '.join([*advice, *caveats])}\n{' '.join(evidence)}"
