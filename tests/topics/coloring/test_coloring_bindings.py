"""The structures and fields declared here, against XLA's own."""

import ctypes
import mmap
from pathlib import Path

import pytest
from coloring_samples import NEEDS_COMPILER

from explore.topics.coloring.compiler import pjrt
from explore.topics.coloring.dump import schema

pytestmark = NEEDS_COMPILER


def test_the_binding_checks_the_version_and_matches_the_header():
    for major, minor in ((1, 104), (0, 40)):
        with pytest.raises(RuntimeError, match=f"speaks PJRT {major}.{minor}"):
            pjrt.require_version(major, minor)
    sizes = {pjrt._Compile: 64, pjrt._OutputMemoryKinds: 48, pjrt._NamedString: 56}
    assert {kind: ctypes.sizeof(kind) for kind in sizes} == sizes


def test_the_declared_fields_are_jaxlibs():
    import jaxlib
    from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

    messages, enums = {}, {}

    def index(scope, declared):
        for message in declared:
            messages[f"{scope}.{message.name}"] = {field.name: field for field in message.field}
            index(f"{scope}.{message.name}", message.nested_type)

    with Path(jaxlib.__file__).with_name("libjax_common.so").open("rb") as library:
        binary = mmap.mmap(library.fileno(), 0, access=mmap.ACCESS_READ)
    for name in (b"xla/service/hlo.proto", b"xla/xla_data.proto", b"xla/service/metrics.proto"):
        start = binary.find(b"\n%c%s\x12" % (len(name), name), 0)
        file = FileDescriptorProto.FromString(binary[start : binary.find(b"b\x06proto3", start)])
        index(".xla", file.message_type)
        enums |= {enum.name: enum for enum in file.enum_type}

    pairs = [("HloProto", ".xla.HloProto")]
    for ours, theirs in pairs:
        for name, (number, spelled) in schema.FIELDS[ours].items():
            field, kind = messages[theirs][name], spelled.removesuffix("*")
            repeats = field.label == FieldDescriptorProto.LABEL_REPEATED
            assert (field.number, repeats) == (number, kind != spelled), (ours, name)
            if kind in schema.FIELDS and (kind, field.type_name) not in pairs:
                pairs.append((kind, field.type_name))
    assert {ours for ours, _ in pairs} == set(schema.FIELDS)
    for value in enums["PrimitiveType"].value[1:]:
        assert schema.ELEMENT_TYPES[value.number] == value.name.lower().removesuffix("_type")
