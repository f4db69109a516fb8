import runpy

import pytest
import torch

from explore.topics import rotary

pytestmark = pytest.mark.needs("transformers")

FAST = {"device": "cpu", "dtypes": "float32"}
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 48, "long_factor": [*range(1, 49)]}
PHI = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
YARN = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
CONFIGS = {
    "llama": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "gpt_neox": {"rotary_pct": 0.25},
    "gptj": {},
    "phi3": PHI | {"rope_scaling": LONGROPE},
    "gemma3_text": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "deepseek_v3": {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "gpt_oss": {},
    "qwen2_vl": {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}},
}


def tiny(model_type="llama"):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **heads)
    return transformers.AutoModelForCausalLM.from_config(config)


def causes(model, **options):
    return [r.cause or r.verdict for r in rotary.diagnose_model(model, **FAST | options)]


@pytest.mark.parametrize("model_type", CONFIGS)
def test_an_architecture_passes_from_its_config(model_type):
    results = rotary.diagnose_model({"model_type": model_type, **CONFIGS[model_type]}, **FAST)
    assert results.counts() == {"pass": 2 if model_type in ("gemma3_text", "qwen2_vl") else 1}
    assert all("backward pass is right" in result.detail for result in results)


def test_a_llama_cast_to_bf16_is_caught_and_left_as_it_is(tmp_path):
    model = tiny()
    assert causes(model, dtypes="bfloat16") == ["pass"]
    frequencies = model.to(torch.bfloat16).model.rotary_emb.inv_freq
    (result,) = rotary.diagnose_model(model, device="cpu", dtypes="bfloat16")
    assert result.cause == "low-precision frequencies"
    assert model.model.rotary_emb.inv_freq is frequencies
    (tmp_path / "bug.py").write_text(result.artifacts["reproducer"])
    with pytest.raises(AssertionError, match="holds its frequencies in bfloat16"):
        runpy.run_path(str(tmp_path / "bug.py"))


def test_edits_and_patches_are_seen(monkeypatch):
    from transformers.models.cohere import modeling_cohere
    from transformers.models.llama import modeling_llama

    edited = tiny("helium")  # whose layout is observed, not known
    edited.config.head_dim = edited.model.rotary_emb.inv_freq.numel() * 2
    edited.model.rotary_emb.inv_freq[3] *= 2
    assert "It turns pair 3 of" in rotary.diagnose_model(edited, **FAST)[0].detail

    original = modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: -modeling_cohere.rotate_half(x))
    assert causes(tiny()) == ["unknown"]
    monkeypatch.undo()
    for patch, verdict in [
        (lambda q, k, cos, sin: (original(q, k, cos, sin)[0], k), "wrong"),
        (lambda q, k, cos, sin: 1 / 0, "unsupported"),
    ]:
        monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", patch)
        assert rotary.diagnose_model(tiny(), **FAST)[0].verdict == verdict


def test_phimoe_is_wrong_exactly_if_it_leaves_its_long_factors_unused():
    from transformers.models.phimoe import PhimoeConfig, modeling_phimoe

    scaling = LONGROPE | {"short_mscale": 1.2, "long_mscale": 1.3}
    scaling["original_max_position_embeddings"] = 4096
    config = PhimoeConfig(hidden_size=96 * 32, rope_scaling=scaling)
    embedding = modeling_phimoe.PhimoeRotaryEmbedding(config)
    cos, sin = embedding(torch.ones(1), torch.tensor([[1, 5000]]))
    # At position 1, the first pair's angle is 1 over its factor: 1.5 if short, and 1 if long.
    factor = round(1 / float(sin[0, 0, 0].atan2(cos[0, 0, 0])), 3)
    assert causes(config) == [{1.5: "wrong LongRoPE factors", 1.0: "pass"}[factor]]


def test_a_layer_type_is_wrong_exactly_if_its_truncate_is_ignored():
    from transformers.models.olmo3 import Olmo3Config, modeling_olmo3

    yarn = YARN | {"rope_type": "yarn"}
    configs = [Olmo3Config(rope_scaling=yarn | {"truncate": flag}) for flag in (True, False)]
    frequencies = [modeling_olmo3.Olmo3RotaryEmbedding(c).full_attention_inv_freq for c in configs]
    expected = "rounded YaRN ramp" if torch.equal(*frequencies) else "pass"
    assert causes(configs[1]) == [expected, "pass"]


@pytest.mark.parametrize("model_type", ["gpt2", "pixtral", "dinov3_vit"])
def test_what_cannot_be_driven_is_unsupported(model_type):
    assert causes(model_type) == ["unsupported"]


def test_a_folder_and_bad_input(tmp_path):
    with pytest.raises(ValueError, match="No config could be read from"):
        rotary.diagnose_model(tmp_path)
    with pytest.raises(
        TypeError, match=r"not Linear. For a function of your own, use rotary\.diag"
    ):
        rotary.diagnose_model(torch.nn.Linear(1, 1))
    tiny().config.save_pretrained(tmp_path)
    assert causes(tmp_path) == causes(str(tmp_path)) == ["pass"]


@pytest.mark.parametrize("wrong", ["q", "k"])
def test_q_and_k_have_their_own_values_and_heads(monkeypatch, wrong):
    from transformers.models.llama import modeling_llama

    original = modeling_llama.apply_rotary_pos_emb

    def patch(q, k, cos, sin):
        heads = k.shape[1]
        if wrong == "k":
            return original(q, q[:, :heads], cos, sin)
        turned, k = original(q[:, :heads], k, cos, sin)
        return torch.cat([turned, q[:, heads:]], 1), k

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", patch)
    config = {"model_type": "llama", "num_key_value_heads": 8, "head_dim": 8}
    (result,) = rotary.diagnose_model(config | {"num_hidden_layers": 1}, context=64, **FAST)
    assert result.verdict == "wrong"
    assert f"That is in {wrong}, and {'qk'.replace(wrong, '')} is right." in result.detail
    assert ("heads 8 to 31 of 32" in result.detail) == (wrong == "q")
