import contextlib
import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from explore.batch.plans import parameters
from explore.batch.plans.parameters import declared_parameters
from explore.errors import InputError


def parse(declaration, text):
    return parameters.parse(declared_parameters(declaration)["x"], text)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("declaration", "text", "expected"),
    [
        ("x: bool = True", "false", False),
        ("x = True", "No", False),
        ("x = False", "TRUE", True),
        ("x = False", "1", True),
        ("x: int = 1", " 010 ", 10),
        ("x: int = 1", "1_024", 1024),
        ("x: int = 1", "1e3", 1000),
        ("x = 1", "0.5", 0.5),
        ("x = 1", "1e3", 1000),
        ("x = [1, 2]", "1, 0.5", [1, 0.5]),
        ("x = ((1, 2),)", "[[0.5, 3]]", ((0.5, 3),)),
        ("x = 2**-10", "1", 1.0),
        ("x: float = 1", "1e-5", 1e-5),
        ("x = 0.5", "2", 2.0),
        ("x = 0.5", "-inf", -math.inf),
        ("x: str = ''", "007", "007"),
        ("x = 'a'", "a=b # [c]", "a=b # [c]"),
        ("x: list[int] = []", "[4,8]", [4, 8]),
        ("x = [1, 2]", "4, 8", [4, 8]),
        ("x = [1, 2]", "64,128", [64, 128]),
        ("x = [1, 2]", "4", [4]),
        ("x = [1, 2]", "[]", []),
        ("x = [0.1, 1]", "[1e-5, 2]", [1e-5, 2.0]),
        ("x: list[str] = []", "[no, 1.10, 1:30]", ["no", "1.10", "1:30"]),
        ("x: list[str] = []", "lazy,eager", ["lazy", "eager"]),
        ("x: list[bool] = []", "[true, off]", [True, False]),
        ("x = (2, 3)", "(4, 5, 6)", (4, 5, 6)),
        ("x: list[tuple[int, int]] = []", "[[1, 2], (3, 4)]", [(1, 2), (3, 4)]),
        ("x: dict[str, float] = {}", "{a: 1e-3}", {"a": 1e-3}),
        ("x: dict[int, str] = {}", "{1: a}", {1: "a"}),
        ("x: int | None = 3", "none", None),
        ("x: 'Optional[int]' = None", "4", 4),
        ("x: str | None = None", "1.10", "1.10"),
        ("x: str | None = None", "[draft]", "[draft]"),
        ("x: str | None = None", "a, b", "a, b"),
        ("x: typing.Literal['a', 'b'] = 'a'", "b", "b"),
        ("x: Literal[16, 32] = 16", "32", 32),
        ("x: list[Literal['a', 'b']] | None = None", "b", ["b"]),
        ("x = {1: 2}", "{1: 5}", {1: 5}),
        ("x = {1, 2}", "{3,4}", {3, 4}),
        ("home = %env HOME\nx = 1", "2", 2),
        ("x = None", "false", False),
        ("x = None", "[4,8]", [4, 8]),
        ("x = None", "1e-5", 1e-5),
        ("x = None", "some text", "some text"),
        ("x = 2**10", "1e3", 1000),
        ("x = 7 // 2", "3", 3),
        ("x = 1 / 3", "3", 3.0),
        ("x: MyAlias = 3", "12", 12),
        ("%matplotlib inline\ny, x = 1, 2.0", "3", 3.0),
        ("x: Path | None = None", "dump/ü 1", Path.cwd() / "dump/ü 1"),
        ("x = Path('a')", "~/2024", Path.home() / "2024"),
    ],
)
def test_values_as_people_type_them(declaration, text, expected):
    assert repr(parse(declaration, text)) == repr(expected)


@pytest.mark.parametrize(
    ("declaration", "text"),
    [
        ("x: int = 1", "four"),
        ("x: int = 1", "1.5"),
        ("x: int = 1", "true"),
        ("x: int = 1", "1,024"),
        ("x: int = 1", ""),
        ("x = 2**10", "many"),
        ("x = 1", "true"),
        ("x: float = 1", "0,5"),
        ("x: bool = True", "maybe"),
        ("x: PositiveInt = 1", "0"),
        ("x: list[int] = []", "[4, eight]"),
        ("x: list[int] = []", "[4, 8"),
        ("x: list[int] = []", "[True]"),
        ("x: list[str] = []", "[a, b"),
        ("x: tuple[int, int] = (1, 2)", "1,2,3"),
        ("x: Literal['a', 'b'] = 'a'", "c"),
        ("x: list = []", "[&a [*a]]"),
        ("x = {'a': 1}", "{a:2,b:3}"),
    ],
)
def test_a_wrong_type_names_the_parameter_and_the_type(declaration, text):
    with pytest.raises(InputError, match=r"x=.* does not fit its type, "):
        parse(declaration, text)


def test_the_home_of_nobody_is_a_clear_error():
    with pytest.raises(InputError, match="unknown user"):
        parse("x = Path('a')", "~no-such-user/data")


def test_text_does_not_silently_replace_an_object():
    with pytest.raises(InputError, match=r"as text, in place of torch\.float32"):
        parse("x = torch.float32", "torch.half")


def test_defaults_that_use_a_changed_parameter_follow_it():
    cell = "d = 64\nhidden = 4 * d\nwide = 2 * hidden\nfixed = d + 1"
    scope = {}
    exec(
        f"{cell}\n{parameters.assignments({'d': 128, 'fixed': 5}, declared_parameters(cell))}",
        scope,
    )
    assert (scope["hidden"], scope["wide"], scope["fixed"]) == (512, 1024, 5)


def test_the_cell_is_read_and_never_executed(tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    found = declared_parameters(f"a: {trap} = 1  # how many\nb = {trap}\nc = '# no comment'")
    assert [(p.name, p.help) for p in found.values()] == [("a", "how many"), ("b", ""), ("c", "")]
    assert not list(tmp_path.iterdir())


scalars = st.integers() | st.floats(allow_nan=False) | st.booleans() | st.none() | st.text()
nests = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@given(nests | st.tuples(scalars) | st.just(Path("/a'b")))
def test_the_injected_cell_gives_back_the_value_and_runs_nothing_else(value):
    scope = {}
    exec(parameters.assignments({"x": value}), scope)
    assert repr(scope["x"]) == repr(value)
    json.dumps(parameters.to_json(value), allow_nan=False)


@given(st.lists(st.integers() | st.floats(allow_nan=False) | st.booleans() | st.text()))
def test_a_list_written_as_python_is_read_back(items):
    assert repr(parse("x: list = []", repr(items))) == repr(items)


@pytest.mark.parametrize("kind", ["Any", "int", "list[int]", "dict", "str | None", "set[Path]"])
@given(st.text("[]{}(),:'\"#&*!-?~ \n\x00ae10.\\", max_size=12))
def test_any_text_is_a_value_or_a_clear_error(kind, text):
    with contextlib.suppress(InputError):
        compile(parameters.assignments({"x": parse(f"x: {kind} = None", text)}), "cell", "exec")


def test_an_enormous_value_is_refused():
    with pytest.raises(InputError, match="over 100,000 characters"):
        parse("x = None", "[" * 200_000)
