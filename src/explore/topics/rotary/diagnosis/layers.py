"""Finding the rotary layers of a transformers model, and calling each as `fn(x, positions)`.

This relies on how transformers names and shapes things, as seen in 5.17 and 5.27. A module called
`...RotaryEmbedding` makes the tables, and attention passes them to a function with a name such as
`apply_rotary_pos_emb`.
"""

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from explore.topics.rotary.architectures import EMBEDDING
from explore.topics.rotary.configs import Settings, layer_settings
from explore.topics.rotary.diagnosis.probes import split_heads
from explore.topics.rotary.scaling import DEFAULT_BASE

_APPLIES = re.compile("apply.*(rot|rope)", re.IGNORECASE)
HEADS_FIRST, TOKENS_FIRST, PACKED = "[batch, heads, seq]", "[batch, seq, heads]", "[tokens, heads]"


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


def find_layers(model: nn.Module) -> list[Layer]:
    """Each kind of rotary layer once. Copies in several blocks count as one while they agree."""
    layers: list[Layer] = []
    for path, embedding in model.named_modules():
        if not EMBEDDING.search(type(embedding).__name__):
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
