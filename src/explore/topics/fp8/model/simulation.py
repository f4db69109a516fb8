"""The ways to cast a model's linear layers and its KV cache, and a forward pass under them.

Nothing is written to the model. Matrix products are recognized by their weight as torch runs them,
and K and V by the cache that the model is handed. Seen to work on transformers 5.
"""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from explore.errors import InputError, one_of
from explore.topics.fp8.arguments import labelled
from explore.topics.fp8.casts import cast_matrix
from explore.topics.fp8.formats import Format, FormatName, format_of
from explore.topics.fp8.scaling import SCALINGS, Scaling, amax_of, scaling_of

LINEAR, CACHE, BOTH, NOTHING = "linear layers", "KV cache", "both", "nothing"
_TENSORS = ("weights", "activations", "kv")
# With DeepGEMM's floor on amax.
_BLOCKS = [Scaling("exact", block, amax_floor=1e-4) for block in ((128, 128), (1, 128))]
_MX = "a power of two for every 32 values"
# The scalings of weights, activations and kv, as a user would write them, and a description.
_STOCK: dict[str, tuple[Any, ...]] = {
    "tensor_static": ("exact", "static", None, "one scale for each tensor, fixed in advance"),
    "tensor_dynamic": ("exact", "exact", None, "one scale for each tensor, computed as it runs"),
    "row": ("row", "row", None, "one scale for each token and each row of weights"),
    "block": (*_BLOCKS, None, "one scale for each block of 1x128 activations and 128x128 weights"),
    "mx_floor": ("mx_floor", "mx_floor", None, f"{_MX}, which may clip (OCP MX)"),
    "mx_ceil": ("mx_ceil", "mx_ceil", None, f"{_MX}, which never clips (MXFP8)"),
    "kv_unscaled": (None, None, "unscaled", "a scale of 1"),
    "kv_static": (None, None, "static", "one scale for each layer's K and one for its V"),
    "kv_token": (None, None, "row", "one scale for each token in each head"),
}
Cast = tuple[Format, Scaling | str]  # in place of a Scaling, "static" or "unscaled"
Site = tuple[str, str]  # a layer, and "weights", "activations", "K" or "V"
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_CHOICES = (torch.topk, Tensor.topk, torch.argmax, Tensor.argmax, torch.sort, Tensor.sort)


class ModelRecipe(NamedTuple):
    casts: dict[str, Cast]  # for those of "weights", "activations" and "kv" that are cast
    description: str

    def cast_of(self, tensor: str) -> Cast | None:
        return self.casts.get("kv" if tensor in ("K", "V") else tensor)

    @property
    def part(self) -> str:
        """What it casts. A recipe competes only with those that cast the same part."""
        if self.casts.keys() - {"kv"}:
            return BOTH if "kv" in self.casts else LINEAR
        return CACHE if self.casts else NOTHING


def read_recipes(recipes: Any, fmt: FormatName) -> dict[str, ModelRecipe]:
    """From None for all stock recipes, their names, or a dict of labels to names or your own."""
    format_of(fmt)
    is_one = isinstance(recipes, Mapping) and bool(set(recipes) & set(_TENSORS))
    given = labelled("recipes", {"yours": recipes} if is_one else recipes, _STOCK)
    return {label: _read_recipe(recipe, fmt) for label, recipe in given.items()}


def _read_recipe(recipe: Any, fmt: FormatName) -> ModelRecipe:
    if recipe is None:
        return ModelRecipe({}, "no casts")
    if isinstance(recipe, Mapping):
        for key in recipe:
            one_of("key of a recipe", key, (*_TENSORS, "fmt"))
        fmt, scalings = recipe.get("fmt", fmt), list(map(recipe.get, _TENSORS))
        description = "your own scales"
    else:
        one_of("recipe", recipe, _STOCK)
        *scalings, description = _STOCK[recipe]
    form, given = format_of(fmt), zip(_TENSORS, scalings, strict=True)
    casts = {tensor: (form, _read_scaling(tensor, s)) for tensor, s in given if s is not None}
    return ModelRecipe(casts, description)


def _read_scaling(tensor: str, scaling: Any) -> Scaling | str:
    if scaling == "static" and tensor == "weights":  # they never change, so this is the same
        scaling = "exact"
    if scaling in ("static", "unscaled"):
        return str(scaling)
    if (chosen := scaling_of(scaling)).hadamard:
        raise InputError("rank_model has no Hadamard rotation. For attention, use fp8.rank.")
    return chosen


def castable_weights(model: Any) -> dict[str, Tensor]:
    """The matrices by layer, less embeddings, the head, and what the model calls a router."""
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    routing = {part for router in routers for part in router.modules()}
    head = getattr(model.get_output_embeddings(), "weight", None)
    return {
        name.removesuffix(".weight"): weight
        for prefix, module in model.named_modules()
        if not isinstance(module, torch.nn.Embedding) and module not in routing
        for name, weight in module.named_parameters(prefix, recurse=False)
        if weight.ndim >= 2 and weight is not head and not name.endswith("bias")
    }


@contextlib.contextmanager
def borrowed(model: Any) -> Iterator[None]:
    """Turn dropout off and run experts one product at a time, then put both settings back."""
    training = {module: module.training for module in model.modules()}
    config = model.config.get_text_config()
    experts = getattr(config, "_experts_implementation", None)
    try:
        model.eval()
        if experts:
            config._experts_implementation = "eager"
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        if experts:
            config._experts_implementation = experts
        for module, was_training in training.items():
            module.training = was_training


@dataclass
class Network:
    """A model, with what calibration finds: which layers run, and the amaxes of their inputs."""

    model: Any
    weights: Mapping[str, Tensor]
    amax: dict[Site, float] = field(default_factory=dict)
    caches: bool = True  # whether K and V pass through the cache that it is handed


class Hooks(TorchFunctionMode):
    """The model as it is. A subclass rounds or measures."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self._layers = {id(weight): name for name, weight in network.weights.items()}

    def linear(self, layer: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """x `[tokens, in]` times the transpose of weight `[out, in]`."""
        return torch.nn.functional.linear(x, weight, bias)

    def cached(self, site: Site, x: Tensor) -> Tensor:
        """K or V, after any rotary embedding, as attention reads it back from the cache."""
        return x

    def logits(self, ids: Tensor) -> Tensor:
        """`[tokens - 1, vocabulary]`: what the model predicts for each token after the first."""
        model = self.network.model
        options = {"use_cache": self.network.caches}
        if self.network.caches:
            is_renamed = "cache" in inspect.signature(model.forward).parameters  # in later releases
            options["cache" if is_renamed else "past_key_values"] = self._cache()
        ids = ids.to(model.get_input_embeddings().weight.device, copy=True)  # no inference tensor
        with self:
            output = model(input_ids=ids[None], return_dict=True, **options)
        logits: Tensor = output.logits[0, :-1]
        return logits

    def _cache(self) -> Any:
        import transformers

        cached = self.cached

        class Cache(transformers.DynamicCache):  # type: ignore[misc]
            def update(
                self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **more: Any
            ) -> Any:
                layer = f"kv_cache.{layer_idx}"
                k, v = cached((layer, "K"), key_states), cached((layer, "V"), value_states)
                return super().update(k, v, layer_idx, *args, **more)

        return Cache(config=self.network.model.config)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            x, weight, bias = named["input"], named["weight"], named.get("bias")
        elif func is torch.addmm and not kwargs:  # GPT-2's Conv1D
            bias, x, weight = args
        elif func in _MATMULS and not kwargs:
            (x, weight), bias = args, None
        else:
            return func(*args, **kwargs)
        layer = self._layers.get(id(weight)) or self._layers.get(id(weight._base))  # or one expert
        if layer is None or weight.ndim != 2 or not x.numel():
            return func(*args, **kwargs)
        weight = weight if func is torch.nn.functional.linear else weight.T
        y = self.linear(layer, x.reshape(-1, x.shape[-1]), weight.detach(), bias)
        return y.reshape(*x.shape[:-1], -1)


class Calibration(Hooks):
    """Notes the amax of each layer's activations and of each K and V, and finds the routers.

    A router is a layer among whose outputs the model then chooses, or a gate with one output.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.routers: set[str] = set()
        self._latest = ("", 0)  # the last layer that ran, and how many values it gave

    def add(self, ids: Tensor) -> None:
        try:
            self.logits(ids)
        except (AttributeError, TypeError, ValueError):  # it may have a cache class of its own
            self.network.caches = False
            self.logits(ids)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _CHOICES and args and args[0].numel() == self._latest[1]:
            self.routers.add(self._latest[0])
        return super().__torch_function__(func, types, args, kwargs)

    def linear(self, layer: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._latest = (layer, len(x) * len(weight))
        if len(weight) == 1:
            self.routers.add(layer)
        return super().linear(layer, self.cached((layer, "activations"), x), weight, bias)

    def cached(self, site: Site, x: Tensor) -> Tensor:
        self.network.amax[site] = max(self.network.amax.get(site, 0.0), amax_of(x))
        return x


class Casts(Hooks):
    """A recipe, applied to every layer but those `kept`.

    Weights are cast as they are used, so that there is never a second copy of the model. Products
    are summed in fp32, and returned in the model's dtype.
    """

    def __init__(self, network: Network, recipe: ModelRecipe, kept: Collection[str] = ()) -> None:
        super().__init__(network)
        self.recipe, self.kept = recipe, kept

    def linear(self, layer: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if layer in self.kept or self.recipe.part not in (LINEAR, BOTH):
            return super().linear(layer, x, weight, bias)
        rounded = self.rounded((layer, "activations"), x), self.rounded((layer, "weights"), weight)
        return super().linear(layer, *rounded, None if bias is None else bias.float()).to(x.dtype)

    def cached(self, site: Site, x: Tensor) -> Tensor:
        return x if site[0] in self.kept else self.rounded(site, x).to(x.dtype)

    def rounded(self, site: Site, x: Tensor) -> Tensor:
        """x in fp32 after the cast. All axes but the last count as its rows."""
        if (cast := self.recipe.cast_of(site[1])) is None:
            return x.detach().float()
        (fmt, scaling), matrix = cast, x.detach().reshape(-1, x.shape[-1]).float()
        if isinstance(scaling, Scaling):
            return cast_matrix(matrix, fmt, scaling).reshape(x.shape)
        # An amax at the format's largest number gives a scale of 1.
        amax = self.network.amax[site] if scaling == "static" else fmt.max
        return cast_matrix(matrix, fmt, SCALINGS["exact"], amax).reshape(x.shape)


class Sensitivity(Casts):
    """Estimates each layer's KL divergence from one backward pass, and sums it in `kl`.

    To second order, a small error e in a value adds ½ (g e)² to the divergence. g is the gradient
    of the log-probability of tokens that are drawn from the model's own predictions, which makes
    g² the Fisher information. Rounding errors are taken to be independent, so their terms add.
    Measuring each layer alone would instead take a forward pass for each.
    """

    def __init__(self, network: Network, recipe: ModelRecipe, seed: int) -> None:
        super().__init__(network, recipe)
        self.kl: dict[str, float] = defaultdict(float)
        self._random = torch.Generator().manual_seed(seed)
        self._inputs: list[Tensor] = []

    def add(self, ids: Tensor) -> None:
        with torch.enable_grad():
            logits = self.logits(ids)
        probabilities = logits.detach().float().softmax(-1)
        chance = torch.rand(len(logits), 1, generator=self._random, device="cpu", dtype=torch.float)
        drawn = torch.searchsorted(probabilities.cumsum(-1), chance.to(logits.device))
        drawn = drawn.clamp_(max=logits.shape[1] - 1)
        gradient = probabilities.scatter_add_(1, drawn, -probabilities.new_ones(drawn.shape))
        # Only the hooks' side effects are wanted. `grad` leaves the parameters' gradients alone.
        inputs, self._inputs = self._inputs, []
        torch.autograd.grad(logits, inputs, gradient.to(logits.dtype), allow_unused=True)

    def linear(self, layer: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, site = self.cached((layer, "activations"), x), (layer, "weights")
        y, inputs = torch.nn.functional.linear(x, weight, bias), x.detach()
        if self.recipe.cast_of("weights"):
            y.register_hook(lambda g: self._count(site, weight, g.float().T @ inputs.float()))
        return y

    def cached(self, site: Site, x: Tensor) -> Tensor:
        """x with a gradient of its own, apart from that of other layers which read it."""
        # Asking for the gradient of this zero makes autograd reach x, without keeping x's.
        self._inputs.append(zero := x.new_zeros((), requires_grad=True))
        watched, values = x + zero, x.detach()
        if self.recipe.cast_of(site[1]):
            watched.register_hook(lambda g: self._count(site, values, g))
        return watched

    def _count(self, site: Site, x: Tensor, gradient: Tensor) -> None:
        effect = self.rounded(site, x).sub_(x).mul_(gradient)
        self.kl[site[0]] += float(effect.square_().sum()) / 2
