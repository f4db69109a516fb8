import copy
import math
from decimal import Decimal, localcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from explore.topics import rotary

PI = Decimal("3.14159265358979323846264338327950288419716939937510")
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 64, "original_max_position_embeddings": 4096}


@pytest.mark.quick
def test_the_reported_values():
    cos, _ = rotary.cos_sin([15962], 2)
    assert float(cos) == pytest.approx(-0.9080, abs=5e-5)
    x, tables = torch.tensor([[[1.0, 2, 3, 4]]]), rotary.cos_sin([1], 4)
    for interleaved, expected in [
        (True, [-1.1426, 1.9221, 2.9599, 4.0298]),
        (False, [-1.9841, 1.9599, 2.4624, 4.0198]),
    ]:
        turned = rotary.rotate(x, *tables, interleaved=interleaved)
        assert turned.flatten().tolist() == pytest.approx(expected, abs=5e-5)
    assert rotary.cos_sin([0], 8, scaling=YARN)[0][0, 0] == pytest.approx(1.4158883)
    assert rotary.cos_sin([0], 8, scaling=YARN | {"attention_factor": 1.0})[0][0, 0] == 1


@given(st.integers(0, 2**24), st.integers(1, 48), st.integers(2, 10**7))
def test_tables_are_right_to_fp32_rounding(back, pairs, base):
    position = 2**24 - back
    cos, sin = rotary.cos_sin([position], 2 * pairs, base=base)
    assert (cos.dtype, cos.shape) == (torch.float32, (1, pairs))
    with localcontext(prec=50):
        angles = [position * base ** (Decimal(-i) / pairs) % (2 * PI) for i in range(pairs)]
    exact = [math.cos(a) for a in angles] + [math.sin(a) for a in angles]
    assert torch.cat([cos[0], sin[0]]).tolist() == pytest.approx(exact, abs=2**-25 + 4e-9, rel=0)


factors = st.floats(1, 64)
scalings = st.one_of(
    st.none(),
    st.fixed_dictionaries({"type": st.sampled_from(["linear", "dynamic"]), "factor": factors}),
    st.fixed_dictionaries(
        {"rope_type": st.just("yarn"), "factor": factors},
        optional={
            "original_max_position_embeddings": st.integers(16, 4096),
            "attention_factor": st.none() | st.floats(0.5, 2),
            "beta_fast": st.integers(8, 64),
            "beta_slow": st.integers(1, 4),
            "mscale": st.sampled_from([0, 0.707, 1.0]),
            "mscale_all_dim": st.sampled_from([0, 0.707, 1.0]),
            "truncate": st.booleans(),
        },
    ),
    st.builds(
        lambda factor, high, length: (
            LLAMA3
            | {
                "factor": factor,
                "high_freq_factor": high,
                "original_max_position_embeddings": length,
            }
        ),
        factors,
        st.sampled_from([1.0, 2.0, 4.0]),
        st.integers(64, 8192),
    ),
)


@pytest.mark.needs("transformers")
@given(scalings, st.integers(2, 64), st.floats(100, 1e7), st.integers(100, 40_000))
def test_scaling_is_that_of_transformers(scaling, pairs, base, last):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    saved = {"head_dim": 2 * pairs, "rope_theta": base, "max_position_embeddings": 16384}
    saved["rope_scaling"] = scaling
    config = LlamaConfig(**copy.deepcopy(saved))
    theirs, positions = LlamaRotaryEmbedding(config), torch.tensor([1, 2, 17, last])
    their_cos, _ = theirs(torch.zeros(1), positions[None])
    for form in (config, saved, config.to_dict(), {"text_config": saved}):
        cos, sin = rotary.cos_sin(positions, 2 * pairs, scaling=form, dtype=torch.float64)
        # At position 1 the angle is the frequency, so even the slowest is held to its digits.
        torch.testing.assert_close(sin[0].atan2(cos[0]).float(), theirs.inv_freq, rtol=2e-5, atol=0)
        torch.testing.assert_close(cos[:3].float(), their_cos[0, :3, :pairs], rtol=0, atol=1e-5)


@pytest.mark.needs("transformers")
def test_rotation_is_that_of_transformers():
    from transformers.models.gpt_neox import modeling_gpt_neox as neox
    from transformers.models.gptj import modeling_gptj as gptj

    x = torch.randn(2, 7, 3, 20)
    cos, sin = rotary.cos_sin(torch.randint(1000, (2, 7)), 8)
    doubled = cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
    partial, _ = neox.apply_rotary_pos_emb(x, x, *doubled, unsqueeze_dim=2)
    torch.testing.assert_close(rotary.rotate(x, cos, sin), partial)
    interleaved = torch.cat([gptj.apply_rotary_pos_emb(x[..., :8], sin, cos), x[..., 8:]], -1)
    torch.testing.assert_close(rotary.rotate(x, cos, sin, interleaved=True), interleaved)


def test_static_ntk_is_a_larger_base():
    scaled = rotary.cos_sin(range(99), 16, scaling={"rope_type": "ntk", "factor": 4})
    torch.testing.assert_close(scaled, rotary.cos_sin(range(99), 16, base=1e4 * 4 ** (16 / 14)))


@pytest.mark.needs("transformers")
def test_the_config_of_gpt_neox_names_its_base_otherwise():
    config = {"model_type": "gpt_neox", "rotary_emb_base": 500, "rotary_pct": 0.25}
    torch.testing.assert_close(
        rotary.cos_sin([9], 8, scaling=config), rotary.cos_sin([9], 8, base=500)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rotary_dim": 7}, "rotary_dim must be even"),
        ({"rotary_dim": 8.0}, "whole number"),
        ({"positions": 128}, "not the single number 128"),
        ({"positions": ["a"]}, "real numbers"),
        ({"positions": [math.nan]}, "NaN"),
        ({"base": -1}, "base must be positive"),
        ({"base": 1e4, "scaling": {"rope_theta": 5e5}}, "rope_theta is 500000"),
        ({"scaling": "yarn"}, "scaling must be a model's config or a dict"),
        ({"scaling": {"rope_type": "yran"}}, "Did you mean 'yarn'"),
        ({"scaling": {"type": "longrope", "long_factor": [1]}}, "'longrope' is not supported"),
        ({"scaling": {"factor": 2}}, "no rope_type"),
        ({"scaling": {"type": "linear"}}, "needs 'factor'"),
        ({"scaling": {"type": "linear", "factor": "2"}}, "factor must be a number"),
        ({"scaling": {"type": "dynamic", "factor": 2}}, "needs 'max_position_embeddings'"),
        ({"scaling": LLAMA3 | {"high_freq_factor": 0.5}}, "at least low_freq_factor"),
        ({"scaling": {"rope_parameters": {"full": YARN, "sliding": {}}}}, "each of full, sliding"),
        ({"dtype": torch.int32}, "dtype must be one of"),
    ],
)
def test_bad_arguments_to_cos_sin(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rotary.cos_sin(**{"positions": [1], "rotary_dim": 8} | arguments)


@pytest.mark.parametrize("interleaved", [False, True])
def test_gradients(interleaved):
    x = torch.randn(2, 3, 1, 6, dtype=torch.float64, requires_grad=True)
    cos, sin = torch.randn(2, 3, 2, dtype=torch.float64)

    def rotate(x, cos=cos, sin=sin):
        return rotary.rotate(x, cos, sin, interleaved=interleaved)

    assert torch.autograd.gradcheck(rotate, x)
    assert torch.autograd.gradgradcheck(rotate, x)
    assert torch.autograd.gradcheck(rotate, (x, *(t.clone().requires_grad_() for t in (cos, sin))))
    torch.testing.assert_close(torch.vmap(rotate)(x), rotate(x))
    by_func = torch.func.grad(lambda x: rotate(x).sum())(x)
    torch.testing.assert_close(by_func, torch.autograd.grad(rotate(x).sum(), x)[0])


def test_tracers_see_the_rotation():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, tables = torch.randn(6, 2, 8)[1:], [t[1:] for t in rotary.cos_sin(range(6), 4)]
    traced = make_fx(lambda x: rotary.rotate(x, *tables))(torch.zeros_like(x))
    torch.testing.assert_close(traced(x), rotary.rotate(x, *tables))
    torch.testing.assert_close(torch.func.functionalize(rotary.rotate)(x, *tables), traced(x))
    compiled = torch.compile(rotary.rotate, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, *tables), rotary.rotate(x, *tables))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_values_are_rounded_once(dtype):
    x = torch.randn(3, 50, 40).to(dtype).transpose(0, 1)
    cos, sin = rotary.cos_sin(range(50), 40)
    sin.view(torch.int32)[7, 3] = 0x7FFFFFFF  # the NaN that CUDA makes
    expected = rotary.rotate(x.float(), cos, sin).to(dtype)
    torch.testing.assert_close(rotary.rotate(x, cos, sin), expected, rtol=0, atol=0, equal_nan=True)


def test_nothing_to_rotate():
    assert rotary.rotate(torch.ones(2, 0, 3, 8), *rotary.cos_sin([], 8)).shape == (2, 0, 3, 8)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((5, 8), r"expected \[..., seq, heads, head_dim\]"),
        ((2, 3, 5, 8), "If your heads come before seq"),
        ((5, 3, 4), "4 pairs, but a head has only 4 channels"),
    ],
)
def test_bad_shapes_to_rotate(shape, message):
    with pytest.raises(ValueError, match=message):
        rotary.rotate(torch.ones(shape), *rotary.cos_sin(range(5), 8))


def test_forward_mode_derivatives_pass_through():
    x, tangent = torch.randn(2, 3, 2, 8)
    cos, sin = rotary.cos_sin(range(3), 8)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, tangent.clone())
        turned = rotary.rotate(dual, cos, sin)
        halves = dual[..., :4], dual[..., 4:]
        rotary.apply_rotary(*halves, cos[:, None], sin[:, None], *halves, False)
        found = [torch.autograd.forward_ad.unpack_dual(t).tangent for t in (turned, dual)]
    torch.testing.assert_close(found, [rotary.rotate(tangent, cos, sin)] * 2)  # it is linear


@pytest.mark.needs("transformers")
def test_a_config_that_gives_its_rotated_width_as_gpt_j_does():
    def first_16(x, positions):
        return rotary.rotate(x, *rotary.cos_sin(positions, 16), interleaved=True)

    config = {"model_type": "gptj", "rotary_dim": 16}
    assert rotary.diagnose(first_16, 64, base=1e4, scaling=config).counts() == {"pass": 3}
