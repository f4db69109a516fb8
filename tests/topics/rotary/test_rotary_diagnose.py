import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from explore.topics import rotary

LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 2048}
SCALINGS = [
    {"rope_type": "linear", "factor": 4},
    {"rope_type": "ntk", "factor": 3},
    {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 2048},
    {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 1024},
    {"rope_type": "llama3", "factor": 8, **LLAMA3},
]


def rope(rotary_dim, base=1e4, interleaved=False, sign=1, angles_of=torch.outer, spread=None):
    """As models write it: fp32 angles, and the rest in the dtype of x."""

    def fn(x, positions):
        frequencies = 1 / base ** (torch.arange(0, rotary_dim, 2) / (spread or rotary_dim))
        angles = angles_of(positions.float(), frequencies)[:, None]
        cos, sin = angles.cos().to(x.dtype), sign * angles.sin().to(x.dtype)
        channels = torch.arange(rotary_dim)
        i, j = channels.view(-1, 2).T if interleaved else channels.view(2, -1)
        y = x.clone()
        y[..., i], y[..., j] = x[..., i] * cos - x[..., j] * sin, x[..., i] * sin + x[..., j] * cos
        return y

    return fn


def ours(rotary_dim, **options):
    return lambda x, positions: rotary.rotate(x, *rotary.cos_sin(positions, rotary_dim, **options))


def shifted(fn, by):
    return lambda x, positions: fn(x, positions + by)


def causes(fn, *arguments, **options):
    results = rotary.diagnose(fn, *arguments, device="cpu", **options)
    return {result.cause or result.verdict for result in results}


@st.composite
def setups(draw):
    right = {
        "rotary_dim": 2 * draw(st.integers(4, 64)),
        "base": 10 ** draw(st.floats(2, 7)),
        "interleaved": draw(st.booleans()),
    }
    options = {
        "head_dim": right["rotary_dim"] + draw(st.sampled_from([0, 0, 1, 8, 40])),
        "context": draw(st.sampled_from([4096, 8192, 2**17, 2**20])),
        "seed": draw(st.integers(0, 999)),
    }
    return right, options | right


def one_dtype(data):
    return data.draw(st.sampled_from(["float32", "float16", "bfloat16", "float64"]))


@settings(max_examples=10)
@given(setups())
def test_right_functions_pass(setup):
    right, options = setup
    assert causes(rope(**right), **options) == {"pass"}


def low_precision(draw):
    narrow = draw(st.sampled_from([torch.bfloat16, torch.float16]))
    return draw(
        st.sampled_from(
            [
                lambda p, f: torch.outer(p.to(narrow).float(), f),
                lambda p, f: torch.outer(p.to(narrow), f.to(narrow)),
                lambda p, f: torch.outer(p, f).to(narrow).float(),
            ]
        )
    )


def narrow_frequencies(positions, frequencies):
    return torch.outer(positions, frequencies.bfloat16().float())


def other_width(right, options, draw):
    widths = [w for w in range(4, options["head_dim"] + 1, 2) if w != right["rotary_dim"]]
    spread = draw(st.sampled_from([None, options["head_dim"] // 2 * 2]))
    # Cutting off pairs that all but stand still is no fault that an output could show.
    widths = [w for w in widths if not spread or w <= right["rotary_dim"] // 2] or [2]
    return rope(**right | {"rotary_dim": draw(st.sampled_from(widths)), "spread": spread})


PLANTS = {
    "wrong layout": lambda r, o, draw: rope(**r | {"interleaved": not r["interleaved"]}),
    "flipped sign": lambda r, o, draw: rope(**r, sign=-1),
    "position off by one": lambda r, o, draw: shifted(rope(**r), draw(st.sampled_from([1, -1]))),
    "position offset": lambda r, o, draw: shifted(rope(**r), draw(st.integers(2, 4000))),
    "positions ignored": lambda r, o, draw: lambda x, p: rope(**r)(x, torch.arange(len(p))),
    "wrong base": lambda r, o, draw: rope(
        **r | {"base": r["base"] * draw(st.floats(1.01, 90) | st.floats(0.11, 0.99))}
    ),
    "wrong partial dimension": other_width,
    "low-precision positions": lambda r, o, draw: rope(**r, angles_of=low_precision(draw)),
    "low-precision frequencies": lambda r, o, draw: rope(**r, angles_of=narrow_frequencies),
    "wrong layout and flipped sign": lambda r, o, draw: rope(
        **r | {"interleaved": not r["interleaved"]}, sign=-1
    ),
    "flipped sign and wrong base": lambda r, o, draw: rope(**r | {"base": r["base"] * 3}, sign=-1),
}


@pytest.mark.parametrize("cause", PLANTS)
@settings(max_examples=4)
@given(setups(), st.data())
def test_a_planted_fault_is_named(cause, setup, data):
    right, options = setup
    fault = PLANTS[cause](right, options, data.draw)
    assert causes(fault, **options, dtypes=one_dtype(data)) == {cause}


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
@settings(max_examples=3)
@given(st.integers(8, 64), st.floats(1e4, 1e6), st.data())
def test_faults_under_scaling(scaling, pairs, base, data):
    options = {"base": base, "scaling": scaling, "dtypes": one_dtype(data)}
    right = ours(2 * pairs, base=base, scaling=scaling)
    for fn, cause in [
        (right, "pass"),
        (rope(2 * pairs, base), "missing scaling"),
        (shifted(right, 1), "position off by one"),
        (ours(2 * pairs, base=base * 7, scaling=scaling), "wrong base"),
    ]:
        assert causes(fn, 2 * pairs, **options) == {cause}


def test_it_says_what_it_measured():
    (result,) = rotary.diagnose(rope(128), 128, base=5e5, device="cpu", dtypes="bfloat16")
    assert result.detail.startswith("Its base is 10,000, not 500,000.")
    yarn = {"rope_type": "yarn", "factor": 64, "original_max_position_embeddings": 4096}
    explicit = yarn | {"attention_factor": 1.0}
    result = rotary.diagnose(ours(64, scaling=yarn), scaling=explicit, device="cpu")[0]
    assert result.cause == "wrong attention factor"
    assert "by 1.415888, not by 1." in result.detail


def test_tables_in_bf16_matter_only_to_a_wider_x():
    results = rotary.diagnose(ours(64, dtype=torch.bfloat16), dtypes=["float32", "bfloat16"])
    assert [result.cause for result in results] == ["low-precision tables", None]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, y: x,
        lambda x, y: y * 1.05,
        lambda x, y: y + 0.01 * torch.randn_like(y),
        lambda x, y: y.roll(1, dims=2),
        lambda x, y: y * math.nan,
        lambda x, y: y * 0,
        lambda x, y: y if x.is_contiguous() else -y,
        lambda x, y: None,
        lambda x, y: y.transpose(1, 2),
    ],
)
def test_it_says_unknown_when_nothing_fits(spoil):
    assert causes(lambda x, p: spoil(x, rope(16)(x, p)), 16, dtypes="float32") == {"unknown"}


def test_frequencies_that_no_base_gives_are_unknown():
    assert causes(ours(32, scaling=SCALINGS[0]), 32, dtypes="bfloat16") == {"unknown"}


def test_in_place_is_fine_and_a_stray_write_is_not():
    def in_place(x, positions):
        return x.copy_(rope(16)(x, positions))

    def underruns(x, positions):
        x.as_strided((), (), x.storage_offset() - 1).neg_()
        return in_place(x, positions)

    assert causes(in_place, 16) == {"pass"}
    assert causes(underruns, 16) == {"stray write"}
    assert causes(lambda x, p: in_place(x, p).clone(), 16) == {"stray write"}


@pytest.mark.needs("transformers")
def test_the_config_gives_the_rotated_width():
    config = {
        "model_type": "phi",
        "hidden_size": 2560,
        "partial_rotary_factor": 0.4,
        "rope_scaling": None,
    }
    assert causes(rope(32), 80, scaling=config) == {"pass"}
    assert causes(rope(80), 80, scaling=config, dtypes="float32") == {"wrong partial dimension"}


def test_a_short_table_needs_context():
    cos, sin = rotary.cos_sin(range(512), 64)

    def looks_up(x, positions):
        return rotary.rotate(x, cos[positions], sin[positions])

    assert "(set by context): IndexError" in rotary.diagnose(looks_up, device="cpu")[0].detail
    assert causes(looks_up, context=512) == {"pass"}
    for by in (1, -1):
        assert causes(shifted(looks_up, by), context=512) == {"position off by one"}


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("scaling", [None, *SCALINGS[:1], *SCALINGS[2:]])
def test_llama_in_transformers_is_right_until_its_frequencies_are_cast(scaling):
    from transformers import LlamaConfig
    from transformers.models.llama import modeling_llama as llama

    scaling = scaling and {k: v for k, v in scaling.items() if k != "max_position_embeddings"}
    config = LlamaConfig(rope_theta=5e5, rope_scaling=scaling, max_position_embeddings=16384)
    embedding = llama.LlamaRotaryEmbedding(config)

    def fn(x, positions):
        return llama.apply_rotary_pos_emb(x, x, *embedding(x, positions[None]), unsqueeze_dim=2)[0]

    assert causes(fn, 128, scaling=config) == {"pass"}
    embedding.to(torch.bfloat16)
    assert causes(fn, 128, scaling=config, dtypes="bfloat16") == {"low-precision frequencies"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fn": rotary.apply_rotary}, r"must be a function \(x, positions\)"),
        ({"head_dim": 10**9}, "head_dim must be a whole number from 2 to 4,096"),
        ({"rotary_dim": 66}, "rotary_dim must be a whole number from 2 to 64"),
        ({"head_dim": 7}, "rotary_dim must be even"),
        ({"context": 2**25}, "context must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rotary.diagnose(**{"fn": rope(64)} | arguments)
