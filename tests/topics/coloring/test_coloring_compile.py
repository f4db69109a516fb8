"""`compile_hlo` and `compile_jax`, on the real compiler."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from coloring_samples import LOOP, NEEDS_COMPILER, NVSHMEM, USER_BUFFERS, module, only, verdicts
from hypothesis import given
from hypothesis import strategies as st

from explore.errors import InputError
from explore.running.outcomes import Outcome
from explore.topics import coloring
from explore.topics.coloring.compiler import compilation, hlo_text, toolchain

pytestmark = NEEDS_COMPILER
MIXED = coloring.PROGRAMS["mixed"]
STABLEHLO = """module @sums attributes {mhlo.num_replicas = 2 : i32} {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    %0 = stablehlo.custom_call @my_kernel(%x) : (tensor<8xf32>) -> tensor<8xf32>
    %1 = "stablehlo.all_reduce"(%0) ({
      ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        %s = stablehlo.add %a, %b : tensor<f32>
        stablehlo.return %s : tensor<f32>
    }) {replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>} : (tensor<8xf32>) -> tensor<8xf32>
    return %1 : tensor<8xf32>
  }
}"""


@pytest.mark.parametrize("target", coloring.TARGETS)
def test_mixed_has_one_collective_allocation(target, tmp_path):
    folder = tmp_path / 'a "dump" here'
    mixed = coloring.compile_hlo(MIXED, flags=NVSHMEM, target=target.lower(), dump_to=folder)
    (collective,) = [each for each in mixed.allocations if each.color]
    assert (collective.size, collective.color, collective.is_parameter) == (8192, 1, False)
    small, gather, big = (op for op in mixed.instructions.values() if op.collective)
    assert {value.name for value in collective.values} == {small.name, *small.operands}
    assert (small.space, small.uses_nvshmem) == (1, True)
    assert (gather.spaces[-1], big.space, big.uses_nvshmem) == (0, 0, False)
    assert (mixed.output_memory_kinds, mixed.copies, mixed.warnings) == (("device",), (), ())

    major = coloring.TARGETS[target].capability[0]
    assert only(next(folder.glob(f"*sm_{major}.*-assignment.txt"))).allocations == mixed.allocations
    with pytest.raises(InputError, match="already holds a dump"):
        coloring.compile_hlo(MIXED, dump_to=folder)


@pytest.mark.parametrize("flags", [NVSHMEM, USER_BUFFERS], ids=["nvshmem", "user buffers"])
def test_spaces_and_values_agree_with_xlas_own_listings(flags, tmp_path):
    compiled = coloring.compile_hlo(LOOP, flags=flags, dump_to=tmp_path)
    positions = {}
    listing = next(tmp_path.glob("*-values.txt")).read_text()
    for value, places in re.findall(r"<(\d+) .*\n positions:\n((?:  .*\n)*)", listing):
        for place in places.splitlines():
            positions.setdefault(place.split()[0], set()).add(int(value))
    arrays = {v.id for each in compiled.allocations for v in each.values if v.is_array}
    assert len(compiled.instructions) > 30
    for name, op in compiled.instructions.items():
        assert {value.id for value in op.values} == positions[name] & arrays, name
        shape = re.search(rf"%{re.escape(name)} = (.*?) {op.opcode}\(", compiled.hlo)[1]
        layouts = re.findall(r"\w+\[[\d,]*\](\{[^}]*\})?", shape)
        assert op.spaces == tuple(int("S(1)" in layout) for layout in layouts), name


def test_inserted_copies_are_listed_with_their_spaces():
    text = module("p = f32[8] parameter(0)", "ROOT r = f32[8] all-reduce(p), to_apply=add")
    (copy,) = coloring.compile_hlo(text, flags=USER_BUFFERS).copies
    assert (copy.operand, copy.from_space, copy.to_space, copy.size) == ("p", 0, 1, 32)


def test_a_pinned_output_has_its_own_memory_kind():
    text = module(
        "p = f32[8] parameter(0)",
        "n = f32[8] negate(p)",
        'h = f32[8] custom-call(n), custom_call_target="MoveToHost"',
        "ROOT t = (f32[8], f32[8]) tuple(p, h)",
        header=", entry_computation_layout={(f32[8]{0})->(f32[8]{0}, f32[8]{0:S(5)})}",
    )
    compiled = coloring.compile_hlo(text)
    assert compiled.output_memory_kinds == ("device", "pinned_host")
    assert (compiled.root.spaces, compiled.root.space) == ((0, 5), None)
    assert compiled.collective_bytes == 0


def test_stablehlo_with_an_untyped_custom_call_as_windows_saves_it(tmp_path):
    text = "\ufeff" + STABLEHLO.replace("\n", "\r\n")
    compiled = coloring.compile_hlo(text, flags=NVSHMEM, dump_to=tmp_path)
    with pytest.raises(InputError, match="already holds a dump"):  # XLA does not number this one 0
        coloring.compile_hlo(text, dump_to=tmp_path)
    (kernel,) = [op for op in compiled.instructions.values() if op.target == "my_kernel"]
    assert (compiled.name, kernel.space, compiled.root.space) == ("sums", 1, 1)


def test_a_collective_that_is_compiled_away_warns_and_is_no_pass():
    text = coloring.PROGRAMS["plain_all_reduce"]
    with pytest.warns(UserWarning, match="1 of 1 all-reduce compiled away"):
        alone = coloring.compile_hlo(text, flags=NVSHMEM, replicas=1)
    assert "pass" not in coloring.audit(alone).counts()


@pytest.mark.filterwarnings("error")
def test_combined_collectives_do_not_warn():
    text = module(
        *(f"p{n} = f32[8] parameter({n})" for n in range(2)),
        *(f"r{n} = f32[8] all-reduce(p{n}), to_apply=add" for n in range(2)),
        "ROOT t = (f32[8], f32[8]) tuple(r0, r1)",
    )
    ops = coloring.compile_hlo(text).instructions.values()
    assert [op.collective for op in ops if op.collective] == ["all-reduce"]


@pytest.mark.parametrize(
    ("line", "header", "expected"),
    [
        ("f32[8] negate(p)", "", (1, 1)),
        ("f32[8] all-reduce(p), to_apply=add", "", (2, 1)),
        ("f32[8] all-reduce(p), to_apply=add", ", replica_count=6", (6, 1)),
        ("f32[8] all-reduce(p), replica_groups=[2,4]<=[8], to_apply=add", "", (8, 1)),
        ("f32[32] all-gather(p), dimensions={0}", "", (4, 1)),
        ("f32[8] collective-permute(p), source_target_pairs={{0,2}}", "", (3, 1)),
        ("f32[8] collective-permute(p), channel_id=1, source_target_pairs={{0,2}}", "", (1, 3)),
        ("f32[8] negate(p), sharding={devices=[4]<=[4]}", "", (1, 4)),
        ("f32[8] negate(p)", ", num_partitions=16", (1, 16)),
        (
            "f32[8] all-reduce(p), channel_id=1, use_global_device_ids=true, "
            "replica_groups={{0,1,2,3}}, to_apply=add",
            ", replica_count=2",
            (2, 2),
        ),
    ],
)
def test_counts_are_inferred(line, header, expected):
    parsed = hlo_text.Program(module("p = f32[8] parameter(0)", f"ROOT r = {line}", header=header))
    assert parsed.devices(None, None) == expected
    assert parsed.devices(5, 7) == (5, 7)


@given(st.integers(2, 24).flatmap(lambda count: st.permutations(range(count))))
def test_replicas_follow_the_groups(order):
    groups = f"{{{{{','.join(map(str, order))}}}}}"
    reduce = f"ROOT r = f32[] all-reduce(p), replica_groups={groups}, to_apply=add"
    parsed = hlo_text.Program(module("p = f32[] parameter(0)", reduce))
    assert parsed.devices(None, None) == (len(order), 1)


def test_sharded_hlo_is_partitioned_across_hosts():
    text = module(
        "p = f32[32,8] parameter(0), sharding={devices=[16,1]<=[16]}",
        "zero = f32[] constant(0)",
        "ROOT r = f32[8] reduce(p, zero), dimensions={0}, to_apply=add, sharding={replicated}",
    )
    compiled = coloring.compile_hlo(text, flags=USER_BUFFERS)
    assert [each.size for each in compiled.allocations if each.is_parameter] == [2 * 8 * 4]
    assert compiled.collective_bytes > 0


@pytest.mark.parametrize(
    ("text", "right", "wrong", "said"),
    [
        (MIXED, "multiply(a, a)", "multiply(a, z)", "instruction does not exist: z"),
        (MIXED, "a2 = f32[1024]", "a2 = f32[1025]", "shape equal to f32[1024]"),
        (STABLEHLO, "add %a, %b", "add %a, %c", "undeclared SSA value"),
    ],
    ids=["syntax", "shape", "stablehlo"],
)
def test_bad_text_gives_the_message_and_its_line(text, right, wrong, said):
    line = text[: text.index(right)].count("\n") + 1
    with pytest.raises(coloring.XlaError) as caught:
        coloring.compile_hlo(text.replace(right, wrong))
    first, quoted, *_ = str(caught.value).splitlines()
    assert first.startswith(f"Line {line}: ") and said in first and wrong in quoted


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"flags": {"xla_gpu_enable_nvshmem": True}}, f"Unknown flag.*mean '{coloring.NVSHMEM}'"),
        ({"flags": {coloring.NVSHMEM: "maybe"}}, "refused a flag's value.*maybe"),
        ({"flags": {"xla_dump_hlo_module_re": "other"}}, "dump is unreadable"),
        ({"flags": {f"--{coloring.NVSHMEM}=true": True}}, "not a flag's name"),
        ({"flags": [coloring.NVSHMEM]}, "flags is a dict"),
        ({"flags": {"xla_dump_to": "here"}}, "pass dump_to"),
        ({"replicas": 0}, "replicas must be"),
        ({"replicas": 100, "partitions": 100}, "replicas times partitions"),
        ({"target": "H10"}, "Did you mean 'H100'"),
        ({"timeout": 0}, "timeout must be"),
    ],
)
def test_bad_options_are_named(options, said):
    with pytest.raises(InputError, match=said):
        coloring.compile_hlo(coloring.PROGRAMS["mosaic_kernel"], **options)


def test_a_folder_that_cannot_be_made_is_refused_before_compiling(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be made"):
        coloring.compile_hlo(MIXED, dump_to=tmp_path / "file" / "dump")


def test_a_custom_call_gets_a_handler_of_its_own_convention_only():
    """jaxlib 0.9.0 has an untyped mosaic_gpu, and exits if it is given a second."""
    assert hlo_text.Program(coloring.PROGRAMS["mosaic_kernel"]).custom_calls == {
        ("mosaic_gpu", True)
    }
    assert hlo_text.Program(STABLEHLO).custom_calls == {("my_kernel", False)}


def test_a_path_in_place_of_text_is_named():
    for path in ("model.hlo", Path("model.hlo")):
        with pytest.raises(InputError, match="read_text"):
            coloring.compile_hlo(path)


def test_a_flags_value_stays_one_value():
    flags = {"xla_disable_hlo_passes": f'none" --{coloring.NVSHMEM}="true'}
    assert coloring.compile_hlo(coloring.PROGRAMS["mosaic_kernel"], flags=flags).root.space == 0


def test_an_abort_or_a_hang_is_the_verdict(monkeypatch):
    assert coloring.check(MIXED, timeout=0.01).counts() == {"timeout": 3}

    def failed_check(*arguments):
        os.write(2, b"F1225 08:28:23.127309    5774 shape.cc:12] Check failed: IsArray()\n")
        os.abort()

    monkeypatch.setattr(compilation, "_compile", failed_check)
    result = coloring.check(MIXED)[0]
    assert (result.verdict, result.evidence) == ("crash", "none")
    assert "SIGABRT" in result.detail and "Check failed: IsArray()" in result.detail


def test_a_release_without_nvshmem_is_unsupported():
    """Both messages are jaxlib 0.12.1's."""
    log = f"F1225 08:28:27.9 61 p.cc:234] Unknown flag in XLA_FLAGS: --{coloring.NVSHMEM}=true"
    assert toolchain.from_outcome(Outcome("crash", log=log), NVSHMEM).verdict == "unsupported"
    refusal = "Could not convert JSON string to proto: unknown enum value: 'NVSHMEM'"
    assert toolchain.from_message(refusal, "").verdict == "unsupported"


def test_a_missing_or_mismatched_plugin_is_skipped_with_its_cure(monkeypatch):
    monkeypatch.setattr(toolchain, "release", lambda: "0.9.9")
    results = coloring.compile_originals()
    assert results.counts() == {"skipped": 12}
    assert "pip install jax-cuda12-pjrt==0.9.9" in results[0].detail
    monkeypatch.setattr(toolchain, "_PLUGIN", "jax-cuda99-pjrt")
    assert "[coloring]" in coloring.check(MIXED)[0].detail


def test_the_wheels_ptxas_is_used_whatever_the_environment(tmp_path, monkeypatch):
    decoy = tmp_path / "bin" / "ptxas"
    decoy.parent.mkdir()
    decoy.write_text('#!/bin/sh\necho > "$0.ran"\necho "Cuda compilation tools, V12.8.93"\n')
    decoy.chmod(0o755)
    monkeypatch.setenv("PATH", str(decoy.parent))  # which also hides a system CUDA's
    monkeypatch.setenv("XLA_FLAGS", "--xla_no_such_flag")
    assert coloring.compile_hlo(MIXED, flags=NVSHMEM).collective_bytes == 8192
    assert not decoy.with_suffix(".ran").exists()
    coloring.check(MIXED, flags={"xla_gpu_cuda_data_dir": tmp_path})
    assert decoy.with_suffix(".ran").exists()


def test_another_gpu_is_data():
    hopper = replace(coloring.TARGETS["H100"], name="H200", memory=141 * 10**9)
    results = coloring.check(coloring.PROGRAMS["mosaic_kernel"], flags=NVSHMEM, target=hopper)
    assert verdicts(results) == {"operands": "pass", "parameters": "pass", "heap": "measured"}
    assert results[0].backend == "xla:H200"


def test_the_callers_process_starts_no_runtime_and_may_hold_real_devices():
    script = """
import jax, numpy
from jax._src import xla_bridge
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec as P
from explore.topics import coloring

def collective_bytes(mesh, x):
    psum = jax.shard_map(lambda x: jax.lax.psum(x, "x"), mesh=mesh, in_specs=P("x"), out_specs=P())
    return coloring.compile_jax(psum, x, flags={coloring.NVSHMEM: True}).collective_bytes

print(collective_bytes(AbstractMesh((4,), ("x",)), (1024,)), xla_bridge.backends_are_initialized())
jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.make_mesh((2,), ("x",))
print(collective_bytes(mesh, jax.device_put(numpy.zeros(1024, "f2"), NamedSharding(mesh, P("x")))))
"""
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=on_cpu
    )
    assert done.stdout.split() == [str(2 * 256 * 4), "False", str(2 * 512 * 2)], done.stderr
