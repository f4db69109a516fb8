"""The few calls of PJRT's C API that compile for a GPU that is not there.

JAX's Python API cannot make a GPU topology without a driver, so the plugin is called directly.
Seen on jax-cuda12-pjrt 0.10.0 to 0.12.1. Use it only in a process that may abort.
"""

import ctypes
import enum
from collections.abc import Mapping
from ctypes import POINTER, Structure, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

# Within a major version, the function table and the structures only grow at their ends.
MAJOR, OLDEST_MINOR = 0, 70
_GPU_CUSTOM_CALL_EXTENSION = 0
_FFI_METADATA_EXTENSION = 1
_FFI_VERSION = (0, 1)  # a handler that reads no argument suits the oldest one


class _Slot(enum.IntEnum):
    """Positions in the function table of `PJRT_Api`."""

    ERROR_MESSAGE = 1
    PLUGIN_INITIALIZE = 3
    EXECUTABLE_OUTPUT_MEMORY_KINDS = 47
    TOPOLOGY_CREATE = 82
    COMPILE = 89


def _struct(base: Any, **fields: Any) -> Any:
    """A C structure, whose fields follow those of `base`. After each string comes its size."""
    laid_out = []
    for name, kind in fields.items():
        laid_out.append((name, kind))
        if kind is c_char_p:
            laid_out.append((f"{name}_size", c_size_t))
    return type("Structure", (base,), {"_fields_": laid_out})


_Sized = _struct(Structure, struct_size=c_size_t)
_Args = _struct(_Sized, extension_start=c_void_p)
_Version = _struct(_Args, major=c_int, minor=c_int)
_Api = _struct(_Args, version=_Version, functions=c_void_p * (max(_Slot) + 1))
_ErrorMessage = _struct(_Args, error=c_void_p, message=c_void_p, message_size=c_size_t)
_NamedString = _struct(_Args, name=c_char_p, type=c_int, value=c_char_p)  # type 0 is a string
_TopologyCreate = _struct(
    _Args, name=c_char_p, options=POINTER(_NamedString), num_options=c_size_t, topology=c_void_p
)
_Program = _struct(_Args, code=c_char_p, format=c_char_p)
_Compile = _struct(
    _Args,
    topology=c_void_p,
    program=POINTER(_Program),
    options=c_char_p,
    client=c_void_p,
    executable=c_void_p,
)
_OutputMemoryKinds = _struct(
    _Args,
    executable=c_void_p,
    num_outputs=c_size_t,
    kinds=POINTER(c_void_p),
    kind_sizes=POINTER(c_size_t),
)
_Extension = _struct(_Sized, type=c_int, next=c_void_p)
_CustomCallExtension = _struct(_Extension, register=c_void_p)
_RegisterCustomCall = _struct(
    _Sized,
    name=c_char_p,
    api_version=c_int,  # 0 is the untyped convention, 1 the typed FFI
    instantiate=c_void_p,
    prepare=c_void_p,
    initialize=c_void_p,
    execute=c_void_p,
)
_FfiMetadataExtension = _struct(_Extension, metadata=POINTER(_struct(_Sized, version=_Version)))
_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)


def _do_nothing(frame: int) -> None:
    """An FFI handler. XLA asks for its version when it is registered; that is all it answers."""
    if start := _Args.from_address(frame).extension_start:
        extension = _FfiMetadataExtension.from_address(start)
        if extension.type == _FFI_METADATA_EXTENSION:
            version = extension.metadata.contents.version
            version.major, version.minor = _FFI_VERSION


TYPED_HANDLER = _Function(_do_nothing)
_UNTYPED_HANDLER = _Function(lambda stream: None)


def _new(kind: Any, **fields: Any) -> Any:
    """A structure with its own size filled in, and that of each string."""
    sizes = {f"{name}_size": len(text) for name, text in fields.items() if isinstance(text, bytes)}
    return kind(struct_size=ctypes.sizeof(kind), **fields, **sizes)


def require_version(major: int, minor: int) -> None:
    if major != MAJOR or minor < OLDEST_MINOR:
        raise RuntimeError(
            f"The GPU plugin speaks PJRT {major}.{minor}, and this needs {MAJOR}.{OLDEST_MINOR} "
            f"or a later {MAJOR}.x. Install jax-cuda12-pjrt 0.10 to 0.12."
        )


class Plugin:
    """A call that it refuses raises a RuntimeError, with XLA's message."""

    def __init__(self, library: Path) -> None:
        get_api = ctypes.CDLL(str(library)).GetPjrtApi
        get_api.restype = POINTER(_Api)
        self._api = get_api().contents
        require_version(self._api.version.major, self._api.version.minor)

    def do_nothing_for(self, target: str, *, typed: bool) -> None:
        """Give a custom-call target a handler, unless XLA has one of its own."""
        address = self._api.extension_start
        while address and _Extension.from_address(address).type != _GPU_CUSTOM_CALL_EXTENSION:
            address = _Extension.from_address(address).next
        if not address:
            raise RuntimeError("The GPU plugin has no extension for registering custom calls.")
        handler = ctypes.cast(TYPED_HANDLER if typed else _UNTYPED_HANDLER, c_void_p)
        args = _new(_RegisterCustomCall, name=target.encode(), api_version=typed, execute=handler)
        try:
            self._call(_CustomCallExtension.from_address(address).register, args)
        except RuntimeError as error:
            if "uplicate" not in str(error):
                raise

    def compile(
        self, code: bytes, code_format: str, options: bytes, topology: Mapping[str, str]
    ) -> tuple[str, ...]:
        """Compile `hlo` (a serialized module) or `mlir`. Returns each output's memory kind."""
        functions = self._api.functions
        self._call(functions[_Slot.PLUGIN_INITIALIZE], _new(_Args))
        named = [_new(_NamedString, name=k.encode(), value=v.encode()) for k, v in topology.items()]
        array = (_NamedString * len(named))(*named)
        created = _new(_TopologyCreate, name=b"", options=array, num_options=len(named))
        self._call(functions[_Slot.TOPOLOGY_CREATE], created)

        program = ctypes.pointer(_new(_Program, code=code, format=code_format.encode()))
        compiled = _new(_Compile, topology=created.topology, program=program, options=options)
        self._call(functions[_Slot.COMPILE], compiled)

        outputs = _new(_OutputMemoryKinds, executable=compiled.executable)
        self._call(functions[_Slot.EXECUTABLE_OUTPUT_MEMORY_KINDS], outputs)
        return tuple(
            ctypes.string_at(outputs.kinds[index], outputs.kind_sizes[index]).decode()
            for index in range(outputs.num_outputs)
        )

    def _call(self, function: int, args: Structure) -> None:
        if error := _Function(function)(ctypes.addressof(args)):
            reply = _new(_ErrorMessage, error=error)
            _Function(self._api.functions[_Slot.ERROR_MESSAGE])(ctypes.addressof(reply))
            text = ctypes.string_at(reply.message, reply.message_size).decode(errors="replace")
            raise RuntimeError(text)
