"""The HLO that the notebook studies."""

from explore.errors import one_of


def _adder(dtype: str) -> str:
    return f"""add {{
  x = {dtype}[] parameter(0)
  y = {dtype}[] parameter(1)
  ROOT sum = {dtype}[] add(x, y)
}}"""


PROGRAMS = {
    "mosaic_kernel": """HloModule mosaic_kernel
ENTRY main {
  input = s32[1,4] parameter(0)
  ROOT kernel = s32[4] custom-call(input),
    custom_call_target="mosaic_gpu",
    api_version=API_VERSION_TYPED_FFI,
    backend_config={module = "nvshmem"}
}""",
    "nvshmem_all_reduce": f"""HloModule nvshmem_all_reduce
{_adder("u32")}
ENTRY main {{
  id = u32[] replica-id()
  start = u32[] all-reduce-start(id), to_apply=add,
    backend_config={{"collective_backend_config": {{"backend": "NVSHMEM"}}}}
  ROOT done = u32[] all-reduce-done(start)
}}""",
    "plain_all_reduce": f"""HloModule plain_all_reduce
{_adder("u32")}
ENTRY main {{
  id = u32[] replica-id()
  ROOT total = u32[] all-reduce(id), to_apply=add
}}""",
    "mixed": f"""HloModule mixed
{_adder("f32")}
ENTRY main {{
  a = f32[1024] parameter(0)
  b = f32[4194304] parameter(1)
  a2 = f32[1024] multiply(a, a)
  small = f32[1024] all-reduce(a2), replica_groups={{{{0,1}}}}, to_apply=add
  gathered = f32[2048] all-gather(small), replica_groups={{{{0,1}}}}, dimensions={{0}}
  zero = f32[] constant(0)
  total = f32[] reduce(gathered, zero), dimensions={{0}}, to_apply=add
  scale = f32[4194304] broadcast(total), dimensions={{}}
  b2 = f32[4194304] multiply(b, scale)
  big = f32[4194304] all-reduce(b2), replica_groups={{{{0,1}}}}, to_apply=add
  ROOT out = f32[4194304] negate(big)
}}""",
}

_BOTH = "replica_groups={{0,1}}"
# Name -> the result's length over the operand's, and the op's attributes.
COLLECTIVES = {
    "all-reduce": (1, f"{_BOTH}, to_apply=add"),
    "collective-permute": (1, "source_target_pairs={{0,1},{1,0}}"),
    "all-gather": (2, f"{_BOTH}, dimensions={{0}}"),
    "reduce-scatter": (0.5, f"{_BOTH}, dimensions={{0}}, to_apply=add"),
    "all-to-all": (1, f"{_BOTH}, dimensions={{0}}"),
    "collective-broadcast": (1, _BOTH),
}


def one_collective(name: str, length: int = 1024, dtype: str = "f32") -> str:
    """A collective over two replicas, with an op on each side to keep it off the module's edges."""
    one_of("collective", name, COLLECTIVES)
    growth, attributes = COLLECTIVES[name]
    operand, result = f"{dtype}[{length}]", f"{dtype}[{int(length * growth)}]"
    return f"""HloModule {name.replace("-", "_")}
{_adder(dtype)}
ENTRY main {{
  input = {operand} parameter(0)
  square = {operand} multiply(input, input)
  moved = {result} {name}(square), {attributes}
  ROOT out = {result} multiply(moved, moved)
}}"""
