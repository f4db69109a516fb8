"""Programs that ask for collective memory in each way, and from inside each kind of wrapper.

Each reads a slice of what another kernel made. With `SLICE_FUSION` on, XLA may fuse the slice into
the op that asks, and then overlook the request.
"""

from explore.topics import coloring

SLICE_FUSION = "xla_gpu_enable_dynamic_slice_fusion"
SYMMETRIC_BUFFERS = "xla_gpu_experimental_enable_nccl_symmetric_buffers"
TYPED = "api_version=API_VERSION_TYPED_FFI"
BOTH_SIDES = 'frontend_attributes={operands_memory_spaces="{0:1}",results_memory_spaces="{0:1}"}'
ADD = "add { x = f32[] parameter(0)  y = f32[] parameter(1)  ROOT s = f32[] add(x, y) }"


def kernel(target, attributes):
    return f'f32[12,8] custom-call(rows), custom_call_target="{target}", {TYPED}, {attributes}'


SCATTER = "f32[6,8] reduce-scatter(rows), replica_groups={{0,1}}, dimensions={0}, to_apply=add"
PUT = kernel("peer_put", BOTH_SIDES)
# What the audit calls the request -> the op that makes it, and the flags that it needs.
KINDS = {
    "user buffers": (SCATTER, {coloring.USER_BUFFERS: True}),
    "symmetric buffers": (SCATTER, {SYMMETRIC_BUFFERS: True}),
    "a memory-space attribute": (PUT, {}),
    "multimem": (kernel("mosaic_gpu_v2", 'backend_config={multimem_parameters = "1,1"}'), {}),
    "NVSHMEM": (
        kernel("mosaic_gpu_v2", 'backend_config={module = "nvshmem"}'),
        {coloring.NVSHMEM: True},
    ),
}

# The fusion returns the kernel's second result first, and inside a larger array.
WRITES_INTO_A_SLICE = f"""HloModule writes_into_a_slice
fused {{
  rows = f32[12,8] parameter(0)
  whole = f32[24,8] parameter(1)
  row = s32[] parameter(2)
  put = (f32[4], f32[12,8]) custom-call(rows), custom_call_target="peer_put", {TYPED}
  scratch = f32[4] get-tuple-element(put), index=0
  part = f32[12,8] get-tuple-element(put), index=1
  updated = f32[24,8] dynamic-update-slice(whole, part, row, row)
  ROOT both = (f32[24,8], f32[4]) tuple(updated, scratch)
}}
ENTRY main {{
  a = f32[12,8] parameter(0)
  b = f32[24,8] parameter(1)
  c = s32[] parameter(2)
  ROOT out = (f32[24,8], f32[4]) fusion(a, b, c), kind=kCustom, calls=fused
}}"""


def _computation(op):
    return f"""{{
  w = f32[16,8] parameter(0)
  made = f32[16,8] custom-call(w), custom_call_target="producer", {TYPED}
  rows = f32[12,8] slice(made), slice={{[0:12],[0:8]}}
  asks = {op}
  ROOT out = f32[16,8] custom-call(asks), custom_call_target="consumer", {TYPED}
}}"""


def plain(op):
    return f"HloModule plain\n{ADD}\nENTRY main {_computation(op)}"


def in_a_loop(op):
    return f"""HloModule in_a_loop
{ADD}
body {_computation(op)}
condition {{
  seen = f32[16,8] parameter(0)
  ROOT more = pred[] custom-call(seen), custom_call_target="decide", {TYPED}
}}
ENTRY main {{
  first = f32[16,8] parameter(0)
  ROOT last = f32[16,8] while(first), body=body, condition=condition
}}"""


def on_another_stream(op):
    """XLA wraps such a call in an async-start."""
    return f"""HloModule on_another_stream
{ADD}
work {_computation(op)}
ENTRY main {{
  first = f32[16,8] parameter(0)
  ROOT last = f32[16,8] call(first), to_apply=work,
    frontend_attributes={{_xla_stream_annotation="1", inlineable="false"}}
}}"""


def asynchronous(op):
    """The op alone, between a -start and a -done that are written by hand."""
    result = op.split()[0]
    return f"""HloModule asynchronous
{ADD}
wrapped {{
  rows = f32[12,8] parameter(0)
  ROOT asks = {op}
}}
ENTRY main {{
  w = f32[12,8] parameter(0)
  made = f32[12,8] negate(w)
  start = ((f32[12,8]), {result}, s32[]) async-start(made), calls=wrapped
  done = {result} async-done(start)
  ROOT out = {result} negate(done)
}}"""
