import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from explore.errors import InputError
from explore.topics import fp8
from explore.topics.fp8.loaders import from_entries

T = fp8.generate("SMALLINT", seq=6, heads=3, head_dim=4)  # exact in every dtype
NAMED = T.named()
SUFFIXES = [".safetensors", ".npz", ".pt"]


def save(path, entries):
    if path.suffix == ".safetensors":
        safetensors.torch.save_file({k: x.contiguous().clone() for k, x in entries.items()}, path)
    elif path.suffix == ".npz":
        np.savez_compressed(path, **{k: np.asarray(x) for k, x in entries.items()})
    else:
        torch.save(entries, path)
    return path


def same(loaded):
    torch.testing.assert_close(loaded.named(), NAMED, rtol=0, atol=0)


@settings(max_examples=40)
@given(
    st.sampled_from(SUFFIXES),
    st.sampled_from(["q k v grad_out", "Q K V dO", "query key value grad_output", "q k v dout"]),
    st.sampled_from(["", "layers.3.attn.", "attn/"]),
    st.sampled_from([torch.float16, torch.float32, torch.float64]),
    st.sampled_from(["bhsd", "bshd"]),
)
def test_usual_names_dtypes_and_layouts(suffix, names, prefix, dtype, layout):
    tensors = [x.to(dtype).transpose(1, layout.index("h")) for x in NAMED.values()]
    entries = {prefix + name: x for name, x in zip(names.split(), tensors, strict=True)}
    with tempfile.TemporaryDirectory() as folder:
        same(fp8.load(save(Path(folder, f"é x{suffix}"), entries), layout=layout))


@pytest.mark.parametrize(
    "stored",
    [
        tuple(NAMED.values()),
        {"attn": NAMED, "mask": None},
        {name: torch.nn.Parameter(x.bfloat16()) for name, x in NAMED.items()},
        {name: x.to(torch.float8_e4m3fn) for name, x in NAMED.items()},
        {
            "qkv": torch.stack([T.q, T.k, T.v], 1).permute(0, 3, 1, 2, 4),
            "dO": T.grad_out.transpose(1, 2),
        },
    ],
    ids=["tuple", "nested", "parameters", "fp8", "packed"],
)
def test_what_people_give_to_torch_save(tmp_path, stored):
    same(fp8.load(save(tmp_path / "dump.PTH", stored)))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_options_in_the_file_reach_the_ranking(tmp_path, suffix):
    options = {"causal": True, "seqlens": [6, 2], "softmax_scale": 0.25}
    path = save(tmp_path / f"t{suffix}", NAMED | {k: torch.tensor(x) for k, x in options.items()})
    expected = fp8.rank(T, scalings="floor", name=path.name, **options)
    assert fp8.rank(str(path), scalings="floor") == expected
    assert fp8.rank(path, scalings="floor", causal=False) != expected


def test_other_names_are_asked_for(tmp_path):
    path = save(tmp_path / "t.npz", {"xq": T.q, "k": T.k, "v": T.v, "g": T.grad_out, "out": T.q})
    with pytest.raises(
        InputError, match=r"called q\. Expected q, k, v.*'xq' \(float32 \[2, 3, 6, 4"
    ):
        fp8.load(path)
    with pytest.raises(InputError, match=r"no 'xqq'\. Did you mean 'xq'"):
        fp8.load(path, keys={"q": "xqq"})
    with pytest.raises(InputError, match=r"Not understood.*'g'"):
        fp8.load(path, keys={"q": "xq"})
    same(fp8.load(path, keys={"q": "xq", "grad_out": "g"}))
    assert fp8.load(path, keys={"q": "xq", "g": None}).grad_out is None


@pytest.mark.parametrize(
    ("stored", "said"),
    [
        ({"0": NAMED, "1": NAMED}, r"Several entries could be q: '0.q'.*'1.q'"),
        (NAMED | {"v": T.v[:, :, :5]}, r"t.pt: v must have .*\[2, 3, 6, 4\]; found \[2, 3, 5, 4\]"),
        ({"qkv": T.q}, r"\[batch, seq, 3, heads, head_dim\]; found \[2, 3, 6, 4\]"),
        (NAMED | {"causal": T.q}, "causal must be a single value"),
        (T.q, r"Expected a dict.*found float32 \[2, 3, 6, 4\]"),
        ({}, "Found: nothing"),
    ],
)
def test_wrong_contents_say_what_was_found_and_expected(tmp_path, stored, said):
    with pytest.raises(InputError, match=said):
        fp8.load(save(tmp_path / "t.pt", stored))


class Touch:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_code_is_never_unpickled(tmp_path):
    marker = tmp_path / "ran"
    pickled = np.array([Touch(marker)], dtype=object)
    with pytest.raises(InputError, match="never unpickled"):
        fp8.load(save(tmp_path / "t.pt", NAMED | {"extra": Touch(marker)}))
    with pytest.raises(InputError, match="'q' must hold numbers; found object"):
        fp8.load(save(tmp_path / "t.npz", NAMED | {"q": pickled}))
    same(fp8.load(save(tmp_path / "t.npz", NAMED | {"extra": pickled}), keys={"extra": None}))
    assert not marker.exists()
    torch.load(tmp_path / "t.pt", weights_only=False)
    assert marker.exists()


@settings(max_examples=30)
@given(st.sampled_from(SUFFIXES), st.floats(0, 0.99), st.binary(max_size=8))
def test_a_file_that_was_cut_short_is_named(suffix, share, tail):
    with tempfile.TemporaryDirectory() as folder:
        path = save(Path(folder, f"cut{suffix}"), NAMED)
        whole = path.read_bytes()
        path.write_bytes(whole[: int(share * (len(whole) - 30))] + tail)
        with pytest.raises(InputError, match=f"cut{suffix}"):
            fp8.load(path)


def test_paths_that_are_no_such_file(tmp_path):
    (tmp_path / "t.csv").write_text("1,2")
    for name, said in [("absent.pt", "does not exist"), ("", "is a folder"), ("t.csv", ".npz")]:
        with pytest.raises(InputError, match=said):
            fp8.load(tmp_path / name)


@pytest.mark.parametrize("as_list", [False, True])
def test_naming_q_chooses_its_layer_and_no_other_lends_it_anything(tmp_path, as_list):
    layers = [NAMED | {"causal": True}, {"q": -T.q, "k": -T.k, "v": T.v}, NAMED]
    stored = layers if as_list else {str(i): layer for i, layer in enumerate(layers)}
    path = save(tmp_path / "t.pt", stored)
    second = fp8.load(path, keys={"q": "1.q"})
    assert torch.equal(second.k, -T.k)
    assert (second.grad_out, second.causal) == (None, False)
    assert fp8.load(path, keys={role: f"1.{role}" for role in "qkv"}).grad_out is None
    same(first := fp8.load(path, keys={"q": "0.q"}))
    assert first.causal


def test_arrays_in_order_and_options_in_the_metadata(tmp_path):
    np.savez(tmp_path / "t.npz", *NAMED.values())
    same(fp8.load(tmp_path / "t.npz"))
    metadata = {"causal": "True", "softmax_scale": "0.25", "seqlens": "[6, 2]", "format": "pt"}
    path = tmp_path / "t.safetensors"
    safetensors.torch.save_file({k: x.clone() for k, x in NAMED.items()}, path, metadata)
    t = fp8.load(path)
    assert (t.causal, t.softmax_scale, t.seqlens) == (True, 0.25, [6, 2])


@pytest.mark.parametrize("form", ["padded", "ragged", "ragged qkv"])
def test_cu_seqlens_are_read(tmp_path, form):
    ragged = {n: torch.cat([x[0], x[1, :, :2]], 1).transpose(0, 1) for n, x in NAMED.items()}
    if form == "ragged qkv":
        ragged["qkv"] = torch.stack([ragged.pop(name) for name in "qkv"], 1)
    entries = (NAMED if form == "padded" else ragged) | {"cu_seqlens": torch.tensor([0, 6, 8])}
    t = fp8.load(save(tmp_path / "t.pt", entries))
    assert t.seqlens == [6, 2]
    assert fp8.attention(t).errors == fp8.attention(T, seqlens=[6, 2]).errors


@settings(max_examples=40)
@given(
    st.lists(st.integers(2, 6), min_size=2, max_size=2),
    st.sampled_from(["tokens", "keys", "square", "causal"]),
    st.sampled_from([torch.bool, torch.int64, "added"]),
)
def test_a_mask_becomes_lengths_and_causality(lengths, form, dtype):
    real = torch.arange(6) < torch.tensor(lengths)[:, None]
    keys = real[:, None, None]
    square = keys.expand(2, 1, 6, 6)
    mask = {"tokens": real, "keys": keys, "square": square, "causal": square.tril()}[form]
    mask = torch.where(mask, 0, -torch.inf) if dtype == "added" else mask.to(dtype)
    t = from_entries(NAMED | {"attention_mask": mask}, "t")
    assert (t.seqlens, t.causal) == (lengths, form == "causal")


@pytest.mark.parametrize(
    ("extra", "said", "keys"),
    [
        ({"mask": torch.tensor([[0, 1, 1, 1, 1, 1]] * 2)}, "at the end", "attention_mask"),
        ({"mask": torch.ones(6, 6).tril().triu(-2).bool()}, "no other", "attention_mask"),
        ({"attn_mask": -torch.arange(36.0).view(6, 6)}, "no other", "attention_mask"),
        ({"scale": 0.25}, "Not understood.*'scale'", "scale"),
    ],
    ids=["left padding", "window", "bias", "scale"],
)
def test_what_would_change_the_answer_is_never_passed_over(tmp_path, extra, said, keys):
    path = save(tmp_path / "t.pt", NAMED | extra)
    with pytest.raises(InputError, match=said):
        fp8.load(path)
    same(fp8.load(path, keys={keys: None}))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("attn_bias", torch.ones(1, 3, 6, 6).tril(), torch.zeros(6, 6)),
        ("window_size", (4, 0), (-1, -1)),
        ("sliding_window", 4, None),
        ("softcap", 30.0, 0.0),
        ("alibi_slopes", torch.ones(3), None),
        ("dropout_p", 0.1, 0.0),
        ("attn.sinks", torch.zeros(3), None),
        ("block_table", torch.zeros(2, 1), None),
        ("cache_seqlens", [6, 2], None),
        ("d_scale_qkv", 0.5, None),
        ("lengths", [6, 2], None),
        ("attn_type", "causal", None),
        ("k_scale", 0.5, 1.0),
        ("layout", "sbhd", "BHSD"),
    ],
)
def test_an_option_that_the_kernel_lacks_is_refused_unless_it_is_off(tmp_path, name, on, off):
    path = save(tmp_path / "t.pt", NAMED | {name: on, "max_seqlen_q": 6})
    with pytest.raises(InputError, match=name):
        fp8.load(path)
    same(fp8.load(path, keys={name: None}))
    same(fp8.load(save(path, NAMED | {name: off})))


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 3, 6, 1)])
def test_fp8_codes_are_multiplied_by_their_scales(tmp_path, shape, layout):
    def stored(x):
        return x.transpose(1, layout.index("h")) if x.ndim == 4 else x

    scale = 2.0 ** torch.randint(-3, 3, shape, generator=torch.Generator().manual_seed(0))
    factor = scale if len(shape) == 4 else scale[..., None, None]
    codes = {"k": (T.k / factor).to(torch.float8_e4m3fn), "v": (T.v * 4).to(torch.float8_e5m2)}
    entries = NAMED | codes | {"k_scale": scale, "descale_v": torch.tensor(0.25)}
    path = save(tmp_path / "t.pt", {name: stored(x) for name, x in entries.items()})
    same(fp8.load(path, layout=layout))
    with pytest.raises(InputError, match="'k_scale' must be one number"):
        fp8.load(save(path, entries | {"k_scale": torch.ones(5)}))


@pytest.mark.parametrize("bits", [torch.uint16, torch.int16])
def test_bf16_bits_are_not_read_as_integers(tmp_path, bits):
    entries = {name: x.bfloat16().view(bits) for name, x in NAMED.items()}
    with pytest.raises(InputError, match=r"view\(torch.bfloat16\)"):
        fp8.load(save(tmp_path / "t.npz", entries))
    with pytest.raises(InputError, match="bits of floats"):
        fp8.attention(**entries)
    same(fp8.load(save(tmp_path / "t.npz", {n: x.to(torch.int16) for n, x in NAMED.items()})))


def test_one_query_with_its_cache_and_mask():
    mask = torch.arange(6) < torch.tensor([[6], [2]])
    t = from_entries({"q": T.q[:, :, :1], "k": T.k, "v": T.v, "attention_mask": mask}, "t")
    assert (t.seqlens, t.q.shape[2]) == ([6, 2], 1)


@pytest.mark.parametrize("stated", [{"qkv_layout": "bshd_bshd_bshd"}, {"tensor_layout": "NHD"}])
def test_a_stated_layout_is_used(stated):
    entries = {name: x.transpose(1, 2) for name, x in NAMED.items()} | stated
    same(from_entries(entries, "t"))
    with pytest.raises(InputError, match="but the layout is given as 'bhsd'"):
        from_entries(entries, "t", layout="bhsd")


def test_torchs_is_causal_is_not_taken_for_a_cache():
    entries = {"query": T.q[:, :, :2], "key": T.k, "value": T.v, "is_causal": True}
    with pytest.raises(InputError, match="is_causal puts the queries at the first keys"):
        from_entries(entries, "t")
    assert from_entries(entries, "t", {"causal": "is_causal"}).causal
    assert from_entries(entries | {"query": T.q}, "t").causal


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        ({"mask": (torch.arange(6) < torch.tensor([[3], [6]]))[:, None]}, "The mask"),
        ({"q": torch.ones(2, 2, 1, 4), "cu_seqlens_q": torch.arange(3)}, "counts queries"),
        (dict.fromkeys("qkv") | {"qkv": torch.ones(1, 2, 3, 6, 4), "layout": "bhsd"}, "Packed"),
    ],
)
def test_what_has_another_reading_is_refused(entries, said):
    with pytest.raises(InputError, match=said):
        from_entries(dict.fromkeys("qkv", torch.ones(2, 2, 6, 4)) | entries, "file")


def test_a_causal_mask_for_as_many_sequences_as_tokens():
    entries = dict.fromkeys("qkv", torch.ones(4, 1, 4, 2)) | {"mask": torch.ones(4, 4).tril() > 0}
    with pytest.raises(InputError, match="padding or causal"):
        from_entries(entries, "file")


def test_a_layout_is_not_applied_twice():
    q, k, v, grad_out = (x.transpose(1, 2) for x in NAMED.values())
    options = {"layout": "bshd", "recipes": list(fp8.RECIPES)[:1], "scalings": "exact"}
    whole = fp8.rank(q, k, v, grad_out, **options)
    again = fp8.rank(fp8.Tensors(q, k, v, layout="bshd"), grad_out=grad_out, **options)
    assert again.best.metrics == whole.best.metrics
