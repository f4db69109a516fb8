"""What `rank_model` returns, and how it puts its recommendation into words."""

import math
from collections.abc import Iterable, Mapping
from html import escape

from explore.errors import InputError
from explore.figures import Picture
from explore.results import Result, Results
from explore.results.tables import Table
from explore.topics.fp8 import figures
from explore.topics.fp8.model.recipes import BOTH
from explore.words import listed, plural


class ModelRanking(Results):
    """One Result for each recipe, lowest `kl` first, and what follows from them.

    Attributes:
        layers: Each layer's estimated `kl` under the recommended recipes, highest first.
        combined: The recommended recipes together: on every layer, and then with the most
            sensitive layers kept out of FP8.
        summary: The recommendation in words and, on a second line, the evidence for it.
    """

    def __init__(
        self,
        ranked: Iterable[Result],
        layers: Iterable[Result] = (),
        combined: Iterable[Result] = (),
        summary: str = "",
    ) -> None:
        super().__init__(ranked)
        self.layers, self.combined, self.summary = Results(layers), Results(combined), summary

    @property
    def ties(self) -> Results:
        """The recipes that this text cannot tell from the best of those that cast the same part."""
        return ties_among(self)

    def show(self) -> Picture:
        """Each recipe's KL divergence and change in loss, with their intervals."""
        return figures.recipes(self.where(verdict="measured"))

    def show_layers(self) -> Picture:
        """Each layer's estimated KL divergence, by its depth in the model."""
        if not (estimated := self.layers.where(verdict="measured")):
            why = self.layers[0].detail if self.layers else "keep was None, or nothing was cast."
            raise InputError(f"No layer's sensitivity was estimated: {why}")
        return figures.layers(estimated)

    def _table(self) -> Table:
        rows = [
            [
                *(str(result.case[key]) for key in ("part", "recipe")),
                *(str(result.metrics.get(name, "not run")) for name in ("kl", "loss")),
                result.detail,
            ]
            for result in self
        ]
        return Table(["part", "recipe", "KL divergence", "change in loss", "detail"], rows)

    def __repr__(self) -> str:
        return f"{self.summary}\n\n{self._table()}"

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{escape(line)}</p>" for line in self.summary.splitlines())
        return paragraphs + self._table().html()


def ties_among(ranked: Iterable[Result]) -> Results:
    return Results(result for result in ranked if _includes_zero(result, "kl_over_best"))


def _includes_zero(result: Result, metric: str) -> bool:
    interval = result.metrics[metric].interval if metric in result.metrics else None
    return interval is not None and interval[0] <= 0 <= interval[1]


def recommendation(
    ranked: Results, chosen: Mapping[str, str], combined: Results, caveats: Iterable[str]
) -> str:
    """Two paragraphs: what to use, and how sure that is.

    `chosen` has the description of each recommended recipe, and `combined` their joint runs.
    """
    case = ranked[0].case
    if not chosen:
        return " ".join(
            [f"Nothing in {case['model']} was cast, so nothing is recommended.", *caveats]
        )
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
        ties = [str(result.case["recipe"]) for result in ties_among(rivals)]
        tied = f", tied with {listed(ties)}" if ties else ""
        advice.append(f"For {subject}, use {description} (the recipe {label}{tied}).")
        if ties:
            evidence.append(f"This text cannot tell {label} from {listed(ties)}; a longer one may.")
        worst, lowest = rivals[-1], rivals[0].metrics["kl"].value
        if lowest and worst.case["recipe"] not in ties:
            times = worst.metrics["kl"].value / lowest
            evidence.append(
                f"The divergence of {worst.case['recipe']} is {times:.1f} times {label}'s."
            )
    kl, loss = (combined[0].metrics[name] for name in ("kl", "loss"))
    low, high = map(math.expm1, loss.interval or (loss.value, loss.value))
    advice.append(
        f"Simulated on {case['tokens']:,} tokens, that changes perplexity by "
        f"{low:+.1%} to {high:+.1%}."
    )
    evidence.insert(0, f"The predictions move by a KL divergence of {kl.value:.2g} nats a token.")
    for result in combined[1:]:
        kept = plural(int(str(result.case["kept"])), "most sensitive layer")
        change = result.metrics["kl_change"].value / (kl.value or 1)
        effect = f"{'lowers' if change < 0 else 'raises'} the divergence by {abs(change):.0%}"
        if _includes_zero(result, "kl_change"):
            effect = "makes no difference that this text can show"
        evidence.append(f"Keeping the {kept} out of FP8 {effect}.")
    return f"{' '.join([*advice, *caveats])}\n{' '.join(evidence)}"
