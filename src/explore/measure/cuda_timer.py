"""Timing work on an NVIDIA GPU by the GPU's own clock, whichever library queued the work.

It calls the driver directly, because torch, CuPy and JAX share a device's primary context but not
their streams. An event of the whole context sees them all. Such events came with driver 555; an
older driver gets the same cold cache, and the wall clock.
"""

import contextlib
import ctypes
import math
import os
from collections.abc import Callable, Iterator
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from time import perf_counter
from typing import Any

_L2_CACHE_SIZE = 38  # CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
_NOT_READY = 600  # CUDA_ERROR_NOT_READY
_FLUSH_FACTOR = 4  # a cache does not evict in order, so writing just its size would leave lines
_LONGEST_COVER = 0.02  # seconds of flushing that may be queued to hide one launch


@dataclass(frozen=True)
class Sample:
    device_seconds: float
    launch_seconds: float  # on the host, until the call returned
    waited: bool  # the GPU got to the work before all of it was queued, so it may have sat idle


def _started_driver() -> Any:
    """NVIDIA's driver library, if something in this process has already loaded it."""
    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None


class Timer(contextlib.ExitStack):
    """Two events and a buffer that flushes the L2 cache, on one GPU, until it is closed."""

    def __init__(self, driver: Any, device: int) -> None:
        super().__init__()
        self._driver, self._context = driver, c_void_p()
        self._start, self._end, self._buffer = c_void_p(), c_void_p(), c_uint64()
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self.callback(driver.cuDevicePrimaryCtxRelease_v2, device)
        cache_bytes = c_int()
        self._call("cuDeviceGetAttribute", byref(cache_bytes), _L2_CACHE_SIZE, device)
        self._bytes = _FLUSH_FACTOR * cache_bytes.value
        with self._in_context():
            for event in (self._start, self._end):
                self._call("cuEventCreate", byref(event), 0)
                self.callback(driver.cuEventDestroy_v2, event)
            self._call("cuMemAlloc_v2", byref(self._buffer), c_size_t(self._bytes))
            self.callback(driver.cuMemFree_v2, self._buffer)
        self._flush_seconds = math.inf
        self._flush_seconds = min(self.time(self._flush, 0).device_seconds for _ in range(3))
        self.idle_seconds = max(self.time(int, 0).device_seconds for _ in range(5))

    def time(self, fn: Callable[[], Any], launch_seconds: float) -> Sample:
        """One call from a cold cache. `launch_seconds` is how long the host is expected to take.

        The GPU is kept flushing for twice that long, so that it finds the work already queued.
        """
        if not hasattr(self._driver, "cuCtxRecordEvent"):
            return self._by_the_wall_clock(fn)
        cover = min(2 * launch_seconds, _LONGEST_COVER)
        self.synchronize()
        with self._in_context():
            for _ in range(2 + math.ceil(cover / self._flush_seconds)):
                self._flush()
            self._call("cuEventRecord", self._start, None)
            self._call("cuCtxWaitEvent", self._context, self._start)
        began = perf_counter()
        output = fn()
        launched = perf_counter()
        elapsed = c_float()
        with self._in_context():
            self._call("cuCtxRecordEvent", self._context, self._end)
            waited = self._driver.cuEventQuery(self._start) != _NOT_READY
            self._call("cuEventSynchronize", self._end)
            self._call("cuEventElapsedTime", byref(elapsed), self._start, self._end)
        del output  # only now, so that freeing it is not timed
        return Sample(elapsed.value / 1e3, launched - began, waited)

    def _by_the_wall_clock(self, fn: Callable[[], Any]) -> Sample:
        self._flush()
        self.synchronize()
        began = perf_counter()
        output = fn()
        launched = perf_counter()
        self.synchronize()
        finished = perf_counter()
        del output
        return Sample(finished - began, launched - began, waited=True)

    def synchronize(self) -> None:
        with self._in_context():
            self._call("cuCtxSynchronize")

    def _flush(self) -> None:
        with self._in_context():
            self._call("cuMemsetD32Async", self._buffer, 0, c_size_t(self._bytes // 4), None)

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            name = ctypes.c_char_p(b"an unknown error")
            self._driver.cuGetErrorName(status, byref(name))
            raise RuntimeError(f"{function} failed with {(name.value or b'').decode()}")


class Timers(contextlib.ExitStack):
    """A Timer for each GPU that one race uses. It never starts CUDA in a process that has not."""

    def __init__(self) -> None:
        super().__init__()
        self._timers: dict[int, Timer] = {}

    def on(self, device: int | None) -> Timer | None:
        if device is None or not (driver := _started_driver()):
            return None
        if device not in self._timers:
            self._timers[device] = self.enter_context(Timer(driver, device))
        return self._timers[device]

    def on_current_gpu(self) -> Timer | None:
        """For the GPU that this thread last used, if it has used one."""
        driver, device = _started_driver(), c_int()
        has_one = driver and driver.cuCtxGetDevice(byref(device)) == 0
        return self.on(device.value) if has_one else None
