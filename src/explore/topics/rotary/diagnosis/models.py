"""`diagnose_model`: each kind of rotary layer in a transformers model, against its own config."""

import functools
import itertools
import json
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from explore import packages, validate
from explore.cuda.captures import Anywhere
from explore.errors import one_line
from explore.measure.jobs import Job, run_jobs
from explore.measure.reproducers.literals import arguments
from explore.measure.reproducers.scripts import attach
from explore.measure.reproducers.sources import Source
from explore.results import FINDINGS, Case, Result, Results
from explore.running import interrupts
from explore.running.calls import finished
from explore.running.outcomes import NOT_FINISHED
from explore.topics.rotary import architectures
from explore.topics.rotary.architectures import HEADS_FIRST, PACKED, PAIRINGS, TOKENS_FIRST, Layer
from explore.topics.rotary.configs import read_scaling
from explore.topics.rotary.diagnosis import functions
from explore.topics.rotary.diagnosis.explanation import name_the_fault
from explore.topics.rotary.diagnosis.probes import Caller, Probe
from explore.topics.rotary.diagnosis.reference import Rope
from explore.topics.rotary.judging import CallFailedError, read_device, read_dtypes

CHECK = "rotary/model"


@interrupts.scope()
def diagnose_model(
    model: Any,
    *,
    context: int | None = None,
    name: str | None = None,
    device: str = "auto",
    dtypes: Any = functions.USUAL_DTYPES,
    seed: int = 0,
) -> Results:
    """Check each kind of rotary layer in a transformers model against the model's config.

    No weights are loaded, and the model is left as it is. There is one Result for each kind of
    layer and each dtype, with the causes of `diagnose`. A layer that cannot be called is
    `unsupported`.

    Args:
        model: A model, which is checked as it is now, after any cast or patch. Or a config, the
            dict of a `config.json`, a name on the hub, a folder, or a `model_type` such as "llama".
        context: Positions stay below this. The default is the config's length.
        name: What the case key `model` holds. The default is the name given, or the `model_type`.
        device: Where copies of the layers run: "auto", "cuda", "mps" or "cpu".
        dtypes: The dtype of the queries and keys, or several.
        seed: For the data and the positions.
    """
    device, seed, dtypes = read_device(device), validate.seed(seed), read_dtypes(dtypes)
    context = functions.read_context(context)
    name = name or (model if isinstance(model, str) else None)
    whole = Case(CHECK, {"model": name}, f"torch:{device}")
    if absent := packages.missing(["transformers"], "models"):
        return Results([whole.skipped(absent)])
    read = finished("reading the config", [functools.partial(architectures.read_config, model)])
    if not read:
        return Results([whole.skipped(NOT_FINISHED)])
    config = read[0]
    whole = whole.having(model=name or config.model_type)
    try:
        built = model if isinstance(model, nn.Module) else architectures.without_weights(config)
        layers = architectures.find_layers(built)
    except Exception as error:
        return Results([whole.result("unsupported", f"It could not be built: {one_line(error)}")])
    if not layers:
        detail = "No rotary embedding module was found in it. If it has RoPE, use rotary.diagnose."
        return Results([whole.result("unsupported", detail)])

    by_label: dict[Any, Layer] = {_label(layer, layers): layer for layer in layers}
    jobs = []
    for (label, layer), dtype in itertools.product(by_label.items(), dtypes):
        case = whole.having(layer=label, dtype=dtype)
        jobs.append(Job(case, functools.partial(_examine, layer, case, context, device, seed)))
    options = {"context": context, "device": device, "seed": seed}
    results = run_jobs(CHECK, jobs)
    return Results(_with_script(r, config, by_label[r.case["layer"]], options) for r in results)


def _with_script(result: Result, config: Any, layer: Layer, options: dict[str, Any]) -> Result:
    """The script builds the model without its weights, and repeats any cast of it."""
    if result.verdict not in FINDINGS:
        return result
    source, settings = Source(), json.loads(config.to_json_string())
    library, torch_name = source.write(sys.modules["transformers"]), source.write(torch)
    settings.pop("_name_or_path", None)
    cast = next((buffer.dtype for buffer in layer.embedding.buffers()), torch.float32)
    given = arguments((), options | {"dtypes": result.case["dtype"]}, source.write)
    lines = [
        f"config = {library}.AutoConfig.for_model(**{source.write(settings)})",
        f'with {torch_name}.device("meta"):',
        f"    model = {library}.AutoModel.from_config(config)",
        *([f"model.to({source.write(cast)})"] if cast != torch.float32 else []),
        "# If you patched the model or edited its buffers, do the same here.",
        f"results = {source.write(diagnose_model)}(model, {given})",
        "for result in results:",
        f"    assert result.verdict != {result.verdict!r}, result.detail",
    ]
    return attach(result, lines, source)


def _label(layer: Layer, layers: list[Layer]) -> str:
    has_others = any(o.path == layer.path and o.applier is not layer.applier for o in layers)
    parts = [layer.path, layer.layer_type, layer.applier_name if has_others else None]
    return " ".join(filter(None, parts))


@torch.inference_mode(False)
def _examine(layer: Layer, case: Case, context: int | None, device: str, seed: int) -> Result:
    unsupported = functools.partial(case.result, "unsupported")
    if layer.applier is None:
        return unsupported("No function that applies its tables was found.")
    try:
        head_dim, settings = layer.head_dim(), layer.settings()
        stated = functions.expected_rope(read_scaling(settings), head_dim)
        as_built, as_it_is = layer.as_built().to(device), layer.as_it_is().to(device)
    except Exception as error:
        return unsupported(f"It could not be set up from its config: {one_line(error)}")
    rule, failures = stated.scaling, []
    context, sections = context or functions.usual_context(rule), len(rule.mrope_section)

    def caller(embedding: nn.Module, axes: str, width: int) -> Caller:
        fn = Anywhere(layer.function(embedding, axes, width))
        return Caller(fn, head_dim, device, True, False, sections)

    orders = [PACKED] if rule.rope_type == "axial" else [HEADS_FIRST, TOKENS_FIRST]
    for axes, width in itertools.product(orders, dict.fromkeys([head_dim, stated.rotary_dim])):
        trial = caller(as_built, axes, width)
        trial.begin(case, torch.float32, seed)
        # A length that is no number of heads, so that a call with its axes out of order raises.
        longest = min(context, rule.threshold or 200, 200)
        positions = torch.randint(longest, (sections or 1, 2, 23), generator=trial.random)
        try:
            seen = trial.forward(Probe("a short sequence", positions, 2, sum(layer.heads())))
            break
        except CallFailedError as failure:
            failures.append(failure.result.detail)
    else:
        return unsupported(f"{layer.applier_name} could not be called. {failures[0]}")

    candidates = _conventions(layer, stated)
    fitting = [(rope, words) for rope, words in candidates if rope.explains(seen)]
    if not (fitting or architectures.trained_in(layer.config)):
        return unsupported(
            "Even as it is built, and on a short sequence, it is no RoPE that its config describes."
            f" That may be its design. {name_the_fault(stated, [seen], {}).explanation}"
        )
    right, convention = (fitting or candidates)[0]
    fn = caller(as_it_is, axes, width)
    result = functions.Examination(fn, right, context, None, seed, heads=layer.heads()).run(case)
    if result.verdict == "error":
        return unsupported(f"It could not be called in every way. {result.detail}")
    parts = f"{type(layer.embedding).__name__} with {layer.applier_name}"
    detail = f"{result.detail.removesuffix('.')}. This is {parts}, for {convention}."
    return replace(result, detail=detail)


def _conventions(layer: Layer, stated: Rope) -> list[tuple[Rope, str]]:
    """Each RoPE that the layer's config leaves open, with its description."""
    rule, known, candidates = stated.scaling, architectures.trained_in(layer.config), []
    is_open = rule.mrope_section and "mrope_interleaved" not in layer.settings()
    arrangements = [False, True] if is_open else [rule.mrope_interleaved]
    layouts, signs = ([known], [1]) if known else (list(PAIRINGS), [1, -1])
    for layout, sign, interleaved in itertools.product(layouts, signs, arrangements):
        reads, writes = PAIRINGS[layout]
        rope = replace(stated, reads_interleaved=reads, writes_interleaved=writes, sign=sign)
        words = f"{rule.rope_type} RoPE in pairs of {layout}"
        if sign < 0:
            words += ", turning the other way"
        if not known:
            words += " (the layout is observed, not verified)"
        if is_open:
            words += f", with sections observed to be {'interleaved' if interleaved else 'blocks'}"
        candidates.append((rope.rescaled(mrope_interleaved=interleaved), words))
    return candidates
