"""Made-up secrets are planted by every route, and every stored byte is searched, decoded too."""

import base64
import contextlib
import html
import json
import os
import re
import zlib
from urllib.parse import quote, unquote

import pandas
import pytest
from driving import explore, markdown, parameters, stored, write_notebook
from hypothesis import given
from hypothesis import strategies as st

from explore import Result, Results, secrets, sweep

ROUTES = "inherited loaded given default printed raised case headline url command link saved axis"
ROUTES += " column caption"
PLANTED = {route: f"Zq81{route}7xT0kEn5v" for route in ROUTES.split()}
PLANTED |= {route: f"hf_{PLANTED[route]}abcdefg" for route in ("printed", "raised", "headline")}
PLANTED["case"] = "ghp_" + "Zq81case7x" * 4

CELLS = """\
import base64, os, subprocess, sys, explore, pandas
from IPython.display import HTML, display
---
os.environ["SERVICE_API_KEY"] = open("loaded").read()
for name in ("DEMO_TOKEN", "SERVICE_API_KEY"):
    value = os.environ[name]
    print(value, base64.b64encode(value.encode()), value[:14] + "...")
    display(HTML(f"<p>{value}</p>"), {"anything": value})
    subprocess.run(["echo", value], stdout=sys.__stdout__)
---
for piece in (open("printed").read()[:9], open("printed").read()[9:]):
    print(piece, end="", flush=True)
print("", api_token, password, open("url").read(), "the operator is wrong")
---
drawn = f"api_key={open('caption').read()}"
display({"image/svg+xml": f"<svg><text>{drawn}</text></svg>"}, raw=True, metadata={"alt": drawn})
pandas.DataFrame({"user": ["operator"], "api_key": [open("column").read()]})
---
def ask(key):
    raise ValueError(f"the operator refused {key} for {api_token}")

keys = [open("case").read(), open("case").read() + "2"]
explore.record(explore.sweep(ask, explore.grid(key=keys)), headline=open("headline").read())
---
raise RuntimeError(open("raised").read())"""


def decodings(text, depth=2):
    yield text
    if depth:
        plain = html.unescape(unquote(re.sub(r"\x1b\[[\d;]*m|</?span[^>]*>|\\n", "", text)))
        yield plain
        for run in set(re.findall(r"[A-Za-z0-9+/]{20,}", plain)):
            with contextlib.suppress(ValueError):
                raw = base64.b64decode(run + "==")
                with contextlib.suppress(zlib.error):
                    raw = zlib.decompress(raw, 47)
                yield from decodings(raw.decode("latin-1"), depth - 1)


def test_no_route_brings_a_secret_into_a_stored_run(tmp_path):
    for route, value in PLANTED.items():
        (tmp_path / route).write_text(value)
    (tmp_path / "url").write_text(f"postgres://me:{PLANTED['url']}@db.invalid/x")
    declared = f"api_token: str = ''\npassword: str = {PLANTED['default']!r}\nsource = ''"
    link = markdown(f"See <https://me:{PLANTED['command']}@example.invalid>.")
    write_notebook(tmp_path / "n.ipynb", link, parameters(declared), *CELLS.split("\n---\n"))
    write_notebook(tmp_path / "m.ipynb", parameters("api_token = ''"), "print(api_token)")
    plan = {
        "notebooks": [
            {"notebook": "n", "parameters": {"api_token": PLANTED["given"]}},
            {"notebook": "m", "matrix": {"api_token": [PLANTED["axis"]]}},
        ],
        "known": [{"check": "a", "note": "b", "expires": "2099-01-01"}],
    }
    plan["known"][0]["link"] = f"https://me:{PLANTED['link']}@example.invalid/1"
    (tmp_path / "plan.yaml").write_text(json.dumps(plan))
    case = {"access_key": PLANTED["saved"]}
    Results([Result("a/b", case, "python", "cpu", "pass")]).save(tmp_path / "saved.json")
    source = f"source=https://me:{PLANTED['command']}@example.invalid"
    variables = os.environ | {"DEMO_TOKEN": PLANTED["inherited"], "USER": "operator"}
    arguments = ["run", "-f", "plan.yaml", "-p", source, "--include", "saved.json"]
    done = explore(tmp_path, *arguments, env=variables)

    texts = {"the terminal": done.stdout + done.stderr}
    for path in filter(lambda path: path.is_file(), (tmp_path / "reports").rglob("*")):
        texts[path.name] = f"{path} {path.read_text()}"
    assert {"n.ipynb", "n.html", "n.csv", "run.json", "summary.md"} <= texts.keys(), done.stderr
    leaks = {
        (name, route)
        for name, text in texts.items()
        for decoded in decodings(text)
        for route in PLANTED
        if f"Zq81{route}" in decoded
    }
    assert leaks == set()
    ours = stored(tmp_path)["n"]
    assert ours["failure"]["message"] == "RuntimeError: ***"
    assert [r["detail"] for r in ours["results"]] == [
        "ValueError: the operator refused *** for ***"
    ] * 2
    assert "the operator is wrong" in texts["n.html"]


@pytest.mark.quick
def test_a_script_reads_its_secret_from_the_environment(monkeypatch):
    monkeypatch.setenv("DEMO_TOKEN", value := PLANTED["inherited"])
    held = {"url": f"https://me:{value}@example.invalid"}

    def fn():
        raise ValueError(held["url"])

    script = sweep(fn, [{}])[0].artifacts["reproducer"]
    assert value[:6] not in script
    with pytest.raises(ValueError, match=value):
        exec(script, {})


@pytest.mark.quick
@given(st.lists(st.from_regex(r"[a-z/+&<%]{3,9}", fullmatch=True), min_size=1, max_size=3))
def test_secrets_that_start_alike_and_hold_signs_are_masked_to_their_ends(endings):
    values = [f"Zq81abcdefgh{ending}0" for ending in endings]
    known = secrets.Secrets(("API_KEY", value) for value in values)
    for value in values:
        for shown in (value, value[:-1], html.escape(value), quote(value, safe="")):
            assert known.masked(f"({shown})") == "(${API_KEY})"


@pytest.mark.quick
def test_a_case_that_raises_megabytes_keeps_whole_words_from_the_start():
    def fn():
        raise ValueError(f"{PLANTED['case']} " * 50_000)

    trace = sweep(fn, [{}])[0].artifacts["traceback"]
    assert len(trace) < 250_000
    assert trace.count("ghp_") == trace.count(PLANTED["case"]) > 1000


@pytest.mark.quick
@given(st.from_regex(r"[a-z]{3,14}", fullmatch=True), st.sampled_from(["USER", "KEY", "A_TOKEN"]))
def test_an_ordinary_word_is_never_a_secret(word, name):
    text = f"the {word} fails on token {word}, with max_tokens=4096 and eos_token='</s>'"
    assert secrets.Secrets([(name, word)]).masked(text) == text


@pytest.mark.quick
@pytest.mark.parametrize(
    "data",
    [
        "first_token = hidden_states_layer0",
        Result("a/b", {"n": 1}, "python", "cpu", "wrong")._repr_html_(),
        "hf_Qwen2RotaryEmbeddingRef(token=token_ids_int64, per_token=use_fp8_scaling)",
        'print("Password: " + name + "!"); connect(password=args.password, api_key=my_key_2)',
        "pad_token='end_of_text'; tokens=batch*seq_len; the key Qwen2RotaryEmbedding",
        "layer  token      commit\n0      attention  0a1b2c3d4e5f60718293\n1      Qwen2Rotary",
        "import secrets\nfrom x0a1b2c3d4e5f6071 import y",
        "tokenizer='HuggingFaceTB/SmolLM2-135M'; http://localhost:8888/lab/@user",
        {"token": ["PyTorch", "GPT-4o", " attention"], "per_token": "dynamic_fp8"},
        {"DUMP_PASS": "copy-insertion", "TORCH_PIN": "2.9.0+cpu", "cache_key": "0a1b2c3d4e5f6071"},
    ],
    ids=range(10),
)
def test_the_words_of_our_field_are_left_alone(data):
    known = secrets.Secrets()
    assert (known.learn(data), known.without(data)) == (False, data)


@pytest.mark.quick
@pytest.mark.parametrize(
    "data",
    [
        {"hf_token_read": "Zq81abcdefgh12345678"},
        {"wandb_key": "Zq812c3d4e5f60718293a4b5c6d7e8f901234567"},
        {"api_keys": ["Zq81-words"]},
        {"credentials": {"key": "Zq81abcdefgh12345678"}},
        "host=db password=Zq81pw!x",
        "password: Zq81hunter2",
        "access_token=ya29.Zq81a0AfH6SMBx12345abcdefg",
        "Invalid token: Zq81abcd1234efgh5678.",
        'os.environ["OTHER_TOKEN"] = "Zq81literal"',
        'os.environ.setdefault("WANDB_API_KEY", "Zq81literal")',
        'token: Optional[str]  =  "Zq81abcd1234efgh5678"',
        "redis://:Zq81pw/x123@host/0",
        "run --password Zq81",
        "{'Cookie': 'theme=dark; sid=Zq81abcd1234'}",
        "Set-Cookie: sid=Zq81abcd1234; Path=/",
        {"DB_PASS": "Zq81!!"},
        {"CHAT_WEBHOOK_URL": "https://example.invalid/services/T0/B0/Zq81x7Kp2mW9rT4vB6nY"},
    ],
)
def test_a_secret_is_known_by_its_name_however_that_is_written(data):
    known = secrets.Secrets()
    assert known.learn(data)
    assert "Zq81" not in str(known.without(data))


TABLE = pandas.DataFrame(
    {
        "api_key": ["Zq81abcdefgh12345678", "Zq81" + "x7Kp2mW9" * 8],
        "user": ["a", "b"],
        "commit": ["0a1b2c3d4e5f60718293", "9f8e7d6c5b4a3f2e1d0c"],
        "Password": ["Zq81pw!", "Zq81hunter2"],
    }
)


@pytest.mark.quick
@pytest.mark.parametrize(
    "shown",
    [
        repr(TABLE),
        repr(TABLE.iloc[0]),
        repr(TABLE.T),
        TABLE.to_string(index=False),
        TABLE.to_csv(),
        TABLE.to_html(),
        TABLE.style.to_html(),
        "| API key              | commit               |\n|---|---|\n"
        "| Zq81abcdefgh12345678 | 0a1b2c3d4e5f60718293 |",
    ],
    ids=range(8),
)
def test_a_heading_gives_its_column_away_and_no_other(shown):
    masked = secrets.masked(shown)
    assert "Zq81" in shown
    assert "Zq81" not in masked
    assert masked.count("0a1b2c3d4e5f") == shown.count("0a1b2c3d4e5f")


@pytest.mark.quick
@pytest.mark.parametrize("value", [str(2**-17), "8x128x16384x64", "ampere_h16816gemm_128x128"])
def test_an_error_a_shape_or_a_kernel_is_no_secret_of_a_token_or_a_key(value):
    table = pandas.DataFrame({"tensor": ["key"], "per_token": [value]})
    for shown in (repr(table), table.to_html(), table.to_csv(), f"key_error={value}"):
        assert secrets.masked(shown) == shown
