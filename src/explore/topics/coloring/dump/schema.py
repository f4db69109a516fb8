"""The fields of XLA's `HloProto` that are read here, so that a dump opens without a compiler.

The numbers are the same from jaxlib 0.10.0 to 0.12.1, and a test compares them with the
descriptors inside the installed jaxlib.
"""

import functools
from typing import Any

from explore import packages
from explore.errors import InputError

# Message -> field -> (number, type). A type that ends in * repeats. Enums are read as integers.
FIELDS: dict[str, dict[str, tuple[int, str]]] = {
    "HloProto": {"hlo_module": (1, "Module"), "buffer_assignment": (3, "BufferAssignment")},
    "Module": {
        "name": (1, "string"),
        "computations": (3, "Computation*"),
        "entry_computation_id": (6, "int64"),
        "schedule": (7, "Schedule"),
        "stack_frame_index": (17, "StackFrames"),
        "payloads": (22, "bytes*"),
    },
    "Computation": {
        "name": (1, "string"),
        "instructions": (2, "Instruction*"),
        "id": (5, "int64"),
        "root_id": (6, "int64"),
    },
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "metadata": (7, "Metadata"),
        "parameter_number": (9, "int64"),
        "tuple_index": (13, "int64"),
        "channel_id": (26, "int64"),
        "custom_call_target": (28, "string"),
        "id": (35, "int64"),
        "operand_ids": (36, "int64*"),
        "called_computation_ids": (38, "int64*"),
        "sharding": (40, "Sharding"),
        "backend_config": (43, "bytes"),
        "replica_groups": (49, "Group*"),
        "source_target_pairs": (52, "Pair*"),
        "frontend_attributes": (68, "Attributes"),
        "use_global_device_ids": (71, "bool"),
        "custom_call_api_version": (77, "int64"),
        "collective_device_list": (87, "DeviceList"),
        "iota_collective_device_list": (92, "IotaGroups"),
        "backend_config_payload": (99, "Payload"),
    },
    "Shape": {
        "element_type": (2, "int64"),
        "dimensions": (3, "int64*"),
        "tuple_shapes": (4, "Shape*"),
    },
    "Metadata": {
        "op_name": (2, "string"),
        "source_file": (3, "string"),
        "source_line": (4, "int64"),
        "stack_frame_id": (15, "int64"),
    },
    "Sharding": {"tile_assignment_dimensions": (3, "int64*"), "tuple_shardings": (5, "Sharding*")},
    "Group": {"replica_ids": (1, "int64*")},
    "DeviceList": {"replica_groups": (1, "Group*")},
    "IotaGroups": {"num_replica_groups": (1, "int64"), "num_devices_per_group": (2, "int64")},
    "Pair": {"source": (1, "int64"), "target": (2, "int64")},
    "Attributes": {"map": (1, "Attribute*")},
    "Attribute": {"key": (1, "string"), "value": (2, "bytes")},
    "Payload": {"value": (1, "bytes"), "id": (2, "int64")},
    "Schedule": {"sequences": (1, "Scheduled*")},
    "Scheduled": {"key": (1, "int64"), "value": (2, "Sequence")},
    "Sequence": {"instruction_ids": (1, "int64*")},
    "StackFrames": {
        "file_names": (1, "string*"),
        "file_locations": (3, "FileLocation*"),
        "stack_frames": (4, "StackFrame*"),
    },
    "FileLocation": {"file_name_id": (1, "int64"), "line": (3, "int64")},
    "StackFrame": {"file_location_id": (1, "int64"), "parent_frame_id": (2, "int64")},
    "BufferAssignment": {
        "logical_buffers": (1, "LogicalBuffer*"),
        "buffer_aliases": (2, "Alias*"),
        "buffer_allocations": (3, "Allocation*"),
    },
    "LogicalBuffer": {"id": (1, "int64"), "defined_at": (3, "Location"), "color": (4, "int64")},
    "Alias": {"source_buffer_id": (1, "int64"), "location": (2, "Location")},
    "Location": {"shape_index": (3, "int64*"), "instruction_id": (4, "int64")},
    "Allocation": {
        "index": (1, "int64"),
        "size": (2, "int64"),
        "is_thread_local": (3, "bool"),
        "is_entry_computation_parameter": (5, "bool"),
        "parameter_number": (6, "int64"),
        "maybe_live_out": (7, "bool"),
        "color": (8, "int64"),
        "assigned": (9, "Assigned*"),
        "is_constant": (12, "bool"),
    },
    "Assigned": {"logical_buffer_id": (1, "int64"), "offset": (2, "int64"), "size": (3, "int64")},
}

ELEMENT_TYPES = (  # by number
    *("invalid", "pred", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "f16", "f32", "f64"),
    *("tuple", "opaque", "c64", "bf16", "token", "c128", "f8e5m2", "f8e4m3fn", "s4", "u4"),
    *("f8e4m3b11fnuz", "f8e5m2fnuz", "f8e4m3fnuz", "s2", "u2", "f8e4m3", "f8e3m4", "s1", "u1"),
    *("f4e2m1fn", "f8e8m0fnu", "buffer", "f6e3m2fn", "f6e2m3fn"),
)


@functools.cache
def messages() -> dict[str, Any]:
    """The class of each of `FIELDS`' messages."""
    if absent := packages.missing(["protobuf"]):
        raise InputError(f"Reading a dumped proto needs protobuf. {absent}")
    from google.protobuf import descriptor_pb2, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="explore_hlo.proto", syntax="proto3")
    for name, fields in FIELDS.items():
        declared = file.message_type.add(name=name)
        for field_name, (number, type_name) in fields.items():
            kind = type_name.removesuffix("*")
            label = field.LABEL_OPTIONAL if kind == type_name else field.LABEL_REPEATED
            added = declared.field.add(name=field_name, number=number, label=label)
            if kind in FIELDS:
                added.type, added.type_name = field.TYPE_MESSAGE, kind
            else:
                added.type = getattr(field, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])
