"""Nothing that a sweep writes holds a value from the environment, and its scripts still work."""

import base64
import json
import os
import pickle
import re
import subprocess
import sys
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from explore import compare, race, secrets, sweep
from explore.measure.reproducers.pickles import pickled
from explore.measure.reproducers.sources import Source

VALUE = "s3cr3t-Zq81xT0kEn"

PROGRAM = """\
import base64, dataclasses, json, os, pathlib, pickle
ONCE = os.environ.pop("DEMO_ONCE")
import explore
from explore.measure.reproducers import pickles, sources

@dataclasses.dataclass
class Login:
    header: str

ENV = {**os.environ, "ADDED": "1"}
ENV["LATER"] = "2"
KEY = os.environ["DEMO_SETTING"]
CODE = int(os.getenv("DEMO_CODE"))
try:
    ENCODED = base64.b64encode(KEY.encode())
except NameError:
    ENCODED = b""

def log_in():
    return Login("Bearer " + os.environ["DEMO_SETTING"][:-2])

LOGIN = log_in()

def case(short=os.environ["DEMO_USER"]):
    sizes = [len(each) for each in (ENV["DEMO_USER"], KEY, ENCODED, LOGIN.header, ONCE, short)]
    raise ValueError(f"{sizes} {CODE % 7} {ENV['ADDED']}{ENV['LATER']}")

(result,) = explore.sweep(case, [{}])
source = sources.Source()
loading = pickles.pickled(pickle.dumps([ENV, ENCODED]), source.write)
print(json.dumps([result.detail, result.artifacts, loading]))
"""


def unpacked(expression):
    return zlib.decompress(base64.b64decode(re.search(r'"(.*)"', expression)[1]))


def test_globals_that_were_read_or_computed_from_the_environment(tmp_path):
    given = {
        "DEMO_SETTING": VALUE,
        "DEMO_CODE": "90417",
        "DEMO_USER": "zqbob",
        "DEMO_ONCE": "Xy7#q",
    }

    def python(text):
        (tmp_path / "script.py").write_text(text)
        command = [sys.executable, tmp_path / "script.py"]
        return subprocess.run(command, env=os.environ | given, capture_output=True, text=True)

    detail, artifacts, loading = json.loads(python(PROGRAM).stdout)
    written = f"{artifacts} {unpacked(loading)}"
    for value in [*given.values(), VALUE[:-2], base64.b64encode(VALUE.encode()).decode()]:
        assert value not in written
    assert detail == f"ValueError: [5, 17, 24, 22, 5, 5] {90417 % 7} 12"
    assert python(artifacts["reproducer"]).stderr.splitlines()[-1] == detail


@pytest.mark.quick
@pytest.mark.parametrize("how", ["raises", "raises late", "compares", "races"])
def test_a_value_inside_longer_text_or_a_message(monkeypatch, how):
    monkeypatch.setenv("DEMO_SETTING", VALUE)
    held = {"url": f"https://me:{VALUE}@example.invalid", "raw": VALUE.encode()}

    def fn():
        if how == "compares":
            return compare(held["url"], "other")
        raise ValueError("." * (280 if how == "raises late" else 0) + held["raw"].decode())

    (result,) = race({"fn": fn}) if how == "races" else sweep(fn, [{}])
    assert VALUE[:6] not in f"{result.detail} {result.artifacts}"
    with pytest.raises((ValueError, AssertionError), match=VALUE):
        exec(result.artifacts["reproducer"], {})


def test_what_a_dying_case_printed(monkeypatch):
    monkeypatch.setenv("DEMO_SETTING", VALUE)
    (result,) = sweep(lambda: (print(os.environ["DEMO_SETTING"]), os.abort()), [{}], isolate=True)
    assert result.artifacts["log"].startswith("${DEMO_SETTING}\n")


def test_short_settings_and_folders_are_not_secrets(monkeypatch, tmp_path):
    for name, value in {"DEMO_DEVICE": "cuda", "DEMO_HOME": tmp_path, "DEMO_KEY": "4711"}.items():
        monkeypatch.setenv(name, str(value))
    assert secrets.masked(f"cuda {tmp_path}/x 4711") == f"cuda {tmp_path}/x ${{DEMO_KEY}}"


texts = st.lists(st.text(max_size=4) | st.just(VALUE), max_size=4).map("".join)


@given(st.lists(texts | texts.map(str.encode) | st.binary(), max_size=4), st.integers(3, 5))
def test_source_and_pickles_give_the_same_data_back(data, protocol):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEMO_SETTING", VALUE)
        data = [data, data, dict(os.environ)]
        source, variables = Source(), {}
        written, loading = source.write(data), pickled(pickle.dumps(data, protocol), source.write)
        exec(f"{source}\nwritten, raw = {written}, {loading}", variables)
        assert variables["written"] == pickle.loads(variables["raw"]) == data
        assert VALUE not in f"{written} {variables['raw']}"
