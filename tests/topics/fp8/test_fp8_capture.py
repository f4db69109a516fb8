import pytest
import torch

from explore import packages
from explore.errors import InputError
from explore.topics import fp8

pytestmark = pytest.mark.needs("transformers")

TEXT = "the tide came over the wall and the clerk wrote twelve"
WORDS = TEXT.split()
VOCABULARY = {word: i for i, word in enumerate(dict.fromkeys(["[UNK]", "[MASK]", *WORDS]))}
IDS = torch.tensor([[VOCABULARY[word] for word in WORDS]])
SIZES = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}


def tiny(folder, kind, task="CausalLM", **options):
    """A model with random weights, saved with its tokenizer."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, unk_token="[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="[UNK]", mask_token="[MASK]"
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    auto = getattr(transformers, f"AutoModelFor{task}")
    model = auto.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "options", "projection"),
    [
        (
            "llama",
            {"num_key_value_heads": 2, "intermediate_size": 8},
            "model.layers.1.self_attn.o_proj",
        ),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "transformer.h.1.attn.c_proj"),
    ],
)
def test_the_tensors_are_those_of_the_models_own_attention(
    tmp_path, capfd, kind, options, projection
):
    model, seen = tiny(tmp_path, kind, **options), []
    model.get_submodule(projection).register_forward_pre_hook(lambda _, args: seen.extend(args))
    (gradient,) = torch.autograd.grad(model(IDS, labels=IDS).loss, seen)
    capfd.readouterr()
    with torch.inference_mode():
        t = fp8.capture(tmp_path, TEXT, layer=-2)
    assert capfd.readouterr() == ("", "")
    assert (t.causal, t.k.shape[1]) == (True, options.get("num_key_value_heads", 4))
    assert t.name.endswith("layer 1")
    torch.testing.assert_close(
        fp8.attention(t, recipe=None).out.transpose(1, 2).flatten(2), seen[0]
    )
    torch.testing.assert_close(t.grad_out.transpose(1, 2).flatten(2), gradient)


def test_a_masked_model_is_not_causal(tmp_path):
    tiny(tmp_path, "bert", "MaskedLM", intermediate_size=8, max_position_embeddings=10)
    t = fp8.capture(tmp_path, TEXT)
    assert (t.causal, t.q.shape) == (False, (1, 4, 10, 8))
    assert t.grad_out[0, 0].any(-1).nonzero().flatten().tolist() == [1, 8]  # the masked tokens


def test_what_cannot_be_captured_is_named(tmp_path):
    with pytest.raises(InputError, match=r"found Linear.*save_pretrained"):
        fp8.capture(torch.nn.Linear(1, 1))
    with pytest.raises(InputError, match=r"causal or masked model|not a model's folder"):
        fp8.capture(tmp_path)
    tiny(tmp_path, "mistral", sliding_window=4, num_key_value_heads=2, intermediate_size=8)
    assert fp8.capture(tmp_path, TEXT, tokens=4).causal
    with pytest.raises(InputError, match="sliding window"):
        fp8.capture(tmp_path, TEXT)
    with pytest.raises(InputError, match="from -3 to 2; found 3"):
        fp8.capture(tmp_path, TEXT, layer=3)
    with pytest.raises(InputError, match="at least 2 tokens; found 0"):
        fp8.capture(tmp_path, "")


def test_without_transformers_it_names_the_extra(monkeypatch):
    real = packages.missing
    monkeypatch.setattr(packages, "missing", lambda names, extra: real(["absent"], extra))
    with pytest.raises(fp8.ModelUnavailable, match=r"pip install.*\[models\]"):
        fp8.capture("any/model")


@pytest.mark.slow
def test_smollm2_against_reference_figures():
    try:
        t = fp8.capture("HuggingFaceTB/SmolLM2-135M", layer=29)
    except fp8.ModelUnavailable as why:
        pytest.skip(str(why))
    assert (t.q.shape, t.k.shape) == ((1, 9, 512, 64), (1, 3, 512, 64))
    run = fp8.attention(t)
    assert list(run.errors.values()) == pytest.approx([0.071, 0.168, 0.153, 0.088], rel=0.15)
    assert fp8.check_results(torch.zeros_like(run.dq), run.exact["dQ"])
