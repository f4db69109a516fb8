"""What transformers makes of a model's config: its defaults, and what only its code says.

This relies on transformers keeping a model's `...RotaryEmbedding` in the module beside its config,
as seen in 5.27.
"""

import copy
import functools
import importlib.util
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from explore import packages
from explore.errors import InputError, one_line
from explore.topics.rotary.configs import (
    Layers,
    Settings,
    choose_layer_type,
    layer_settings,
    read_scaling,
    text_config,
)

EMBEDDING = re.compile("Rotary.*Embedding|Ro[pP][eE].*Embedding")
# A config rarely says how channels pair up. These architectures were trained with neighbours.
PAIR_NEIGHBOURS = "codegen cohere deepseek_v2 glm4 gptj llama4_text"
_POSITIONS = torch.tensor([[[1, 2, 30]], [[7, 1, 4]], [[3, 20, 1]]])  # time, height and width


def settings_of(config: Any, layer_type: str | None) -> tuple[Settings, Layers]:
    """The settings of the layer type that is meant, and those of every layer type."""
    given = config.to_dict() if hasattr(config, "to_dict") else config
    if isinstance(given, Mapping) and given.get("model_type"):
        return _resolved(json.dumps(given, default=_as_json), layer_type)
    return _as_written(given, layer_type)


def _as_written(given: Any, layer_type: str | None) -> tuple[Settings, Layers]:
    """For a config that transformers does not know, although it may know its language model."""
    if isinstance(given, Mapping) and "model_type" in (given.get("text_config") or ()):
        return settings_of(text_config(given), layer_type)
    layers = layer_settings(given)
    return layers[choose_layer_type(layers, layer_type, (given or {}).get("layer_types"))], layers


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


@functools.lru_cache(maxsize=64)
def _resolved(text: str, layer_type: str | None) -> tuple[Settings, Layers]:
    if absent := packages.missing(["transformers"], "models"):
        raise InputError(
            f"Only transformers knows what a model's config leaves implied. {absent} Or pass just "
            "its rope_scaling and its base."
        )
    import transformers

    given = json.loads(text)
    if given["model_type"] not in transformers.CONFIG_MAPPING:  # it has code of its own
        return _as_written(given, layer_type)
    try:
        config = transformers.AutoConfig.for_model(**given).get_text_config()
    except Exception as error:  # its validators raise errors of their own
        raise InputError(f"transformers cannot read this config: {one_line(error)}") from None
    layers = layer_settings(config)
    if config.model_type in PAIR_NEIGHBOURS.split():
        layers = {name: {"rope_interleave": True} | own for name, own in layers.items()}
    chosen = choose_layer_type(layers, layer_type, getattr(config, "layer_types", None))
    layers[chosen] = _confirmed(config, chosen, layers[chosen])
    return layers[chosen], layers


def _confirmed(config: Any, layer_type: str | None, settings: Settings) -> Settings:
    """The settings with M-RoPE and the width as in the model's code, if they give its tables."""
    if settings.get("rope_theta") is None:
        return settings
    rule = read_scaling(settings)
    found = list(_own_tables(config, layer_type))
    # Beside a text model with M-RoPE, a plain embedding is some other part's.
    for sections, positions, theirs in [own for own in found if own[0]] or found:
        # A model may have each column twice, in two halves or side by side.
        for columns in (theirs, theirs.chunk(2, -1)[0], theirs[..., ::2]):
            for interleaved in (rule.mrope_interleaved, not rule.mrope_interleaved):
                own = {"mrope_section": sections, "mrope_interleaved": interleaved}
                guess, width = replace(rule, **own), 2 * columns.shape[-1]
                if not guess.misfit(width):
                    ours = torch.complex(*guess.tables(positions.double(), width))
                    if ours.shape == columns.shape and (ours - columns).abs().max() < 2e-5:
                        if rule.rotated_width(width) < width == _head_dim(config.to_dict()):
                            settings = settings | {"partial_rotary_factor": 1.0, "rotary_dim": None}
                        return settings | own if sections else settings
    raise InputError(
        f"transformers has no rotary embedding for {config.model_type} whose tables are those that "
        "its config describes. To go by the config alone, pass just its rope_parameters."
    )


def _head_dim(given: Settings) -> Any:
    heads = given.get("num_attention_heads") or 1
    return given.get("head_dim") or given.get("hidden_size", 0) // heads


def _own_tables(config: Any, layer_type: str | None) -> Iterator[tuple[Any, Any, Any]]:
    """For each embedding that takes this config: its M-RoPE sections, positions and cos + i sin."""
    import transformers

    model = transformers.MODEL_MAPPING.get(type(config), None)
    beside_it = type(config).__module__.replace(".configuration", ".modeling")
    path = model.__module__ if isinstance(model, type) else beside_it
    module = importlib.import_module(path) if importlib.util.find_spec(path) else None
    for name in filter(EMBEDDING.search, dir(module)):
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
        yield sections, positions, torch.complex(*tables) if isinstance(tables, tuple) else tables
