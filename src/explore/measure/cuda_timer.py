"""Timing work on an NVIDIA GPU by the GPU's own clock, whichever library queued the work.

It calls the driver directly, because torch, CuPy and JAX share a device's primary context but not
their streams. Events go on the stream that does the work. If other streams work too, they are made
to wait for the first event, and the last one waits for them, which costs a few microseconds.
"""

import contextlib
import ctypes
import math
import os
import statistics
from collections.abc import Callable, Iterator
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from time import perf_counter
from typing import Any

_L2_CACHE_SIZE = 38  # CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
_NOT_READY = 600  # CUDA_ERROR_NOT_READY
_FLUSH_FACTOR = 4  # a cache does not evict in order, so writing just its size would leave lines
_SHORTEST_KERNEL = 1e-6  # seconds that any kernel adds to an empty pair of events
_JOINING_SECONDS = 1e-5  # more than waiting for all streams adds while they are idle
_TRIALS = 3
_FEWEST_FLUSHES, _COVER_FACTOR = 3, 3
_LONGEST_COVER = 0.02  # seconds of flushing that may be queued to hide one launch


@dataclass(frozen=True)
class Streams:
    """Where a function queues its work."""

    own: int | None = None  # None is the default stream
    with_others: bool = False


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
    """Events and a buffer that flushes the L2 cache, on one GPU, until it is closed."""

    def __init__(self, driver: Any, device: int) -> None:
        super().__init__()
        self._driver, self._context = driver, c_void_p()
        self._start, self._joined, self._end = c_void_p(), c_void_p(), c_void_p()
        self._buffer = c_uint64()
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self.callback(driver.cuDevicePrimaryCtxRelease_v2, device)
        cache_bytes = c_int()
        self._call("cuDeviceGetAttribute", byref(cache_bytes), _L2_CACHE_SIZE, device)
        self._bytes = _FLUSH_FACTOR * cache_bytes.value
        with self._in_context():
            for event in (self._start, self._joined, self._end):
                self._call("cuEventCreate", byref(event), 0)
                self.callback(driver.cuEventDestroy_v2, event)
            self._call("cuMemAlloc_v2", byref(self._buffer), c_size_t(self._bytes))
            self.callback(driver.cuMemFree_v2, self._buffer)
        self._flush_seconds = math.inf
        self._flush_seconds = min(self.time(self._flush).device_seconds for _ in range(3))
        self._idle_seconds = max(self.time(int).device_seconds for _ in range(5))

    def find_work(self, sample: Callable[[Streams], Sample], stream: int | None) -> Streams | None:
        """The streams that a function works on, from trial samples. None if no kernel shows."""

        def typical(streams: Streams) -> float:
            samples = [sample(streams) for _ in range(_TRIALS)]
            return statistics.median(0 if each.waited else each.device_seconds for each in samples)

        own, every = Streams(stream), Streams(stream, with_others=True)
        seconds = typical(own)
        # JAX ends its work on its own stream. Events of a whole context came with driver 555.
        can_join = stream is None and hasattr(self._driver, "cuCtxRecordEvent")
        if can_join and typical(every) > 1.1 * seconds + _JOINING_SECONDS:
            return every
        return own if seconds > self._idle_seconds + _SHORTEST_KERNEL else None

    def time(
        self, fn: Callable[[], Any], launch_seconds: float = 0, streams: Streams | None = None
    ) -> Sample:
        """One call from a cold cache. `launch_seconds` is how long the host is expected to take.

        The GPU is kept flushing for well over that long, so that it finds the work already queued.
        """
        streams = streams or Streams()
        stream, cover = c_void_p(streams.own), min(_COVER_FACTOR * launch_seconds, _LONGEST_COVER)
        self.synchronize()
        with self._in_context():
            for _ in range(_FEWEST_FLUSHES + math.ceil(cover / self._flush_seconds)):
                self._flush(stream)
            self._call("cuEventRecord", self._start, stream)
            if streams.with_others:
                self._call("cuCtxWaitEvent", self._context, self._start)
        began = perf_counter()
        output = fn()
        launched = perf_counter()
        elapsed = c_float()
        with self._in_context():
            if streams.with_others:
                # Such an event orders the streams, but its own time stamp may be from any of them.
                self._call("cuCtxRecordEvent", self._context, self._joined)
                self._call("cuStreamWaitEvent", stream, self._joined, 0)
            self._call("cuEventRecord", self._end, stream)
            waited = self._driver.cuEventQuery(self._start) != _NOT_READY
            self._call("cuCtxSynchronize")
            self._call("cuEventElapsedTime", byref(elapsed), self._start, self._end)
        del output  # only now, so that freeing it is not timed
        return Sample(elapsed.value / 1e3, launched - began, waited)

    def synchronize(self) -> None:
        with self._in_context():
            self._call("cuCtxSynchronize")

    def _flush(self, stream: c_void_p | None = None) -> None:
        with self._in_context():
            self._call("cuMemsetD32Async", self._buffer, 0, c_size_t(self._bytes // 4), stream)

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

    def on(self, device: int) -> Timer | None:
        if not (driver := _started_driver()):
            return None
        if device not in self._timers:
            self._timers[device] = self.enter_context(Timer(driver, device))
        return self._timers[device]

    def current_gpu(self) -> int | None:
        """The GPU that this thread last used, if it has used one."""
        driver, device = _started_driver(), c_int()
        return device.value if driver and driver.cuCtxGetDevice(byref(device)) == 0 else None
