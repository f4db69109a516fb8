"""`load_dump`, on real dumps and on what people and full disks make of them."""

import contextlib
import gzip
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from coloring_samples import (
    NVSHMEM,
    RELEASES,
    SAMPLES,
    copied,
    only,
    proto_file,
    text_file,
    verdicts,
)
from hypothesis import given
from hypothesis import strategies as st

from explore.errors import InputError
from explore.topics import coloring
from explore.topics.coloring.assignment import Allocation, Value
from explore.topics.coloring.dump import loader, proto_format, text_format

pytestmark = pytest.mark.needs("google.protobuf")


@pytest.mark.quick
@pytest.mark.parametrize("release", RELEASES)
def test_text_and_proto_give_the_same_allocations(release):
    text, proto = only(text_file(release)), only(proto_file(release))
    assert text.graph is None and proto.graph is not None
    assert text.allocations == proto.allocations == only(SAMPLES / release).allocations
    assert text.name == proto.name == "loop"

    listed = re.findall(r"size (\d+), color (\d+)", text_file(release).read_text())
    assert {int(color) for _, color in listed} == {RELEASES[release]}
    assert proto.collective_bytes == sum(int(size) for size, _ in listed)
    parameters = {a.parameter_number: a.size for a in proto.allocations if a.is_parameter}
    assert parameters == {0: 256, 1: 256, 2: 1}


def test_text_says_which_flag_dumps_the_graph():
    text = only(text_file())
    for ask in (coloring.explain, coloring.show_graph, lambda a: a.copies, lambda a: a.space("p")):
        with pytest.raises(InputError, match="--xla_dump_hlo_as_proto"):
            ask(text)
    results = coloring.audit(text)
    assert verdicts(results) == {"operands": "skipped", "parameters": "hazard", "heap": "measured"}
    assert "--xla_dump_hlo_as_proto" in results[0].detail


def test_no_compiler_is_needed_and_text_needs_no_protobuf():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(sys.argv[2:]))\n"
        "from explore.topics import coloring\n"
        "print(coloring.audit(coloring.load_dump(sys.argv[1])).counts()['hazard'])"
    )
    absent = ["jax", "jaxlib", "torch"]
    for path, blocked in ((proto_file(), absent), (text_file(), [*absent, "google.protobuf"])):
        command = [sys.executable, "-c", script, path, *blocked]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.stdout == "1\n", done.stderr


def test_a_folder_of_many_modules(tmp_path):
    for number, name, source in [
        (3, "jit_step", text_file()),
        (5, "jit_step", text_file("0.12.1")),
        (12, "jit_f.2", text_file("0.11.2")),
        (14, "loop", proto_file()),
    ]:
        renamed = source.name.replace("0000.loop", f"{number:04}.{name}")
        shutil.copy(source, tmp_path / renamed)
        (tmp_path / f"._{renamed}").write_bytes(b"\0\5\26\7")
    (tmp_path / "module_0020.never_finished.before_optimizations.txt").write_text("HloModule x")
    modules = coloring.load_dump(str(tmp_path))
    assert list(modules) == ["module_0003.jit_step", "module_0005.jit_step", "jit_f.2", "loop"]
    assert [r.case["module"] for r in coloring.audit(modules)][::3] == list(modules)
    assert modules["module_0005.jit_step"].allocations == only(text_file("0.12.1")).allocations


def test_a_folder_for_each_rank(tmp_path):
    for rank in ("rank 0", "rank 1"):
        copied("0.10.0", tmp_path / rank)
    assert list(coloring.load_dump(tmp_path)) == ["rank 0/loop", "rank 1/loop"]


@pytest.mark.parametrize(
    "damage", [lambda path: path.write_bytes(path.read_bytes()[:100]), Path.unlink]
)
def test_a_rank_that_cannot_be_read_is_an_error_of_the_audit(tmp_path, damage):
    for rank in ("rank 0", "rank 1"):
        copied("0.10.0", tmp_path / rank)
    (tmp_path / "rank 1/module_0000.loop.before_optimizations.txt").write_text("HloModule loop")
    for path in list((tmp_path / "rank 1").glob("*after_optimizations*")):
        damage(path)
    with pytest.warns(UserWarning, match="rank 1"):
        results = coloring.audit(coloring.load_dump(tmp_path))
    (error,) = results.where(verdict="error")
    assert (error.case, len(results)) == ({"module": "rank 1/module_0000.loop"}, 4)


def test_any_file_of_a_module_opens_it():
    assert only(next((SAMPLES / "0.10.0").glob("*live-range.txt"))) == only(SAMPLES / "0.10.0")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"\n{text.strip()}".encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: f"{text}\nTotal bytes used: 1 (1B)\n\nUsed values:\n<0 x @0>\n".encode(),
        lambda text: (
            f"{text} reused by buffers of a different color:\n  value: <6 f{{1}} @0> (color=0)\n"
        ).encode(),
    ],
)
def test_text_as_it_gets_saved(save, tmp_path):
    (tmp_path / "from a colleague").write_bytes(save(text_file("0.11.2").read_text()))
    assert only(tmp_path / "from a colleague").allocations == only(SAMPLES / "0.11.2").allocations


def test_a_compressed_proto(tmp_path):
    (tmp_path / f"{proto_file().name}.gz").write_bytes(gzip.compress(proto_file().read_bytes()))
    assert only(tmp_path).instructions == only(proto_file()).instructions


def test_a_dump_from_the_cpu_is_not_called_clean(tmp_path):
    path = proto_file("0.12.1")
    shutil.copy(path, tmp_path / path.name.replace("sm_9.0a_gpu", "cpu"))
    results = coloring.audit(only(tmp_path))
    assert verdicts(results) == {"operands": "skipped", "parameters": "skipped", "heap": "measured"}
    assert "compiled for the CPU" in results[0].detail


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is truncated"),
        (b"name,size\nx,4\n", "is neither"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "is neither"),
        (b"HloModule m\nENTRY e { ROOT c = f32[] constant(1) }", "is neither"),
        (proto_file().read_bytes()[:5000], "truncated"),
        (text_file().read_bytes()[:1000], "truncated"),
        (gzip.compress(text_file().read_bytes())[:300], "truncated"),
        (text_file().read_bytes().replace(b"size 256", b"size big", 1), "damaged: line 2"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_bad_file_is_named_as_such(content, said, tmp_path):
    (tmp_path / "suspect.bin").write_bytes(content)
    with pytest.raises(InputError, match=f"suspect.bin .*{said}"):
        coloring.load_dump(tmp_path / "suspect.bin")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_named_as_one(kind, tmp_path):
    with pytest.raises(InputError, match="unpack it"):
        coloring.load_dump(shutil.make_archive(tmp_path / "dump", kind, SAMPLES / "0.10.0"))


def test_a_wrong_path_says_how_to_dump(tmp_path):
    for path in (tmp_path, tmp_path / "absent", ""):
        with pytest.raises(InputError, match="--xla_dump_to"):
            coloring.load_dump(path)


def test_a_truncated_proto_falls_back_to_the_text_with_a_warning(tmp_path):
    (copied("0.10.0", tmp_path) / proto_file().name).write_bytes(proto_file().read_bytes()[:900])
    with pytest.warns(UserWarning, match=r"hlo\.pb is truncated"):
        assert only(tmp_path).allocations == only(text_file()).allocations


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(loader.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        coloring.load_dump(tmp_path / "huge")
    monkeypatch.setattr(loader, "MAX_FILE_BYTES", 2**20)
    (tmp_path / "packed").write_bytes(gzip.compress(bytes(2**23)))
    with pytest.raises(InputError, match="limit of 1 MiB"):
        coloring.load_dump(tmp_path / "packed")


@pytest.mark.parametrize("release", RELEASES)
def test_every_cut_of_the_text_is_noticed_beside_its_live_ranges(release):
    text, ranges = text_file(release).read_text(), next((SAMPLES / release).glob("*range.txt"))
    assert not text_format.read_assignment("m", text, "", ranges.read_text()).may_be_cut
    for end in range(len(text.splitlines())):
        with pytest.raises(text_format.DamagedError, match="truncated"):
            text_format.read_assignment("m", first_lines(text, end), "", ranges.read_text())
    for end in range(len(text_format.HEADER), text.rindex("]"), 7):
        with pytest.raises(text_format.DamagedError, match="truncated"):
            text_format.read_assignment("m", text[:end], "", ranges.read_text())


def first_lines(text, count):
    return "".join(text.splitlines(keepends=True)[:count])


def test_text_that_nothing_vouches_for_never_passes(tmp_path):
    text = text_file("0.12.1").read_text()
    for end in range(len(text.splitlines()) + 1):
        (tmp_path / "alone.txt").write_text(first_lines(text, end))
        with contextlib.suppress(InputError):
            results = coloring.audit(only(tmp_path / "alone.txt"))
            assert results.counts() == {"skipped": 2, "measured": 1}
    assert "a cut would hide" in results[1].detail and "a cut would hide" in results[2].detail
    assert "nothing shows" in coloring.diff(text_file(), tmp_path / "alone.txt").index[0]
    assert verdicts(coloring.audit(only(text_file("0.12.1"))))["parameters"] == "pass"


@pytest.mark.needs("jaxlib")
@pytest.mark.needs("jax_plugins")
@pytest.mark.filterwarnings("ignore:.*truncated")
def test_a_rank_s_text_that_is_cut_at_any_line_is_an_error(tmp_path):
    coloring.compile_hlo(coloring.PROGRAMS["mixed"], flags=NVSHMEM, dump_to=tmp_path / "xla")
    (whole,), (listing,) = (
        list(tmp_path.glob(f"xla/*-{end}.txt")) for end in ("assignment", "values")
    )
    for rank in "01":
        (tmp_path / "job" / rank).mkdir(parents=True)
        cut, beside = (
            Path(shutil.copy(path, tmp_path / "job" / rank)) for path in (whole, listing)
        )

    def errors():
        results = coloring.audit(coloring.load_dump(tmp_path / "job")).where(verdict="error")
        return [result.case["module"] for result in results]

    assert errors() == []
    for has_listing in (True, False):  # a process that dies as it writes leaves no later file
        if not has_listing:
            beside.unlink()
        for end in range(len(whole.read_text().splitlines())):
            cut.write_text(first_lines(whole.read_text(), end))
            assert errors() == ["1/module_0000.mixed"], end


def test_diff_has_a_row_for_a_module_that_it_cannot_read_and_claims_no_saving(tmp_path):
    for side, release in (("old", "0.10.0"), ("new", "0.12.1")):
        for rank in "01":
            copied(release, tmp_path / side / rank)
    for path in (tmp_path / "new/1").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    with pytest.warns(UserWarning, match="truncated"):
        changes = coloring.diff(tmp_path / "old", tmp_path / "new")
    assert changes.index[0] == "1/loop: could not be read whole"
    assert changes.iloc[0].isna().all()
    assert changes["heap_change"].sum() == 2576 - (16 + 16 + 512)  # of rank 0, from its texts


@given(st.integers(0, len(proto_file().read_bytes()) - 1))
def test_every_cut_of_the_proto_is_noticed_or_loses_nothing(cut):
    with contextlib.suppress(text_format.DamagedError):
        read = proto_format.read_assignment(
            proto_format.parse(proto_file().read_bytes()[:cut]), None, {}
        )
        assert read.allocations == only(proto_file()).allocations


@given(st.sampled_from([proto_file(), text_file()]), st.data())
def test_damage_is_read_or_refused_and_never_a_traceback(tmp_path_factory, source, data):
    content = bytearray(source.read_bytes())
    edits = st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255))
    for place, byte in data.draw(st.lists(edits, min_size=1, max_size=4)):
        content[place] = byte
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content)
    try:
        with warnings.catch_warnings(action="error"):
            assert len(coloring.audit(coloring.load_dump(path))) == 3
    except InputError as error:
        assert str(path) in str(error)


NAMES = st.from_regex(r"[a-z_][a-z0-9_.-]{0,12}", fullmatch=True)
SHAPES = {
    "f32[]": "f32[]",
    "bf16[2,3]{1,0:S(7)}": "bf16[2,3]",
    "(s32[], u8[4]{0})": "(s32[], u8[4])",
}
SLOTS = st.tuples(
    NAMES,
    st.lists(st.integers(0, 99), max_size=2).map(tuple),
    st.sampled_from(list(SHAPES)),
    st.integers(0, 2**40),
    st.integers(0, 2**40),
)
BLOCKS = st.tuples(
    st.sampled_from([0, 1, 2, 7]),
    st.none() | st.integers(0, 99),
    st.lists(SLOTS, min_size=1, max_size=4),
)


@given(st.lists(BLOCKS, min_size=1, max_size=4), st.sampled_from(["", ", page 0"]))
def test_text_round_trips(blocks, page):
    lines, expected = [text_format.HEADER], []
    for number, (color, parameter, slots) in enumerate(blocks):
        end = max(offset + size for *_, offset, size in slots)
        role = f", parameter {parameter}, shape |f32[]| at ShapeIndex {{}}" * (
            parameter is not None
        )
        lines.append(
            f"allocation {number}: size {end}{f', color {color}' * bool(color)}{page}{role}:"
        )
        values = []
        for name, index, shape, offset, size in slots:
            place = f"{name}{{{','.join(map(str, index))}}}" if index else name
            values.append(Value(len(lines), name, index, SHAPES[shape], offset, size, color))
            lines.append(
                f" value: <{len(lines)} {place} @{color}> (size={size},offset={offset}): {shape}"
            )
        expected.append(Allocation(number, end, color, tuple(values), parameter))
    assert text_format.read_assignment("m", "\n".join(lines)).allocations == tuple(expected)


@pytest.mark.parametrize("release", RELEASES)
def test_a_lone_proto_has_lifetimes_that_cover_xlas(release, tmp_path):
    def lifetimes(assignment):
        values = (v for a in assignment.allocations if not a.is_thread_local for v in a.values)
        return {value.name: value.lifetime for value in values if value.is_array}

    alone = only(shutil.copy(proto_file(release), tmp_path))
    derived, xlas = lifetimes(alone), lifetimes(only(SAMPLES / release))
    assert all(derived.values()) and all(xlas.values())
    # The steps are numbered a little differently, so compare who is alive together.
    apart = [(a, b) for a in xlas for b in xlas if xlas[a][1] < xlas[b][0]]
    assert len(apart) > 50
    assert [(a, b) for a, b in apart if derived[a][0] > derived[b][0]] == []
    order = list(alone.instructions)
    assert derived["wrapped_sine"][0] == order.index("wrapped_sine")
    assert derived["wrapped_sine"][1] >= order.index("all-reduce-start")
    assert derived["p"] == (0, len(order))
