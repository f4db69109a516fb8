import copy
import math

import numpy as np
import pytest
import torch
from fp8_oracle import rounded
from hypothesis import given, settings
from hypothesis import strategies as st
from test_fp8_capture import TEXT, tiny

from explore import Metric, Result, Results
from explore.errors import InputError
from explore.topics import fp8
from explore.topics.fp8 import casts, hub
from explore.topics.fp8.formats import FORMATS
from explore.topics.fp8.model import simulation
from explore.topics.fp8.model.ranking import by_token, recommendation
from explore.topics.fp8.model.simulation import read_recipes
from explore.topics.fp8.ranking import mean_of

pytestmark = pytest.mark.needs("transformers")

IDS = torch.randint(50, (384,), generator=torch.Generator().manual_seed(0))
STOCK = read_recipes(None, "e4m3")
KINDS = {
    "llama": {"num_key_value_heads": 2},
    "gpt2": {},
    "falcon": {},
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 3},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 8},
}


def random_model(kind="llama"):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 160, "initializer_range": 0.1, **KINDS.get(kind, {})}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def metric(results, recipe, name="kl"):
    return results.where(recipe=recipe)[0].metrics[name]


def by_gfloat(x, amax):
    return torch.from_numpy(rounded(x * (448 / amax), "e4m3")).float() / (448 / amax)


@torch.no_grad()
def against(model, other):
    """KL divergence and change in loss on the judged tokens, from torch's and the model's own."""
    before, after = (m(IDS[None, :256], labels=IDS[None, :256]) for m in (model, other))
    p, q = (out.logits[0, :-1].double().log_softmax(-1) for out in (before, after))
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")
    return float(kl), float(after.loss - before.loss)


@pytest.mark.parametrize("kind", KINDS)
def test_with_casts_off_nothing_moves_and_with_them_every_matrix_is_cast(kind):
    model = random_model(kind)
    ranking = fp8.rank_model(model, IDS, recipes={"off": None, "r": "row", "k": "kv_token"})
    assert ranking[0].case["recipe"] == "off" and ranking[0].metrics["kl"].value < 1e-10
    assert abs(ranking[0].metrics["loss"].value) < 1e-6
    assert min(metric(ranking, name).value for name in "rk") > 1e-6
    assert "Not cast" not in ranking.summary
    assert len(ranking.layers) == 2 * {"gpt2": 5, "falcon": 5, "mixtral": 7}.get(kind, 8)


@pytest.mark.parametrize("recipe", ["row", "tensor_static"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_against_a_copy_that_is_quantized_with_gfloat(kind, recipe):
    model, amax = random_model(kind), {}
    other = copy.deepcopy(model)
    layers = [m for m in other.base_model.modules() if type(m).__name__ in ("Linear", "Conv1D")]
    hooks = [
        m.register_forward_pre_hook(lambda m, a: amax.update({m: a[0].abs().max()})) for m in layers
    ]
    with torch.no_grad():
        other(IDS[None, 256:])  # tokens that are not judged
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            rows = layer.weight.abs().amax(int(kind == "llama"), keepdim=True)
            layer.weight.copy_(by_gfloat(layer.weight, rows if recipe == "row" else rows.max()))
            layer.register_forward_pre_hook(
                lambda m, a: by_gfloat(
                    a[0], a[0].abs().amax(-1, True) if recipe == "row" else amax[m]
                )
            )
    (result,) = fp8.rank_model(model, IDS, recipes=recipe, keep=None)
    kl, loss = against(model, other)
    assert result.metrics["kl"].value == pytest.approx(kl, rel=0.03)
    assert result.metrics["loss"].value == pytest.approx(loss, abs=1e-3)


def test_the_cache_casts_k_and_v_with_their_own_scales_and_leaves_q(monkeypatch):
    model, amax = random_model(), []
    model.model.layers[0].self_attn.v_proj.weight.data *= 1e-5  # lost under K's scale
    model.model.layers[0].self_attn.o_proj.weight.data *= 1e5
    attend = torch.nn.functional.scaled_dot_product_attention

    def noting(q, k, v, *args, **kwargs):
        amax.extend([k.abs().max(), v.abs().max()])
        return attend(q, k, v, *args, **kwargs)

    def casting(q, k, v, *args, **kwargs):
        return attend(q, by_gfloat(k, amax.pop(0)), by_gfloat(v, amax.pop(0)), *args, **kwargs)

    def through(attention):
        def run(*args, **kwargs):
            with monkeypatch.context() as patch, torch.no_grad():
                patch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
                return model(*args, **kwargs)

        return run

    through(noting)(IDS[None, 256:])
    ranking = fp8.rank_model(model, IDS, recipes=["kv_static", "kv_unscaled"], keep=None)
    kl, _ = against(model, through(casting))
    assert metric(ranking, "kv_static").value == pytest.approx(kl, rel=0.01)
    assert metric(ranking, "kv_unscaled").value > 10 * kl and not ranking.ties


def simulated_linear(x, weight, recipe):
    network = simulation.Network(None, {}, {}, caches=False)
    return simulation.Casts(network, STOCK[recipe]).linear("layer", x, weight, None)


def operands():
    x, weight = torch.randn(2, 128, 256, generator=torch.Generator().manual_seed(0))
    return x * torch.logspace(-3, 3, 128)[:, None], weight


@pytest.mark.quick
def test_a_linear_layer_matches_scaled_mm():
    x, weight = operands()
    scales = [448 / each.abs().max() for each in (x, weight)]
    a, b = ((t * s).to(torch.float8_e4m3fn) for t, s in zip((x, weight), scales, strict=True))
    expected = torch._scaled_mm(a, b.T, 1 / scales[0], 1 / scales[1], out_dtype=torch.float32)
    assert (
        torch.dist(simulated_linear(x, weight, "tensor_dynamic"), expected) < 1e-5 * expected.norm()
    )
    assert torch.dist(simulated_linear(x, weight, "row"), expected) > 1e-2 * expected.norm()


@pytest.mark.needs("torchao")
@pytest.mark.parametrize("recipe", ["tensor_dynamic", "row", "block", "mx_floor", "mx_ceil"])
def test_a_linear_layer_matches_torchao(recipe):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode
    from torchao.quantization import quant_primitives as ao

    def cast(x, block):
        if "mx" in recipe:
            mode = ScaleCalculationMode["FLOOR" if recipe == "mx_floor" else "RCEIL"]
            return MXTensor.to_mx(x, torch.float8_e4m3fn, 32, mode).dequantize(torch.float32)
        scale = ao._choose_scale_float8(x, block)
        return ao._dequantize_affine_float8(ao._quantize_affine_float8(x, scale), scale)

    blocks = {"row": ([1, 256], [1, 256]), "block": ([1, 128], [128, 128])}.get(recipe, ([], []))
    x, weight = map(cast, operands(), blocks)
    errors = (simulated_linear(*operands(), recipe) - x @ weight.T).norm(dim=1)
    assert (errors <= 1e-5 * (x @ weight.T).norm(dim=1)).float().mean() > 0.97


@settings(max_examples=40, deadline=None)
@given(
    st.tuples(st.integers(1, 9), st.integers(1, 40)),
    st.tuples(*[st.none() | st.integers(1, 12)] * 2),
    st.sampled_from(list(FORMATS)),
    st.booleans(),
)
def test_the_cpus_loops_and_the_gpus_torch_calls_agree(shape, block, fmt, transposed):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) ** 9
    x, scaling = x.T.contiguous().T if transposed else x, fp8.Scaling("exact", block)
    expected = fp8.fake_quantize(x, fmt, fp8.scale_for(x, fmt, scaling))
    assert torch.equal(casts.cast_matrix(x, FORMATS[fmt], scaling), expected)
    assert torch.equal(casts.cast_with_torch(x, FORMATS[fmt], scaling, None), expected)
    static = casts.cast_with_torch(x, FORMATS[fmt], fp8.Scaling("exact"), 0.5)
    assert torch.equal(static, fp8.fake_quantize(x, fmt, 2 * FORMATS[fmt].max))


def test_the_layer_that_was_made_sensitive_is_found_and_keeping_it_helps():
    model, name = random_model(), "model.layers.1.mlp.down_proj"
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.data[0] *= 1e5  # an outlier channel, which the next layer scales back
    mlp.down_proj.weight.data[:, 0] /= 1e5
    ranking = fp8.rank_model(model, IDS, recipes="tensor_dynamic", keep=2)
    worst = {result.case["layer"] for result in ranking.layers[:2]}
    assert worst == {name, "model.layers.1.mlp.up_proj"}
    assert ranking.combined[1].metrics["kl_change"].interval[1] < 0
    assert "lowers the divergence" in ranking.summary and name in ranking.show_layers().alt


def test_the_estimates_match_each_layer_measured_alone():
    model = random_model()
    ranking = fp8.rank_model(model, IDS, recipes=["row", "kv_token"])
    network = simulation.Network(model, simulation.castable_weights(model), {}, caches=True)
    recipe = STOCK["row"]._replace(casts=STOCK["row"].casts | STOCK["kv_token"].casts)
    estimates = {result.case["layer"]: result.metrics["kl"].value for result in ranking.layers}
    with torch.no_grad():
        reference = model(IDS[None, :256]).logits[0, :-1]
        for layer, estimate in estimates.items():
            logits = simulation.Casts(network, recipe, set(estimates) - {layer}).logits(IDS[:256])
            alone = by_token(reference, logits, IDS[:256])[0].mean()
            assert 1 / 2 < estimate / alone < 2, layer
    whole = ranking.combined[0].metrics["kl"].value
    assert sum(estimates.values()) == pytest.approx(whole, rel=0.2)


def test_a_tie_is_a_paired_interval_that_includes_zero():
    recipes = {
        "a": "row",
        "b": "row",
        "coarse": {"weights": "row", "activations": "row", "fmt": "e5m2"},
    }
    ranking = fp8.rank_model(random_model(), IDS, recipes=recipes, context=64, keep=None)
    assert [result.case["recipe"] for result in ranking.ties] == ["b"]
    assert "the recipe a, tied with b)" in ranking.summary and "of coarse is" in ranking.summary
    assert ranking[0].case["tokens"] == 4 * 63 and "coarse" in ranking.show().alt


def test_intervals_cover_the_mean_of_tokens_that_resemble_their_neighbours():
    noise = np.random.default_rng(0).normal(size=(400, 128)).repeat(4, axis=1)
    intervals = [mean_of(samples).interval for samples in noise]
    assert 0.92 < np.mean([low < 0 < high for low, high in intervals]) < 0.98


@given(st.lists(st.integers(0, 90), max_size=5), st.integers(17, 200), st.integers(4, 70))
def test_judged_and_calibration_tokens_never_overlap(lengths, tokens, context):
    documents = list(torch.arange(30 + sum(lengths)).split([30, *lengths]))
    judged, calibration = hub.split_windows(documents, torch.tensor([-1]), tokens, context)
    assert all(window[0] == -1 and len(window) <= context for window in judged + calibration)
    used = torch.cat([window[1:] for window in judged + calibration]).tolist()
    assert used == sorted(set(used)) and hub.predictions(judged) <= tokens


def test_the_callers_model_is_untouched_even_by_an_interrupt(monkeypatch):
    model = random_model("mixtral").bfloat16().train()
    model.lm_head.eval()
    before, config = copy.deepcopy(model.state_dict()), copy.deepcopy(vars(model.config))
    with torch.inference_mode():
        assert fp8.rank_model(model, IDS).layers.counts() == {"measured": 14}

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(simulation, "cast_matrix", interrupt)
    assert set(fp8.rank_model(model, IDS).counts()) == {"skipped"}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.training, model.lm_head.training, vars(model.config)) == (True, False, config)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


def test_what_is_not_cast_is_named():
    ranking = fp8.rank_model(random_model("mamba"), IDS[:48], recipes=["row", "kv_static"])
    assert [result.verdict for result in ranking] == ["measured", "unsupported"]
    assert "conv1d" in ranking[0].detail and "Not run" in ranking.summary


def test_a_folder_a_model_in_memory_and_a_text_file_agree(tmp_path):
    model = tiny(tmp_path, "gpt2")
    (tmp_path / "mine.txt").write_text(f"{TEXT}\r\n" * 6, encoding="utf-8-sig")
    options = {"recipes": "row", "keep": None, "name": "<b>"}
    ranking = fp8.rank_model(tmp_path, tmp_path / "mine.txt", **options)
    loaded = type(model).from_pretrained(tmp_path)
    assert fp8.rank_model(loaded, [f"{TEXT} " * 6], **options) == ranking
    assert ranking[0].case["tokens"] == 43 and "<b>" not in ranking._repr_html_()
    with pytest.raises(InputError, match="pass a Path"):
        fp8.rank_model(tmp_path, "mine.txt")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"model": torch.nn.Linear(1, 1)}, "causal language model.*found Linear"),
        ({"text": "words"}, "Pass tokenizer="),
        ({"text": IDS + 1}, "0 to 49; found 50"),
        ({"text": IDS.float()}, "token ids"),
        ({"text": IDS[:20]}, "at least 16 tokens"),
        ({"recipes": "rows"}, "Did you mean 'row'"),
        ({"recipes": {"mine": {"weight": "row"}}}, "Did you mean 'weights'"),
        ({"recipes": {"kv": "hadamard"}}, "no Hadamard"),
    ],
)
def test_bad_input_is_named(options, said):
    with pytest.raises(InputError, match=said):
        fp8.rank_model(**{"model": random_model(), "text": IDS} | options)


def test_a_model_that_cannot_be_judged_is_refused():
    model = random_model()
    model.lm_head.weight.data[0] = math.nan
    with pytest.raises(InputError, match="before any cast"):
        fp8.rank_model(model, IDS)
    with pytest.raises(InputError, match="against the unquantized model"):
        fp8.rank_model(model.to(torch.float8_e4m3fn), IDS)


@pytest.mark.parametrize("model_type", ["hunyuan_v1_moe", "qwen2_moe"])
def test_routers_are_found_by_their_role(model_type):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "head_dim": 8, "intermediate_size": 32, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = AutoConfig.for_model(model_type, num_hidden_layers=1, num_experts=4, **sizes, **heads)
    ranking = fp8.rank_model(AutoModelForCausalLM.from_config(config), IDS % 64, recipes="row")
    layers = [str(result.case["layer"]) for result in ranking.layers]
    assert any("experts" in layer for layer in layers) and "Not cast" not in ranking.summary
    assert not [layer for layer in layers if layer.endswith(("gate", "gate.wg"))]


def test_a_quantized_checkpoint_is_refused_by_its_config(tmp_path):
    from transformers import LlamaConfig

    LlamaConfig(quantization_config={"quant_method": "fp8"}).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="already quantized"):
        fp8.rank_model(tmp_path, IDS)


def test_a_wide_interval_of_perplexity_gives_way_to_the_tokens_that_it_needs():
    def headline(reach):
        metrics = {"kl": Metric(0.02), "loss": Metric(0.0, interval=(-reach, reach))}
        case = {"model": "m", "part": "linear layers", "recipe": "row", "tokens": 200}
        results = Results([Result("c", case, "b", "simulated", "measured", metrics)])
        return recommendation(results, {"row": "rows"}, results, []).splitlines()[0]

    assert "KL divergence of 0.02" in headline(0.04)
    assert headline(0.04).endswith("to ±0.5% would take about 13,000 tokens.")  # 200 (4 / 0.5)²
    assert headline(0.002).endswith("It changes perplexity by -0.2% to +0.2%.")
