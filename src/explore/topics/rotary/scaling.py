"""The frequencies of RoPE, and the rules that stretch them, read from a Hugging Face config."""

import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from explore.errors import nearest

Floats = NDArray[np.float64]
DEFAULT_BASE = 10000.0


@dataclass(frozen=True)
class Scaling:
    """Under the names that configs use. A length of 0 is one that the config does not give."""

    rope_type: str = "default"
    rope_theta: float = DEFAULT_BASE
    factor: float = 1.0
    attention_factor: float = 1.0  # multiplies cos and sin
    max_position_embeddings: float = 0
    original_max_position_embeddings: float = 0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    partial_rotary_factor: float = 1.0  # the share of a head that turns
    rotary_dim: float = 0  # the same as a width, in GPT-J and its like

    def frequencies(self, rotary_dim: int, length: float = 0) -> Floats:
        """Radians a token for each pair. Only `dynamic` depends on the sequence's `length`."""
        plain = self.rope_theta ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
        return _RULES[self.rope_type].stretch(self, plain, length)


def _larger_base(plain: Floats, factor: float) -> Floats:
    """The base times factor^(d/(d-2)): the first pair is kept, and the last slowed by `factor`."""
    return np.asarray(plain / factor ** np.linspace(0, 1, len(plain)))


def _dynamic(s: Scaling, plain: Floats, length: float) -> Floats:
    return _larger_base(plain, 1 + s.factor * max(0, length / s.max_position_embeddings - 1))


def _blend(plain: Floats, factor: float, slowed: Floats) -> Floats:
    share = np.clip(slowed, 0, 1)
    return plain * (1 - share) + plain / factor * share


def _yarn(s: Scaling, plain: Floats, length: float) -> Floats:
    def pair_that_turns(times: float) -> float:
        wavelength = s.original_max_position_embeddings / times
        return len(plain) * math.log(wavelength / math.tau, s.rope_theta)

    first, last = pair_that_turns(s.beta_fast), pair_that_turns(s.beta_slow)
    if s.truncate:
        first, last = math.floor(first), math.ceil(last)
    # The cap counts channels, not pairs. Models were trained with it so.
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    return _blend(
        plain, s.factor, (np.arange(len(plain), dtype=float) - first) / (last - first or 1e-3)
    )


def _llama3(s: Scaling, plain: Floats, length: float) -> Floats:
    turns = s.original_max_position_embeddings * plain / math.tau
    band = s.high_freq_factor - s.low_freq_factor or 1e-300  # Llama 4 has a step
    return _blend(plain, s.factor, (s.high_freq_factor - turns) / band)


@dataclass(frozen=True)
class _Rule:
    stretch: Callable[[Scaling, Floats, float], Floats]
    needs: tuple[str, ...] = ()


_ORIGINAL, _LONGEST = "original_max_position_embeddings", "max_position_embeddings"
_RULES = {
    "default": _Rule(lambda s, plain, _: plain),
    "linear": _Rule(lambda s, plain, _: plain / s.factor, ("factor",)),
    "ntk": _Rule(lambda s, plain, _: _larger_base(plain, s.factor), ("factor",)),
    "dynamic": _Rule(_dynamic, ("factor", _LONGEST)),
    "yarn": _Rule(_yarn, (_ORIGINAL, "factor")),
    "llama3": _Rule(_llama3, ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL)),
}
_FIELDS = [field.name for field in dataclasses.fields(Scaling)]
_KEYS = [*_FIELDS, "type", "mscale", "mscale_all_dim", "finetuned"]
_MODEL_KEYS = {"rope_scaling", "rope_parameters", "model_type", "hidden_size"}


def read_scaling(config: Any, base: float | None) -> Scaling:
    """From a model's config (an object or a dict), its `rope_scaling` or `rope_parameters`."""
    given = entries(config)
    kind = _kind(given)
    for key in [key for key in given if key not in _KEYS]:
        warnings.warn(f"The scaling's {key!r} is ignored.{nearest(str(key), _KEYS)}", stacklevel=3)
    for key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim"):
        if given.get(key) == 0:  # to transformers, these are unset when zero
            del given[key]
    not_numbers = ("rope_type", "type", "truncate", "finetuned")
    values: dict[str, Any] = {
        key: _positive(key, given[key]) for key in given if key in _KEYS and key not in not_numbers
    }
    if base is not None and values.setdefault("rope_theta", _positive("base", base)) != base:
        theta = values["rope_theta"]
        raise ValueError(f"base is {base:g}, but the config's rope_theta is {theta:g}. Give one.")
    if _LONGEST in values:
        values.setdefault(_ORIGINAL, values[_LONGEST])
        if kind == "yarn":
            values.setdefault("factor", values[_LONGEST] / values[_ORIGINAL])
    for key in _RULES[kind].needs:
        if key not in values:
            raise ValueError(
                f"{kind} scaling needs {key!r}. Add it, or pass the model's whole config."
            )
    if not isinstance(truncate := given.get("truncate", True), bool):
        raise TypeError(f"truncate must be True or False, not {truncate!r}.")
    if kind == "yarn" and values.get("rope_theta") == 1:
        raise ValueError("yarn scaling needs a base other than 1.")
    if kind == "llama3" and values["high_freq_factor"] < values["low_freq_factor"]:
        raise ValueError("high_freq_factor must be at least low_freq_factor.")
    values["attention_factor"] = _yarn_attention_factor(values) if kind == "yarn" else 1.0
    return Scaling(kind, truncate=truncate, **{k: v for k, v in values.items() if k in _FIELDS})


def entries(config: Any) -> dict[str, Any]:
    """The keys that bear on RoPE, in one flat dict with no None."""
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
        return entries(config["text_config"])
    present = {key: value for key, value in config.items() if value is not None}
    if not _MODEL_KEYS & config.keys():
        if nested := [key for key, value in present.items() if isinstance(value, Mapping)]:
            raise ValueError(
                f"This config has one RoPE for each of {', '.join(map(str, nested))}. "
                f"Pass one of them, such as rope_parameters[{nested[0]!r}]."
            )
        return present
    outer = {
        "rope_theta": present.get("rope_theta", present.get("rotary_emb_base")),
        "partial_rotary_factor": present.get("partial_rotary_factor", present.get("rotary_pct")),
        "rotary_dim": present.get("rotary_dim"),
        _LONGEST: present.get(_LONGEST),
    }
    inner = entries(present.get("rope_scaling") or present.get("rope_parameters"))
    merged = outer | inner | {_ORIGINAL: present.get(_ORIGINAL, inner.get(_ORIGINAL))}
    return {key: value for key, value in merged.items() if value is not None}


def _kind(given: Mapping[str, Any]) -> str:
    known = f"Known: {', '.join(_RULES)}."
    kind = given.get("rope_type", given.get("type"))
    if kind is None and "factor" in given:
        raise ValueError(f"The scaling has a factor but no rope_type. {known}")
    if kind is not None and str(kind) not in _RULES:
        raise ValueError(
            f"rope_type {kind!r} is not supported.{nearest(str(kind), _RULES)} {known}"
        )
    return str(kind or "default")


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value!r}.")
    return float(value)


def _yarn_attention_factor(values: Mapping[str, float]) -> float:
    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(values["factor"], 1))

    if "attention_factor" in values:
        return values["attention_factor"]
    if "mscale" in values and "mscale_all_dim" in values:
        return sharpening(values["mscale"]) / sharpening(values["mscale_all_dim"])
    return sharpening(1)
