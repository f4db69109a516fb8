"""What transformers knows of a model: its config's defaults, its tables and its rotary layers.

This relies on how transformers names and shapes things, as seen in 5.17 and 5.27. A module called
`...RotaryEmbedding`, beside the config's, makes the tables, and attention passes them to a function
with a name such as `apply_rotary_pos_emb`.
"""

import contextlib
import copy
import functools
import importlib.util
import inspect
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from explore import packages
from explore.errors import InputError, one_line
from explore.topics.rotary import configs
from explore.topics.rotary.configs import Layers, Settings, layer_settings
from explore.topics.rotary.scaling import DEFAULT_BASE

_EMBEDDING = re.compile("Rotary.*Embedding|Ro[pP][eE].*Embedding")
_ROTATES = re.compile("[Rr]otary|(?<![a-z])rope|Ro[pP][eE]")
# Whether a layout reads neighbours, and whether it writes them.
PAIRINGS = {
    "halves": (False, False),
    "neighbours": (True, True),
    "neighbours written as halves": (True, False),
}
# A config rarely says how channels pair up. These architectures are held to the layout that their
# checkpoints were trained in. For any other, the layout is the one that it is seen to have.
_TRAINED_IN = {
    "halves": "falcon gemma gemma2 gemma3_text gemma4_text gpt_neox gpt_oss granite llama mistral "
    "mixtral modernbert olmo2 olmo3 phi phi3 phimoe qwen2 qwen2_vl_text qwen3 qwen3_moe "
    "qwen3_vl_text smollm3 stablelm starcoder2",
    "neighbours": "codegen cohere deepseek_v2 glm4 gptj llama4_text",
}
_POSITIONS = torch.tensor([[[1, 2, 30]], [[7, 1, 4]], [[3, 20, 1]]])  # time, height and width
_APPLIES = re.compile("apply.*(rot|rope)", re.IGNORECASE)
HEADS_FIRST, TOKENS_FIRST, PACKED = "[batch, heads, seq]", "[batch, seq, heads]", "[tokens, heads]"


def settings_of(config: Any, layer_type: str | None) -> tuple[Settings, Layers]:
    """The settings of the layer type that is meant, and those of every layer type."""
    given = config.to_dict() if hasattr(config, "to_dict") else {} if config is None else config
    if not isinstance(given, Mapping):
        raise TypeError(
            "scaling must be a model's config or a dict such as "
            f"{{'rope_type': 'linear', 'factor': 4}}, not {type(config).__name__}."
        )
    if given.get("model_type") and given["model_type"] in _model_types():
        text = json.dumps(given, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
        return _resolved(text, layer_type)
    if isinstance(given.get("text_config"), Mapping):  # transformers may still know that model
        return settings_of(configs.text_config(given), layer_type)
    layers = layer_settings(given)
    return layers[configs.choose_layer_type(layers, layer_type)], layers


@functools.cache
def _model_types() -> Any:
    if absent := packages.missing(["transformers"], "models"):
        raise InputError(
            f"Only transformers knows what a model's config leaves implied. {absent} Or pass just "
            "its rope_scaling and its base."
        )
    return importlib.import_module("transformers").CONFIG_MAPPING


@functools.lru_cache(maxsize=64)
def _resolved(text: str, layer_type: str | None) -> tuple[Settings, Layers]:
    config = read_config(json.loads(text)).get_text_config()
    layers = layer_settings(config)
    if pairing := trained_in(config):
        known = {"rope_interleave": PAIRINGS[pairing][0]}
        layers = {name: known | own for name, own in layers.items()}
    chosen = configs.choose_layer_type(layers, layer_type)
    found = _confirmed(config, chosen, layers[chosen])
    return found, {name: found if own == layers[chosen] else own for name, own in layers.items()}


def trained_in(config: Any) -> str | None:
    """The key of PAIRINGS for an architecture whose layout is known."""
    if config.model_type == "deepseek_v3":
        return "neighbours written as halves" if config.rope_interleave else "halves"
    return next((k for k, kinds in _TRAINED_IN.items() if config.model_type in kinds.split()), None)


def _confirmed(config: Any, layer_type: str | None, settings: Settings) -> Settings:
    """The settings with M-RoPE, width and pairs as in the model's code, if they give its tables."""
    module = _modeling_module(config)
    if settings.get("rope_theta") is None:
        classes = [kind for _, kind in inspect.getmembers(module, inspect.isclass)]
        methods = [name for c in classes if inspect.getmodule(c) is module for name in vars(c)]
        if not any(map(_ROTATES.search, dir(module) + methods)):  # RoFormer's is a method
            raise InputError(f"transformers applies no RoPE in {config.model_type}.")
        return {"rope_interleave": None} | settings
    rule, found = configs.read_scaling(settings), list(_own_tables(module, config, layer_type))
    arrangements = rule.mrope_interleaved, not rule.mrope_interleaved
    # Beside a text model with M-RoPE, a plain embedding is some other part's.
    for sections, positions, theirs, layer in [own for own in found if own[0]] or found:
        # A model may have each column twice, in two halves or side by side.
        readings = theirs, theirs.chunk(2, -1)[0], theirs[..., ::2]
        for columns, interleaved in itertools.product(readings, arrangements):
            own = {"mrope_section": sections, "mrope_interleaved": interleaved}
            guess, width = replace(rule, **own), 2 * columns.shape[-1]
            if guess.misfit(width):
                continue
            ours = torch.complex(*guess.tables(positions.double(), width))
            if ours.shape == columns.shape and (ours - columns).abs().max() < 2e-5:
                if rule.rotated_width(width) < width == _head_dim(config.to_dict()):
                    settings = settings | {"partial_rotary_factor": 1.0, "rotary_dim": None}
                if "rope_interleave" not in settings:
                    seen = _reads_neighbours(module, layer, positions, ours)
                    settings = settings | {"rope_interleave": seen}
                return settings | own if sections else settings
    raise InputError(
        f"transformers has no rotary embedding for {config.model_type} whose tables are those that "
        "its config describes. To go by the config alone, pass just its rope_parameters."
    )


def _reads_neighbours(module: Any, layer: "Layer", positions: Tensor, turns: Tensor) -> bool | None:
    """How the functions that apply these turns pair channels, or None if that cannot be seen."""

    def pairs(x: Tensor, neighbours: bool) -> Tensor:
        return torch.complex(*((x[..., ::2], x[..., 1::2]) if neighbours else x.chunk(2, -1)))

    width, found = 2 * turns.shape[-1], set()
    x = torch.arange(6 * width, dtype=torch.float32, device="cpu").cos().view(1, 3, 2, width)
    names = [name for name in filter(_APPLIES.search, dir(module)) if "vision" not in name]
    for name, axes in itertools.product(names, (HEADS_FIRST, TOKENS_FIRST)):
        with contextlib.suppress(Exception):  # it takes other axes, or other tables
            applying = replace(layer, applier=getattr(module, name))
            y = applying.function(layer.embedding, axes, width)(x, positions)
            for reads, writes in PAIRINGS.values():
                if (pairs(x, reads) * turns[:, :, None] - pairs(y, writes)).abs().max() < 1e-3:
                    found.add(reads)
    return found.pop() if len(found) == 1 else None


def _head_dim(given: Settings) -> Any:
    heads = given.get("num_attention_heads") or 1
    return given.get("head_dim") or given.get("hidden_size", 0) // heads


def _modeling_module(config: Any) -> Any:
    import transformers

    model = transformers.MODEL_MAPPING.get(type(config), None)
    beside_it = type(config).__module__.replace(".configuration", ".modeling")
    path = model.__module__ if isinstance(model, type) else beside_it
    return importlib.import_module(path) if importlib.util.find_spec(path) else None


def _own_tables(module: Any, config: Any, layer_type: str | None) -> Iterator[tuple[Any, ...]]:
    """For each embedding that takes this config: M-RoPE sections, positions, cos + i sin, Layer."""
    for name in filter(_EMBEDDING.search, dir(module)):
        try:
            with torch.device("cpu"):
                embedding = getattr(module, name)(copy.deepcopy(config))
            sections = getattr(embedding, "mrope_section", None) or ()
            sections = tuple(sections[layer_type] if isinstance(sections, dict) else sections)
            positions = _POSITIONS if sections else _POSITIONS[0]
            options = {"layer_type": layer_type} if layer_type else {}
            tables = embedding(positions.float(), positions, **options)
        except Exception:  # it belongs to another part of the model, such as the vision tower
            continue
        turns = torch.complex(*tables) if isinstance(tables, tuple) else tables
        yield sections, positions, turns, Layer(name, embedding, config, layer_type, "", None)


@dataclass(frozen=True)
class Layer:
    """One kind of rotary layer: the module that makes its tables, and what applies them."""

    path: str
    embedding: nn.Module
    config: Any
    layer_type: str | None
    applier_name: str
    applier: Callable[..., Any] | None

    def head_dim(self) -> int:
        config = self.config
        if self.layer_type in (getattr(config, "layer_types", None) or ()):
            config = getattr(config, "per_layer_config", {self.layer_type: config})[self.layer_type]
        own = getattr(config, "qk_rope_head_dim", None) or getattr(config, "head_dim", None)
        width = getattr(config, "embed_dim", None) or config.hidden_size
        return int(own or width // config.num_attention_heads)

    def heads(self) -> tuple[int, int]:
        """Of q and of k."""
        queries = getattr(self.config, "num_attention_heads", None) or 2
        return queries, getattr(self.config, "num_key_value_heads", None) or queries

    def settings(self) -> Settings:
        settings = layer_settings(self.config)[self.layer_type]
        if settings.get("rope_type") == "axial":
            return settings | {"mrope_section": [self.head_dim() // 4] * 2}
        if settings["rope_theta"] is None and self.config.model_type in ("gptj", "codegen"):
            settings["rope_theta"] = DEFAULT_BASE  # the one that they were trained with
        if getattr(self.config, "qk_rope_head_dim", None):  # this part of a head turns whole
            settings = settings | {"rotary_dim": self.head_dim()}
        if sections := getattr(self.embedding, "mrope_section", None):  # the module's default
            return {"mrope_section": sections} | settings
        return settings

    def as_built(self) -> nn.Module:
        """A new embedding from the config, as it is before any cast or edit."""
        with torch.device("cpu"):
            return type(self.embedding)(copy.deepcopy(self.config))

    def as_it_is(self) -> nn.Module:
        """A copy of the embedding. One with no values is built again, and cast as it was."""
        without_values = [buffer for buffer in self.embedding.buffers() if buffer.is_meta]
        if without_values:
            return self.as_built().to(without_values[0].dtype)
        return copy.deepcopy(self.embedding)

    def function(
        self, embedding: nn.Module, axes: str, width: int
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """`fn(x, positions)`, where x holds the heads of q and then those of k.

        The applier gets the first `width` channels of each, with these `axes`.
        """
        assert self.applier
        applier, options = self.applier, {"layer_type": self.layer_type} if self.layer_type else {}
        signature = inspect.signature(getattr(applier, "forward", applier))
        required = sum(p.default is p.empty for p in signature.parameters.values())

        def rope(x: Tensor, positions: Tensor) -> Tensor:
            q, k = (part[..., :width].clone() for part in split_heads(x, self.heads()))
            if axes == PACKED:
                q, k, positions = q.flatten(0, 1), k.flatten(0, 1), positions.flatten(1).T
            elif axes == HEADS_FIRST:
                q, k = q.transpose(1, 2), k.transpose(1, 2)
            tables = embedding(q, positions, **options)
            tables = tables if isinstance(tables, tuple) else (tables,)
            if required - len(tables) == 1:
                q, k = applier(q, *tables), applier(k, *tables)
            else:
                q, k = applier(q, k, *tables)
            if axes == PACKED:
                q, k = q.unflatten(0, x.shape[:2]), k.unflatten(0, x.shape[:2])
            elif axes == HEADS_FIRST:
                q, k = q.transpose(1, 2), k.transpose(1, 2)
            return torch.cat([torch.cat([q, k], 2), x[..., width:]], -1)

        return rope


def split_heads(x: Tensor, heads: tuple[int, int]) -> tuple[Tensor, ...]:
    """q and k, from an x that holds these `heads` of each, or else one of each."""
    return x.split_with_sizes(heads if x.shape[2] == sum(heads) else (1, 1), 2)


def find_layers(model: nn.Module) -> list[Layer]:
    """Each kind of rotary layer once. Copies in several blocks count as one while they agree."""
    layers: list[Layer] = []
    for path, embedding in model.named_modules():
        if not _EMBEDDING.search(type(embedding).__name__):
            continue
        parts = path.split(".")
        lineage = [model.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1)]
        config = next(module.config for module in lineage if hasattr(module, "config"))
        if any(_alike(layer, embedding, config) for layer in layers):
            continue
        by_type = getattr(embedding, "rope_type", None)
        appliers = dict(_appliers(lineage[1], config)) or {"": None}
        for layer_type in by_type if isinstance(by_type, dict) else [None]:
            layers += [Layer(path, embedding, config, layer_type, *one) for one in appliers.items()]
    return layers


def _alike(layer: Layer, embedding: nn.Module, config: Any) -> bool:
    if type(layer.embedding) is not type(embedding) or layer.config is not config:
        return False
    return all(
        ours.dtype == theirs.dtype
        and (ours.is_meta or theirs.is_meta or torch.equal(ours.cpu(), theirs.cpu()))
        for ours, theirs in zip(layer.embedding.buffers(), embedding.buffers(), strict=False)
    )


def _appliers(owner: nn.Module, config: Any) -> Iterator[tuple[str, Callable[..., Any] | None]]:
    """The functions that the modules under `owner` call to rotate, as they are now, if patched."""
    for forward in dict.fromkeys(inspect.unwrap(type(m).forward) for m in owner.modules()):
        named = forward.__code__.co_names if inspect.isfunction(forward) else ()
        names = [name for name in named if _APPLIES.search(name) and name in forward.__globals__]
        if "rope_interleave" in named:  # DeepSeek's attention has a function for each layout
            names = [name for name in names if ("interleave" in name) == config.rope_interleave]
        for name in names:
            yield name, forward.__globals__[name]


def read_config(model: Any) -> Any:
    import transformers

    config = getattr(model, "config", None) if isinstance(model, nn.Module) else model
    if isinstance(config, transformers.PretrainedConfig):
        return config
    if not isinstance(model, str | os.PathLike | Mapping):
        raise TypeError(
            f"model must be a transformers model, config or name, not {type(model).__name__}. "
            "For a function of your own, use rotary.diagnose."
        )
    try:
        if isinstance(model, Mapping):
            return transformers.AutoConfig.for_model(**copy.deepcopy(dict(model)))
        if model in transformers.CONFIG_MAPPING and not Path(model).exists():
            return transformers.AutoConfig.for_model(model)
        return transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # the hub's client raises its HTTP library's own errors
        if isinstance(model, Mapping):
            raise InputError(f"transformers cannot read this config: {one_line(error)}") from None
        raise InputError(
            f"No config could be read from {str(model)!r} ({one_line(error)}). Give a model_type, "
            "a folder, or a name on the hub. If the model has code of its own, load it and pass it."
        ) from None


def without_weights(config: Any) -> nn.Module:
    import transformers

    with torch.device("meta"):
        model: nn.Module = transformers.AutoModel.from_config(
            copy.deepcopy(config), trust_remote_code=False, dtype=torch.float32
        )
    return model
