"""LongRoPE, M-RoPE, proportional RoPE and layer types in `cos_sin`, against transformers."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from explore.topics import rotary

GEMMA3 = {
    "model_type": "gemma3_text",
    "head_dim": 16,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
ONLY_SLIDING = {"rope_parameters": {"sliding": {"rope_theta": 9}, "full": None}}
few = settings(max_examples=15)
needs_transformers = pytest.mark.needs("transformers")


def assert_same_tables(theirs, positions, width, **options):
    ours = rotary.cos_sin(positions, width, **options)
    halves = tuple(table[..., : width // 2] for table in theirs)
    torch.testing.assert_close(ours, halves, rtol=0, atol=1e-4)


@needs_transformers
@few
@given(st.integers(2, 48), st.integers(8, 100), st.sampled_from([-2, -1, 0, 50]), st.data())
def test_longrope(pairs, original, past, data):
    from transformers.models.phi3 import Phi3Config, modeling_phi3

    factors = st.lists(st.floats(1, 60), min_size=pairs, max_size=pairs)
    scaling = st.fixed_dictionaries(
        {"type": st.sampled_from(["longrope", "su"]), "short_factor": factors},
        optional={"factor": st.floats(1, 9), "attention_factor": st.floats(0.5, 2)},
    )
    saved = {
        "hidden_size": 2 * pairs * 32,
        "max_position_embeddings": 3200,
        "original_max_position_embeddings": original,
        "rope_scaling": data.draw(scaling) | {"long_factor": data.draw(factors)},
    }
    positions = torch.tensor([[1, 5, original + past]])
    same = copy.deepcopy(saved)
    same["rope_scaling"]["type"] = "longrope"
    theirs = modeling_phi3.Phi3RotaryEmbedding(Phi3Config(**same))(torch.ones(1), positions)
    assert_same_tables(theirs, positions, 2 * pairs, scaling=saved)


@needs_transformers
@few
@given(st.lists(st.integers(1, 20), min_size=3, max_size=3), st.booleans())
def test_mrope(sections, interleaved):
    from transformers import Qwen2VLTextConfig, Qwen3VLTextConfig
    from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLRotaryEmbedding
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding

    scaling = {"mrope_section": sections, "mrope_interleaved": interleaved, "rope_theta": 50.0}
    kind = Qwen3VLTextConfig if interleaved else Qwen2VLTextConfig
    config = kind(head_dim=2 * sum(sections), rope_parameters=dict(scaling))
    embedding = (Qwen3VLTextRotaryEmbedding if interleaved else Qwen2VLRotaryEmbedding)(config)
    positions = torch.randint(99, (3, 2, 5), generator=torch.Generator().manual_seed(0))
    theirs = embedding(torch.ones(1), positions)
    for form in (scaling, config):
        assert_same_tables(theirs, positions, config.head_dim, scaling=form)
    text = embedding(torch.ones(1), positions[:1].expand(3, -1, -1))
    assert_same_tables(text, positions[0], config.head_dim, scaling=scaling)


@needs_transformers
@few
@given(st.integers(2, 64), st.floats(0.1, 1), st.floats(1, 8))
def test_proportional(pairs, share, factor):
    from transformers.models.llama import LlamaConfig, modeling_llama

    scaling = {"rope_type": "proportional", "partial_rotary_factor": share, "factor": factor}
    config = LlamaConfig(head_dim=2 * pairs, rope_parameters=dict(scaling))
    positions = torch.tensor([[1, 99]])
    theirs = modeling_llama.LlamaRotaryEmbedding(config)(torch.ones(1), positions)
    assert_same_tables(theirs, positions, 2 * pairs, scaling=scaling)


@needs_transformers
@pytest.mark.parametrize("layer_type", ["full_attention", "sliding_attention"])
def test_each_layer_type_in_the_flat_and_the_nested_form(layer_type):
    from transformers import Gemma3TextConfig, ModernBertConfig
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding
    from transformers.models.modernbert.modeling_modernbert import ModernBertRotaryEmbedding

    bert = {"hidden_size": 192, "global_rope_theta": 9e4, "local_rope_theta": 700.0}
    bert |= {"model_type": "modernbert", "rope_scaling": GEMMA3["rope_scaling"]}
    positions = torch.tensor([[1, 99]])
    for saved, kind, embedding in [
        (GEMMA3, Gemma3TextConfig, Gemma3RotaryEmbedding),
        (bert, ModernBertConfig, ModernBertRotaryEmbedding),
    ]:
        config = kind(**copy.deepcopy(saved))
        theirs = embedding(config)(torch.ones(1), positions, layer_type)
        for form in (saved, config):
            assert_same_tables(theirs, positions, 16, scaling=form, layer_type=layer_type)


@needs_transformers
def test_a_function_is_held_to_its_layer_type():
    def sliding(x, positions):
        return rotary.rotate(x, *rotary.cos_sin(positions, 16))

    def told(**options):
        options |= {"scaling": GEMMA3, "dtypes": "float32", "context": 64}
        (result,) = rotary.diagnose(sliding, 16, **options)
        return result.cause or result.verdict

    assert told(layer_type="sliding_attention") == "pass"
    assert told(layer_type="full_attention") == "wrong layer type"
    with pytest.raises(ValueError, match="one RoPE for each of"):
        told()


@needs_transformers
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scaling": YARN | {"attn_factor": 0.9}}, "'attn_factor' is not known"),
        ({"scaling": {"model_type": "chatglm", "rope_ratio": 50}}, "'rope_ratio' is not known"),
        ({"scaling": {"model_type": "llama", "use_scaled_rope": True}}, "'use_scaled_rope' is not"),
        ({"scaling": YARN | {"trunkate": False}}, "Did you mean 'truncate'"),
        ({"scaling": YARN | {"type": "yarn", "rope_type": "default"}}, "but its rope_type is"),
        ({"scaling": {"model_type": "ours", "hidden_size": 8}}, "has no rope_theta"),
        ({"scaling": {"rope_theta": 9, "rope_parameters": {"rope_theta": 7}}}, "rope_theta twice"),
        ({"scaling": {"rope_theta": 9, "text_config": {"rope_theta": 7}}}, "rope_theta twice"),
        ({"scaling": {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 7}}}, "twice"),
        ({"scaling": {"hidden_size": 8, "vocab_size": 9}}, "has no rope_theta"),
        ({"scaling": {"architectures": ["Ours"], "rope_scaling": YARN}}, "has no rope_theta"),
        ({"scaling": {"model_type": "falcon", "alibi": True}}, "no RoPE, since its alibi is True"),
        ({"scaling": {"model_type": "ours", "rope_theta": 9, "alibi": True}}, "applies no RoPE"),
        ({"scaling": {"model_type": "esm"}}, "its position_embedding_type is 'absolute'"),
        ({"scaling": {"model_type": "granitemoehybrid"}}, "applies no RoPE"),
        ({"scaling": {"model_type": "smollm3", "no_rope_layer_interval": 1}}, "applies no RoPE"),
        ({"scaling": {"model_type": "gpt2"}, "base": 1e4}, "applies no RoPE in gpt2"),
        ({"scaling": {"model_type": "llama4"}, "layer_type": "full_attention"}, "may apply none"),
        ({"scaling": ONLY_SLIDING, "layer_type": "full"}, "Unknown layer_type"),
        ({"scaling": ONLY_SLIDING | {"no_rope_layers": [1, 0]}, "layer_type": "sliding"}, "none"),
        ({"scaling": {"model_type": "gptj"}}, "has no rope_theta"),
        ({"scaling": {"model_type": "roformer"}}, "'rotary_value' is not known"),
        ({"scaling": {"model_type": "ours", "llm": {"rope_theta": 9}}}, "Pass its 'llm'"),
        ({"scaling": {"model_type": "dinov3_vit"}}, "no rotary embedding for dinov3_vit whose"),
        ({"scaling": {"mrope_section": [1, 1, 1]}}, "covers 3 pairs, but a rotated width of 8"),
        ({"scaling": {"mrope_section": "2,1,1"}}, "must be a list of numbers"),
        ({"scaling": {"type": "mrope"}}, "needs 'mrope_section'"),
        ({"scaling": GEMMA3, "layer_type": "sliding"}, "Known: .*sliding_attention"),
        ({"layer_type": "sliding_attention"}, "leave layer_type out"),
    ],
)
def test_what_would_change_the_result_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rotary.cos_sin([1], 8, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        rotary.diagnose(lambda x, positions: x, 8, **options)


@needs_transformers
def test_what_a_config_leaves_implied_is_as_the_model_has_it():
    from transformers import Qwen3VLTextConfig
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding

    linear = {"rope_type": "linear", "factor": 8.0}
    gemma = {"model_type": "gemma3", "text_config": {"rope_scaling": linear}}
    for layer_type, base, factor in [("full_attention", 1e6, 8), ("sliding_attention", 1e4, 1)]:
        cos, sin = rotary.cos_sin([1], 4, scaling=gemma, layer_type=layer_type)
        assert sin.atan2(cos)[0].tolist() == pytest.approx([1 / factor, base**-0.5 / factor])

    positions = torch.randint(99, (3, 2, 5), generator=torch.Generator().manual_seed(0))
    theirs = Qwen3VLTextRotaryEmbedding(Qwen3VLTextConfig())(torch.ones(1), positions)
    assert_same_tables(theirs, positions, 128, scaling={"model_type": "qwen3_vl"})


@needs_transformers
def test_a_switch_counts_only_if_the_model_reads_it():
    stale = {"model_type": "llama", "position_embedding_type": "absolute"}
    for config in (stale, {"model_type": "falcon", "alibi": False}):
        torch.testing.assert_close(rotary.cos_sin([9], 8, scaling=config), rotary.cos_sin([9], 8))
    with_alibi = {"model_type": "falcon", "alibi": True, "num_hidden_layers": 1}
    (result,) = rotary.diagnose_model(with_alibi, dtypes="float32")
    assert result.verdict == "unsupported" and "applies no RoPE" in result.detail


@needs_transformers
@pytest.mark.parametrize("model_type", ["cohere2", "smollm3"])
def test_a_layer_type_gets_no_tables_if_one_of_its_layers_ignores_positions(model_type):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    config = transformers.AutoConfig.for_model(model_type, **sizes, **heads, **special)
    torch.manual_seed(0)
    model, ids = transformers.AutoModel.from_config(config), torch.tensor([[1, 2, 3]])
    layers, moved = list(model.layers), []
    for layer in layers:
        model.layers = torch.nn.ModuleList([layer])
        near, far = (model(ids, ids > 0, position_ids=n * ids)[0] for n in (1, 9))
        moved.append(not torch.equal(near, far))
    assert moved == [True, True, True, False] and config.layer_types[3] == "full_attention"
    with pytest.raises(ValueError, match="some may apply none"):
        rotary.cos_sin([1], 8, scaling=config, layer_type="full_attention")
    cos, _ = model.rotary_emb(torch.ones(1), ids)
    theirs = cos[..., :4] if model_type == "smollm3" else cos[..., ::2]
    torch.testing.assert_close(rotary.cos_sin(ids, 8, scaling=config)[0], theirs)


def plain(x, positions, width=16, interleaved=False):
    return rotary.rotate(x, *rotary.cos_sin(positions, width), interleaved=interleaved)


def verdict(fn, **options):
    return rotary.diagnose(fn, 16, dtypes="float32", backward=False, **options)[0].verdict


@needs_transformers
@pytest.mark.parametrize(
    ("model_type", "right", "wrong"),
    [
        ("llama", {}, {"width": 8}),  # its code never reads partial_rotary_factor
        ("phi", {"width": 8}, {}),
        ("glm4", {"width": 8, "interleaved": True}, {"width": 8}),
    ],
)
def test_the_width_and_the_pairs_are_the_models_own(model_type, right, wrong):
    config = {"model_type": model_type, "hidden_size": 16, "num_attention_heads": 1}
    config |= {"head_dim": 16, "partial_rotary_factor": 0.5}
    assert verdict(lambda x, p: plain(x, p, **right), scaling=config, context=64) == "pass"
    assert verdict(lambda x, p: plain(x, p, **wrong), scaling=config, context=64) == "wrong"


def test_a_scaling_beside_the_text_config_counts():
    config = {"rope_scaling": {"type": "linear", "factor": 4}, "text_config": {"rope_theta": 9}}
    assert rotary.cos_sin([4], 2, scaling=config)[1] == pytest.approx(torch.ones(1, 1).sin())


def test_packed_positions_and_later_tiles_of_several_heads_are_probed():
    def ignores_restarts(x, positions):
        repeats = len(positions.unique()) < len(positions)
        return plain(x, torch.arange(len(positions)) if repeats else positions)

    def tile_offset_lacks_heads(x, positions):
        rows, heads = x.flatten(1, 2), x.shape[2]
        tiles = [
            plain(rows[:, 128 * i :][:, : len(part) * heads].unflatten(1, (-1, heads)), part)
            for i, part in enumerate(positions.split(128))
        ]
        return torch.cat(tiles, 1)

    assert verdict(ignores_restarts) == verdict(tile_offset_lacks_heads) == "wrong"
