"""A program's text, parsed by jaxlib, and what it says of the devices that it needs."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from explore.topics.coloring.dump import schema

_MLIR = re.compile(r'(?m)^[ \t]*(?:module\b|"builtin\.module"|func\.func\b)')
_HLO = re.compile(r"(?m)^[ \t]*(?:HloModule|ENTRY)\b")
_TYPED_FFI = 4  # in XLA's CustomCallApiVersion
# The plugin's own handler for this target builds the kernel while XLA compiles, which needs a GPU.
# XLA colors `mosaic_gpu` by the same rule, and that name is free for a handler that does nothing.
_MOSAIC_V2 = re.compile(r'(custom_call_target\s*=\s*"|call_target_name\s*=\s*"|@"?)mosaic_gpu_v2\b')
_SDY_MESH = re.compile(r"sdy\.mesh[^<\n]*<\[([^\]]*)\]")


class Program:
    """HLO or StableHLO. `serialized` is an HloModuleProto, whichever the language."""

    def __init__(self, text: str) -> None:
        from jaxlib import _jax

        try:
            from jaxlib._hlo import hlo_module_from_text
        except ImportError:  # before jaxlib 0.11
            hlo_module_from_text = _jax.hlo_module_from_text
        text = _MOSAIC_V2.sub(r"\1mosaic_gpu", text)
        self.text, self.is_mlir = text, bool(_MLIR.search(text) and not _HLO.search(text))
        parse = _jax.mlir.mlir_module_to_xla_computation if self.is_mlir else hlo_module_from_text
        self.serialized: bytes = parse(text).as_serialized_hlo_module_proto()
        module = schema.messages()["Module"].FromString(self.serialized)
        self.ops = [op for computation in module.computations for op in computation.instructions]
        self.uses_shardy = "sdy." in text
        # False for a module that is already one device's share, as an optimized one is.
        self.is_sharded = self.uses_shardy or any(op.HasField("sharding") for op in self.ops)

    @property
    def custom_calls(self) -> set[tuple[str, bool]]:
        """Each target, and whether it is called through the typed FFI."""
        calls = (op for op in self.ops if op.opcode == "custom-call")
        return {(op.custom_call_target, op.custom_call_api_version == _TYPED_FFI) for op in calls}

    def devices(self, replicas: int | None, partitions: int | None) -> tuple[int, int]:
        """Replicas and partitions: as given, else as declared, else as its ops imply."""
        ops = self.ops
        replicas = replicas or self._declared("replica_count", "mhlo.num_replicas")
        partitions = partitions or self._declared("num_partitions", "mhlo.num_partitions")
        if not partitions:
            meshes = [
                math.prod(map(int, re.findall(r"=\s*(\d+)", axes)))
                for axes in _SDY_MESH.findall(self.text)
            ]
            tiled = [count for op in ops for count in _tiles(op.sharding)]
            grouped = [_span(op) // (replicas or 1) for op in ops if op.use_global_device_ids]
            across = [_span(op) for op in ops if _crosses_partitions(op)]
            partitions = max([1, *meshes, *tiled, *grouped, *across])
        if not replicas:
            local = [op for op in ops if not (op.use_global_device_ids or _crosses_partitions(op))]
            replicas = max([1, *map(_span, local)])
            # With no groups a collective spans every replica, and with one it would be deleted.
            if replicas == partitions == 1:
                shapes = {op.id: op.shape for op in ops}
                replicas = max([1, *(_implied(op, shapes) for op in local if not _span(op))])
        return replicas, partitions

    def _declared(self, in_hlo: str, in_mlir: str) -> int | None:
        """A count above 1. JAX writes 1 for a mesh that no argument is placed on."""
        pattern = rf"{in_mlir}\s*=" if self.is_mlir else rf"(?m)^[ \t]*HloModule\b.*\b{in_hlo}\s*="
        declared = re.search(pattern + r"\s*(\d+)", self.text)
        return int(declared[1]) if declared and (int(declared[1]) > 1 or not self.is_mlir) else None


def _tiles(sharding: Any) -> Iterator[int]:
    yield math.prod(sharding.tile_assignment_dimensions)
    for part in sharding.tuple_shardings:
        yield from _tiles(part)


def _crosses_partitions(op: Any) -> bool:
    """With a channel, these ops number partitions; the reductions and gathers still do replicas."""
    return bool(op.channel_id and op.opcode.startswith(("collective-", "all-to-all", "ragged-")))


def _span(op: Any) -> int:
    """How many devices its groups or pairs name."""
    groups = [*op.replica_groups, *op.collective_device_list.replica_groups]
    named = [device for group in groups for device in group.replica_ids]
    named += [end for pair in op.source_target_pairs for end in (pair.source, pair.target)]
    iota = op.iota_collective_device_list
    return int(
        max(max(named, default=-1) + 1, iota.num_replica_groups * iota.num_devices_per_group)
    )


def _implied(op: Any, shapes: Mapping[int, Any]) -> int:
    """The replicas of a collective with no groups: what its shapes say, or else the fewest."""
    if not op.opcode.startswith(("all-", "reduce-scatter")) or op.opcode.endswith("-done"):
        return 1
    if op.opcode in ("all-gather", "reduce-scatter") and not op.shape.tuple_shapes:
        operand = shapes.get(op.operand_ids[0], op.shape)
        small, large = sorted(math.prod(shape.dimensions) for shape in (op.shape, operand))
        return int(large // small) if small else 2
    return max(2, len(op.operand_ids)) if op.opcode == "all-to-all" else 2
