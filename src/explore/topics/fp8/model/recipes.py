"""The ways to cast a model's linear layers and its KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from explore import validate
from explore.errors import InputError, one_of
from explore.topics.fp8.formats import Format, FormatName, format_of
from explore.topics.fp8.scaling import Scaling, scaling_of

LINEAR, CACHE, BOTH, NOTHING = "linear layers", "KV cache", "both", "nothing"
_TENSORS = ("weights", "activations", "kv")
_DEEPGEMM_FLOOR = 1e-4

# Each is written as a user would write it, after its description.
_STOCK: dict[str, tuple[str, dict[str, Any]]] = {
    "tensor_static": (
        "one scale for each tensor, fixed in advance",
        {"weights": "exact", "activations": "static"},
    ),
    "tensor_dynamic": (
        "one scale for each tensor, computed as it runs",
        {"weights": "exact", "activations": "exact"},
    ),
    "row": (
        "one scale for each token and each row of weights",
        {"weights": "row", "activations": "row"},
    ),
    "block": (
        "one scale for each block of 1x128 activations and 128x128 weights",
        {
            "weights": Scaling("exact", (128, 128), amax_floor=_DEEPGEMM_FLOOR),
            "activations": Scaling("exact", (1, 128), amax_floor=_DEEPGEMM_FLOOR),
        },
    ),
    "mx_floor": (
        "a power of two for every 32 values, which may clip (OCP MX)",
        {"weights": "mx_floor", "activations": "mx_floor"},
    ),
    "mx_ceil": (
        "a power of two for every 32 values, which never clips (MXFP8)",
        {"weights": "mx_ceil", "activations": "mx_ceil"},
    ),
    "kv_unscaled": ("a scale of 1", {"kv": "unscaled"}),
    "kv_static": ("one scale for each layer's K and one for its V", {"kv": "static"}),
    "kv_token": ("one scale for each token in each head", {"kv": "row"}),
}


@dataclass(frozen=True)
class Cast:
    """How one kind of tensor is cast. `scaling` is a `Scaling`, "static" or "unscaled"."""

    fmt: Format
    scaling: Scaling | str


@dataclass(frozen=True)
class ModelRecipe:
    weights: Cast | None = None
    activations: Cast | None = None
    kv: Cast | None = None
    description: str = field(default="", compare=False)

    @property
    def part(self) -> str:
        """What it casts. A recipe competes only with those that cast the same part."""
        if self.weights or self.activations:
            return BOTH if self.kv else LINEAR
        return CACHE if self.kv else NOTHING


def read_recipes(recipes: Any, fmt: FormatName) -> dict[str, ModelRecipe]:
    """From None for all stock recipes, their names, or a dict of labels to names or your own."""
    format_of(fmt)
    if not isinstance(recipes, Mapping):
        names = _STOCK if recipes is None else validate.names("recipe", recipes, _STOCK)
        recipes = {name: name for name in names}
    elif not recipes:
        raise InputError(f"recipes is empty. Name some of {', '.join(_STOCK)}, or leave it out.")
    elif set(recipes) & set(_TENSORS):  # one recipe, not a dict of them
        recipes = {"yours": recipes}
    return {str(label): _read_recipe(recipe, fmt) for label, recipe in recipes.items()}


def _read_recipe(recipe: Any, fmt: FormatName) -> ModelRecipe:
    description = "your own scales"
    if recipe is None:
        return ModelRecipe(description="no casts")
    if not isinstance(recipe, Mapping):
        one_of("recipe", recipe, _STOCK)
        description, recipe = _STOCK[recipe]
    for key in recipe:
        one_of("key of a recipe", key, (*_TENSORS, "fmt"))
    form = format_of(recipe.get("fmt", fmt))
    casts = [_read_cast(tensor, recipe.get(tensor), form) for tensor in _TENSORS]
    return ModelRecipe(casts[0], casts[1], casts[2], description)


def _read_cast(tensor: str, scaling: Any, fmt: Format) -> Cast | None:
    if scaling is None:
        return None
    if scaling == "static" and tensor == "weights":  # they never change, so this is the same
        scaling = "exact"
    if scaling in ("static", "unscaled"):
        return Cast(fmt, scaling)
    if (chosen := scaling_of(scaling)).hadamard:
        raise InputError("rank_model has no Hadamard rotation. For attention, use fp8.rank.")
    return Cast(fmt, chosen)
