"""`cos_sin` of every architecture's config, beside the tables that the model itself makes.

Each model is built without weights to find its rotary module. Its config is given as an object,
and as the dict of a `config.json` that leaves every default out.
"""

import collections
import copy
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from explore.topics import rotary

TEXT = torch.tensor([[0, 1, 2, 3, 5, 8, 13, 21, 400, 1000]])
IMAGE = torch.stack([TEXT, TEXT.flip(1), TEXT.roll(3, 1)])


def rotary_modules(config: Any) -> list[torch.nn.Module]:
    """A new copy of the rotary module that reads the text config, or else of another, if any."""
    package = sys.modules[type(config).__module__.rpartition(".")[0]]
    builders = [transformers.AutoModel.from_config] + [
        getattr(package, name)
        for name in dir(package)
        if re.search("(?<!PreTrained)Model$|For[A-Z]", name) and not name.startswith("_")
    ]
    for build in builders:
        if getattr(build, "config_class", type(config)) is not type(config):
            continue
        try:
            with torch.device("meta"):
                model = build(copy.deepcopy(config))
        except Exception:
            continue
        found = [
            m for m in model.modules() if re.search("Ro(tary|[pP][eE]).*Emb", type(m).__name__)
        ]
        text = model.config.get_text_config()
        found.sort(key=lambda m: getattr(m, "config", None) is not text)
        return [type(m)(m.config) if hasattr(m, "config") else m for m in found[:1]]
    return []


def own_tables(module: Any, layer_type: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions, and cos + i sin with a column for each pair."""
    options = {"layer_type": layer_type} if layer_type else {}
    positions = IMAGE if getattr(module, "mrope_section", None) else TEXT
    tables = module(torch.ones(1), positions, **options)
    turns = tables if isinstance(tables, torch.Tensor) else torch.complex(*tables)
    for first, second in (turns.chunk(2, -1), (turns[..., ::2], turns[..., 1::2])):
        if torch.equal(first, second):
            return positions, first
    return positions, turns


def outcomes(module: Any, form: Any) -> Iterator[str]:
    by_type = getattr(module, "rope_type", None)
    for layer_type in by_type if isinstance(by_type, dict) else [None]:
        try:
            positions, theirs = own_tables(module, layer_type)
        except Exception:  # it takes no token positions, so any tables for those would be wrong
            positions, theirs = TEXT, torch.full((1, 1, 32), torch.nan + 0j)
        try:
            ours = rotary.cos_sin(
                positions, 2 * theirs.shape[-1], scaling=form, layer_type=layer_type
            )
        except ValueError:
            yield "refused"
            continue
        is_equal = (
            ours[0].shape == theirs.shape and (torch.complex(*ours) - theirs).abs().max() < 1e-3
        )
        yield "equal" if is_equal else "DIFFERENT"


def has_rope(kind: Any) -> bool:
    configs = [kind, *(sub for sub in kind.sub_configs.values() if inspect.isclass(sub))]
    is_open = transformers.AutoConfig in configs  # it holds another architecture
    return is_open or any(re.search("rope_|rotary", inspect.getsource(c)) for c in configs)


warnings.simplefilter("ignore")
transformers.logging.set_verbosity(transformers.logging.CRITICAL)
counts: dict[str, dict[str, list[str]]] = collections.defaultdict(
    lambda: collections.defaultdict(list)
)
for model_type in sys.argv[1:] or transformers.CONFIG_MAPPING.keys():
    try:
        kind = transformers.CONFIG_MAPPING[model_type]
        modules = rotary_modules(config := kind()) if has_rope(kind) else []
    except Exception:  # it has no default config, or needs a package that is not installed
        continue
    for module in modules:
        for name, form in {"object": config, "config.json": {"model_type": model_type}}.items():
            worst = min(outcomes(module, form), key=["DIFFERENT", "refused", "equal"].index)
            counts[name][worst].append(model_type)

print(f"Architectures with a rotary module in transformers {transformers.__version__}")
for name, by_outcome in counts.items():
    different = by_outcome["DIFFERENT"]
    print(
        f"as {name:<12}{len(by_outcome['equal']):>4} equal, {len(by_outcome['refused'])} refused, "
        f"{len(different)} different  target none: {'MISSED' if different else 'met'}",
        *different,
    )
print("refused:", *counts["object"]["refused"])
