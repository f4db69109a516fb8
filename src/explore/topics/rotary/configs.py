"""Reading RoPE's settings from a Hugging Face config, in each of the forms that they come in."""

import dataclasses
import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

from explore import validate
from explore.errors import InputError, nearest, one_of
from explore.topics.rotary.scaling import LONGEST, ORIGINAL, RULES, Scaling
from explore.words import listed

FULL, SLIDING = "full_attention", "sliding_attention"
_FIELDS = [field.name for field in dataclasses.fields(Scaling)]
_FLAGS = ("truncate", "mrope_interleaved", "rope_interleave")
_WITHOUT_EFFECT = ("finetuned", "llama_4_scaling_beta")  # the second scales queries, after RoPE
_KEYS = [*_FIELDS, "type", "mscale", "mscale_all_dim", *_WITHOUT_EFFECT]
# Keys that change the rotation in some implementation, each with the value at which it does not.
_UNSUPPORTED = {
    "alpha": 1,
    "attn_factor": 1,
    "extrapolation_factor": 1,
    "rope_ratio": 1,
    "rotary_scaling_factor": 1,
    "rotary_emb_scale_base": 0,
    "use_dynamic_ntk": False,
    "apply_yarn_scaling": True,
    "xdrope_section": None,
    "layer_rope_theta": None,
    "partial_rotary_factors": None,
}
# What the top level of a model's config calls each setting. An earlier name wins.
_TOP_LEVEL = {
    "rope_theta": ("rope_theta", "rotary_emb_base", "rotary_embedding_base", "global_rope_theta"),
    "partial_rotary_factor": (
        "partial_rotary_factor",
        "rotary_pct",
        "rope_pct",
        "rotary_emb_fraction",
    ),
    "rotary_dim": ("rotary_dim",),
    "rope_interleave": ("rope_interleave", "rope_interleaved", "rotary_emb_interleaved"),
    LONGEST: (LONGEST, "n_positions"),
}
_SLIDING_BASES = ("rope_local_base_freq", "local_rope_theta", "swa_rope_theta")
_MODEL_KEYS = {"rope_scaling", "rope_parameters", "model_type", "hidden_size", "n_positions"}

Settings = dict[str, Any]


def layer_settings(config: Any) -> dict[str | None, Settings]:
    """The keys that bear on RoPE for each layer type, or under None if all layers are alike."""
    given = _as_dict(config)
    if not {*_MODEL_KEYS, *_SLIDING_BASES} & given.keys():
        return _by_layer_type(given)
    shared = {
        key: value for key, value in given.items() if _UNSUPPORTED.get(key, value) != value
    } | {
        key: given[name]
        for key, names in _TOP_LEVEL.items()
        for name in reversed(names)
        if given.get(name) is not None
    }
    inner = _by_layer_type(_as_dict(given.get("rope_scaling") or given.get("rope_parameters")))
    if None not in inner:
        return {layer_type: shared | own for layer_type, own in inner.items()}
    # Phi-3 keeps the original length at the top level, and there it wins.
    settings = shared | inner[None] | {key: given[key] for key in [ORIGINAL] if key in given}
    for name in _SLIDING_BASES:
        if name in given:  # ModernBERT scales both kinds of layer, and Gemma 3 only the full ones
            sliding = settings if name == "local_rope_theta" else shared
            return {FULL: settings, SLIDING: sliding | {"rope_theta": given[name]}}
    return {None: settings}


def choose_layer_type(config: Any, layer_type: str | None, base: float | None) -> str | None:
    """The key of `layer_settings` that the caller means."""
    given, layers = _as_dict(config), layer_settings(config)
    if layer_type is not None:
        if None not in layers:
            one_of("layer_type", layer_type, layers)
            return layer_type
        one_of("layer_type", layer_type, dict.fromkeys(given.get("layer_types", [FULL])))
    if len(layers) == 1:
        return next(iter(layers))
    with_base = [name for name, own in layers.items() if base and own.get("rope_theta") == base]
    if len(with_base) == 1:
        return with_base[0]
    if given.keys() & _SLIDING_BASES:  # in the flat form, the usual keys describe these layers
        return FULL
    raise InputError(
        f"This config has one RoPE for each of {', '.join(map(str, layers))}. "
        f"Choose one, as in layer_type={next(iter(layers))!r}."
    )


def read_scaling(settings: Settings, base: float | None, *, strict: bool) -> Scaling:
    """Validate one layer type's settings. A key that is not known is an error if `strict`."""
    kind = _rope_type(settings)
    if strict and "type" in settings and "rope_type" in settings:
        older = _rope_type(settings | {"rope_type": settings["type"]})
        if older not in (kind, "default"):
            raise InputError(f"The scaling's type is {older!r}, but its rope_type is {kind!r}.")
    values: Settings = {}
    for key, value in settings.items():
        if key not in _KEYS:
            _report_unknown(key, value, strict)
        elif key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim") and value == 0:
            pass  # to transformers, these are unset when zero
        elif key not in ("rope_type", "type", *_WITHOUT_EFFECT):
            values[key] = _validated(key, value)
    if base is not None and values.setdefault("rope_theta", _positive("base", base)) != base:
        theta = values["rope_theta"]
        raise ValueError(f"base is {base:g}, but the config's rope_theta is {theta:g}. Give one.")
    if LONGEST in values:
        values.setdefault(ORIGINAL, values[LONGEST])
        if kind in ("yarn", "longrope"):
            values.setdefault("factor", values[LONGEST] / values[ORIGINAL])
    _require_complete(kind, values)
    values["attention_factor"] = _attention_factor(kind, values)
    return Scaling(kind, **{key: value for key, value in values.items() if key in _FIELDS})


def _as_dict(config: Any) -> Settings:
    """The config of the text model, without the keys that are None."""
    if config is None:
        return {}
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise TypeError(
            "scaling must be a model's config or a dict such as "
            f"{{'rope_type': 'linear', 'factor': 4}}, not {type(config).__name__}."
        )
    if isinstance(config.get("text_config"), Mapping):
        return _as_dict(config["text_config"])
    # Even as None, these keys show that it is a whole config and not just its rope_scaling.
    return {key: value for key, value in config.items() if value is not None or key in _MODEL_KEYS}


def _by_layer_type(parameters: Settings) -> dict[str | None, Settings]:
    nested = {name: own for name, own in parameters.items() if isinstance(own, Mapping)}
    if nested:
        return {name: _by_layer_type(_as_dict(own))[None] for name, own in nested.items()}
    if "mrope_section" in parameters and "interleaved" in parameters:  # Qwen3-Omni's name for it
        parameters.setdefault("mrope_interleaved", parameters.pop("interleaved"))
    return {None: parameters}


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


def _report_unknown(key: str, value: Any, strict: bool) -> None:
    suggestion = nearest(str(key), _KEYS)
    if key in _UNSUPPORTED and value != _UNSUPPORTED[key]:
        raise InputError(f"The config's {key!r} changes the rotation, and is not supported.")
    if strict and key not in _UNSUPPORTED:
        raise InputError(
            f"The scaling's {key!r} is not known, and may change the rotation.{suggestion} "
            "If it does not, leave it out."
        )
    warnings.warn(f"The scaling's {key!r} is ignored.{suggestion}", stacklevel=4)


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
    needs = list(RULES[kind].needs)
    if kind == "longrope" and not values.keys() & {"attention_factor", "long_mscale"}:
        needs.append("factor")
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
