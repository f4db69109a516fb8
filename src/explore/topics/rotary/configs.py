"""Reading RoPE's settings from a config. A key that is not understood is refused."""

import dataclasses
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

from explore import validate
from explore.errors import InputError, nearest, one_of
from explore.topics.rotary.scaling import LONGEST, ORIGINAL, RULES, Scaling
from explore.words import listed

_FIELDS = [field.name for field in dataclasses.fields(Scaling)]
_FLAGS = ("truncate", "mrope_interleaved", "rope_interleave")
_KEYS = [*_FIELDS, "type", "mscale", "mscale_all_dim"]
_SOME_LAYERS = ("no_rope_layers", "no_rope_layer_interval")  # these say which layers have none
_WITHOUT_EFFECT = (
    *_SOME_LAYERS,
    "finetuned",
    "llama_4_scaling_beta",  # it scales queries, after RoPE
    "qk_rope_head_dim",  # the caller gives the width
    "compress_rope_theta",  # transformers copies it into a layer type's rope_theta
)
# At the top level of a model's config, the keys that are about RoPE.
_ABOUT_ROPE = re.compile("(?<!p)rope|rotary|ntk|yarn|theta|mscale|max_position_embeddings")
_WIDTHS = ("hidden_size", "head_dim")  # any other key beside RoPE's makes it a whole model's config
# Keys by which a model switches its RoPE off, each with the values that leave it on.
_SWITCHES = {
    "alibi": (False, None),
    "use_alibi": (False, None),
    "position_embedding_type": ("rope", "rotary"),
    "position_embeddings_type": ("rope", "rotary"),
}
_CONTAINERS = ("rope_scaling", "rope_parameters")
_SYNONYMS = {"rope_interleaved": "rope_interleave", "n_positions": LONGEST}

Settings = dict[str, Any]
Layers = dict[str | None, Settings]


def layer_settings(config: Any) -> Layers:
    """The keys that bear on RoPE for each layer type, or under None if all layers are alike.

    `config` is a dict, or an object of transformers, which has its defaults filled in.
    """
    given = config if isinstance(config, Mapping) else config.to_dict()
    if not given.keys() & {*_CONTAINERS, "model_type", "hidden_size"}:
        return _by_layer_type(given)
    # An object has only the switches of its class. ModernBERT's files hold one that nothing reads.
    switches = [key for key in _SWITCHES if given is config or hasattr(type(config), key)]
    off = [key for key in switches if key in given and given[key] not in _SWITCHES[key]]
    if not any(given.get("no_rope_layers") or [1]):  # despite its name, 1 is a layer with RoPE
        off.append("no_rope_layers")
    if off:
        raise InputError(f"This model applies no RoPE, since its {off[0]} is {given[off[0]]!r}.")
    shared = {
        name: value
        for key, value in given.items()
        if _ABOUT_ROPE.search(name := _SYNONYMS.get(key, str(key)))
        if name not in _CONTAINERS and value is not None
    }
    inner = given.get("rope_parameters") or given.get("rope_scaling") or {}
    _require_agreement("its scaling", inner, given.get("rope_scaling") or None)
    if not inner and "rope_theta" not in shared:
        for key, part in given.items():
            if isinstance(part, Mapping) and any(_ABOUT_ROPE.search(str(name)) for name in part):
                raise InputError(f"This config has no base of its own. Pass its {key!r}.")
    if any(key not in _WIDTHS and not _ABOUT_ROPE.search(str(key)) for key in given):
        shared.setdefault("rope_theta", None)  # no default may stand in for a model's own base
    layers = _by_layer_type(inner)
    if None in layers and given is config:  # in an object, transformers has settled which one wins
        _require_agreement("rope_theta", given.get("rope_theta"), layers[None].get("rope_theta"))
    if None in layers and ORIGINAL in shared:  # Phi-3 keeps it at the top level, and there it wins
        layers[None].pop(ORIGINAL, None)
    return {layer_type: shared | own for layer_type, own in layers.items()}


def text_config(given: Mapping[str, Any]) -> Settings:
    """The language model's part of a config, with what the outer part says of RoPE."""
    inner = {"model_type": None, **given["text_config"]}  # a whole model's, named or not
    for key in ("rope_theta", *_CONTAINERS):
        _require_agreement(key, given.get(key), inner.get(key))
        if given.get(key):
            inner[key] = given[key]
    return inner


def _require_agreement(what: str, one: Any, other: Any) -> None:
    if one is not None and other is not None and one != other:
        raise InputError(f"This config gives {what} twice, as {one!r} and {other!r}. Keep one.")


def _by_layer_type(parameters: Any) -> Layers:
    if not isinstance(parameters, Mapping):
        raise TypeError(f"rope_scaling must be a dict, not {parameters!r}.")
    given = {key: value for key, value in parameters.items() if value is not None}
    if given and all(isinstance(own, Mapping) for own in given.values()):
        return {name: _by_layer_type(own)[None] for name, own in given.items()}
    if "mrope_section" in given and "interleaved" in given:  # Qwen3-Omni's name for it
        given.setdefault("mrope_interleaved", given.pop("interleaved"))
    return {None: given}


def choose_layer_type(layers: Layers, layer_type: str | None) -> str | None:
    """The key of `layers` that the caller means."""
    first = next(iter(layers))
    if layer_type is None:
        if any(own != layers[first] for own in layers.values()):
            raise InputError(
                f"This config has one RoPE for each of {', '.join(map(str, layers))}. "
                f"Choose one, as in layer_type={first!r}."
            )
        return first
    # Only a model's code says which layers go without: by type in Cohere 2, by number in SmolLM3.
    if first is None or layers[first].keys() & _SOME_LAYERS:
        raise InputError(
            f"This config does not give the {layer_type} layers a RoPE of their own, and some may "
            "apply none. For the layers that have one, leave layer_type out."
        )
    one_of("layer_type", layer_type, layers)
    return layer_type


def read_scaling(settings: Settings, base: float | None = None) -> Scaling:
    """Validate one layer type's settings."""
    kind = _rope_type(settings)
    if "type" in settings and "rope_type" in settings:
        older = _rope_type(settings | {"rope_type": settings["type"]})
        if older not in (kind, "default"):
            raise InputError(f"The scaling's type is {older!r}, but its rope_type is {kind!r}.")
    values: Settings = {}
    for key, value in settings.items():
        if key in ("rope_type", "type", *_WITHOUT_EFFECT) or value is None:
            continue
        if key not in _KEYS:
            raise InputError(
                f"The config's {key!r} is not known, and may change the rotation."
                f"{nearest(str(key), _KEYS)} If it does not, leave it out."
            )
        # To transformers, these are unset when zero.
        if key not in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim") or value != 0:
            values[key] = _validated(key, value)
    if base is not None and values.setdefault("rope_theta", _positive("base", base)) != base:
        theta = values["rope_theta"]
        raise ValueError(f"base is {base:g}, but the config's rope_theta is {theta:g}. Give one.")
    if "rope_theta" in settings and "rope_theta" not in values:
        raise InputError("This model's config has no rope_theta. Pass the base that its code uses.")
    if LONGEST in values:
        values.setdefault(ORIGINAL, values[LONGEST])
        if kind in ("yarn", "longrope"):
            values.setdefault("factor", values[LONGEST] / values[ORIGINAL])
    _require_complete(kind, values)
    values["attention_factor"] = _attention_factor(kind, values)
    return Scaling(kind, **{key: value for key, value in values.items() if key in _FIELDS})


def _rope_type(settings: Settings) -> str:
    known = f"Known: {', '.join(RULES)}."
    kind = settings.get("rope_type", settings.get("type"))
    if kind is None and "factor" in settings:
        raise ValueError(f"The scaling has a factor but no rope_type. {known}")
    if kind == "mrope" and "mrope_section" not in settings:
        raise ValueError("rope_type 'mrope' needs 'mrope_section'.")
    kind = {"None": "default", "mrope": "default", "su": "longrope"}.get(str(kind), str(kind))
    if kind == "yarn" and "long_factor" in settings:  # early Phi-3 configs call LongRoPE this
        return "longrope"
    if kind not in RULES:
        raise ValueError(f"rope_type {kind!r} is not supported.{nearest(kind, RULES)} {known}")
    return kind


def _validated(key: str, value: Any) -> Any:
    if key in _FLAGS:
        if not isinstance(value, bool):
            raise TypeError(f"{key} must be True or False, not {value!r}.")
        return value
    if key not in ("short_factor", "long_factor", "mrope_section"):
        return _positive(key, value)
    numbers_given = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(numbers_given, list | tuple) or not numbers_given:
        raise TypeError(f"{key} must be a list of numbers, not {value!r}.")
    if key == "mrope_section":
        return tuple(validate.whole_number(f"Each of {key}", n, 0, 4096) for n in numbers_given)
    return tuple(_positive(f"Each of {key}", number) for number in numbers_given)


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value!r}.")
    return float(value)


def _require_complete(kind: str, values: Settings) -> None:
    _, needs = RULES[kind]
    if kind == "longrope" and not values.keys() & {"attention_factor", "long_mscale"}:
        needs = [*needs, "factor"]
    if absent := [repr(key) for key in needs if key not in values]:
        raise ValueError(
            f"rope_type {kind!r} is not supported with these keys alone: it needs "
            f"{listed(absent)}. Add what is missing, or pass the model's whole config."
        )
    if kind == "yarn" and values.get("rope_theta") == 1:
        raise ValueError("yarn scaling needs a base other than 1.")
    if kind == "longrope" and values[ORIGINAL] <= 1:
        raise ValueError(f"longrope scaling needs an {ORIGINAL} above 1.")
    if kind == "llama3" and values["high_freq_factor"] < values["low_freq_factor"]:
        raise ValueError("high_freq_factor must be at least low_freq_factor.")


def _attention_factor(kind: str, values: Settings) -> float:
    if kind not in ("yarn", "longrope"):
        return 1.0
    if "attention_factor" in values:
        return float(values["attention_factor"])
    log_factor = math.log(max(values.get("factor", 1), 1))
    if kind == "longrope":
        return math.sqrt(1 + log_factor / math.log(values[ORIGINAL]))
    if "mscale" in values and "mscale_all_dim" in values:
        over, under = (1 + 0.1 * values[key] * log_factor for key in ("mscale", "mscale_all_dim"))
        return float(over / under)
    return 1 + 0.1 * log_factor
