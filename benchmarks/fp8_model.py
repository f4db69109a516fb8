"""What one recipe of `rank_model` costs, beside a plain forward pass on the same 512 tokens.

A recipe's cost is its forward pass, with every weight cast anew, and the comparison of its logits.
"""

import functools
import sys

import torch

import explore
from explore.topics import fp8
from explore.topics.fp8 import hub
from explore.topics.fp8.model import ranking, simulation

MODEL = "HuggingFaceTB/SmolLM2-135M"
TARGET = 2.0
RECIPES = ["tensor_dynamic", "block", "mx_ceil", "kv_token"]  # mx_ceil has the most scales

try:
    model, tokenizer, _ = hub.fetch(MODEL)
except fp8.ModelUnavailable as why:
    print(f"skipped: {why}")
    sys.exit()
torch.set_grad_enabled(False)
ids = torch.tensor(tokenizer(hub.PASSAGE.read_text(encoding="utf-8")).input_ids[:512])
network = simulation.Network(model, simulation.castable_weights(model), {}, caches=True)
reference = model(ids[None]).logits[0, :-1]


def simulate(recipe: simulation.ModelRecipe) -> ranking.Samples:
    return ranking.by_token(reference, simulation.Casts(network, recipe).logits(ids), ids)


contestants = {"plain": lambda: model(ids[None]).logits}
for name, recipe in simulation.read_recipes(RECIPES, "e4m3").items():
    contestants[name] = functools.partial(simulate, recipe)
for result in explore.race(contestants, rounds=8):
    name, ratio = result.case["contestant"], result.metrics["ratio"]
    verdict = f"; the target is at most {TARGET}: {'met' if ratio.value <= TARGET else 'MISSED'}"
    print(f"{name:<16}{result.metrics['time']}, ratio {ratio}{verdict if name in RECIPES else ''}")
