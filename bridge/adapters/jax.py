"""jaxlib's private modules. Running a program does without `jax` itself, which takes half a second to import."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxlib import _jax, utils, xla_client
from jaxlib.mlir.dialects import stablehlo

from bridge.adapters.torch import from_dlpack
from bridge.errors import BridgeError

_FATAL = 3
# An older jaxlib has `jax` check each result, unless it is told not to.
_UNCHECKED = {"_skip_checks": True} if "_skip_checks" in str(_jax.array_result_handler.__doc__) else {}
XlaError = _jax.JaxRuntimeError
collect_garbage = _jax.collect_garbage
"""Free the Python objects that XLA has dropped, such as the traceback that it takes for each run."""
Setting = tuple[str, str | bool]
SAVE_MEMORY: Setting = ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED")
UNSPLIT: Setting = ("xla_disable_hlo_passes", "cpu-parallel-task-assigner")
READ_BEFORE_WRITING: Setting = ("xla_cpu_copy_insertion_use_region_analysis", True)


def _usual_log_level() -> int:
    return int(os.environ.get("TF_CPP_MIN_LOG_LEVEL", 1))  # As in JAX.


utils.absl_set_min_log_level(_usual_log_level())  # JAX does so through the environment, which is too late by now.


@functools.cache
def _cpu_client() -> Any:
    # A client of our own leaves JAX's backends unstarted and runs programs on the calling thread.
    utils.absl_set_min_log_level(_usual_log_level())
    return xla_client.make_cpu_client(asynchronous=False, num_devices=1)


inherited_clients: list[Any] = []
"""In a forked child, the clients of the processes before it. Their threads are gone, and freeing one would crash."""


def _after_fork() -> None:
    if _cpu_client.cache_info().currsize:
        inherited_clients.append(_cpu_client())
        _cpu_client.cache_clear()


os.register_at_fork(after_in_child=_after_fork)


def require_own_threads() -> None:
    """Raise `BridgeError` in a child that was forked after XLA had started. XLA's compiler would wait for ever."""
    if inherited_clients:
        cause = "XLA cannot compile, or use a mesh, in a process that was forked after it had started"
        raise BridgeError(cause, fix='call the program once before the fork, or use the start method "spawn"')


@contextlib.contextmanager
def _without_alarms() -> Iterator[None]:
    """XLA logs a slow compile as an error. Whoever has asked for its every message still gets them."""
    usual = _usual_log_level()
    utils.absl_set_min_log_level(usual and max(usual, _FATAL))
    try:
        yield
    finally:
        utils.absl_set_min_log_level(usual)


def stablehlo_version() -> str:
    """The newest StableHLO that this XLA reads."""
    return stablehlo.get_current_version()


class XlaProgram:
    """Portable StableHLO, compiled for the CPU."""

    def __init__(self, artifact: bytes, *, settings: Sequence[Setting] = (), compiled: bytes | None = None) -> None:
        client = self._client = _cpu_client()
        devices = xla_client.DeviceList(tuple(client.local_devices()))
        options = xla_client.CompileOptions()
        options.env_option_overrides = list(settings)
        if compiled is None:
            require_own_threads()
            with _without_alarms():
                self._loaded = client.compile_and_load(artifact, devices, options)
        else:
            self._loaded = client.deserialize_executable(compiled, devices, options)
        self.start: Callable[[list[Any]], Any] = self._loaded.execute_sharded

    def serialize(self) -> bytes:
        """What to pass as `compiled`, on this machine."""
        return self._client.serialize_executable(self._loaded)

    def bytes_needed(self) -> int:
        statistics = self._loaded.get_compiled_memory_stats()
        return statistics.temp_size_in_bytes + statistics.output_size_in_bytes


def data_pointer(buffer: Any) -> int:
    """Where a buffer's data lies. Its own `unsafe_buffer_pointer` would import `jax`."""
    return from_dlpack(_jax.buffer_to_dlpack_managed_tensor(buffer)).data_ptr()


class _ArrayType(NamedTuple):
    """What jaxlib reads of a `jax.core.ShapedArray`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    weak_type: bool = False


class _OnOneDevice(_jax.SingleDeviceSharding):
    """What jaxlib needs of a `jax.sharding.SingleDeviceSharding`."""

    memory_kind = None

    def _to_xla_hlo_sharding(self, rank: int) -> Any:
        return xla_client.HloSharding.replicate()


def buffer_maker(shape: Sequence[int], dtype: Any) -> Callable[[np.ndarray], Any]:
    """A function that lends such an array to XLA, with no copy if it is aligned."""
    devices = _cpu_client().local_devices()
    abstract, sharding = _ArrayType(tuple(shape), np.dtype(dtype)), _OnOneDevice(devices[0])
    put = xla_client.batched_device_put
    return lambda array: put(abstract, sharding, [array], devices, True, enable_x64=True)


def capsule_maker(types: Sequence[tuple[Sequence[int], Any]]) -> Callable[[Any], Iterator[Any]]:
    """A function that waits for what `XlaProgram.start` returned, and gives the results as DLPack capsules.

    `types` has the shape and dtype of each. Without them jaxlib would import `jax`.
    """
    sharding = _OnOneDevice(_cpu_client().local_devices()[0])
    handlers = [
        _jax.array_result_handler(_ArrayType(tuple(shape), np.dtype(dtype)), sharding, True, **_UNCHECKED)
        for shape, dtype in types
    ]

    def capsules(running: Any) -> Iterator[Any]:
        results: list[Any] = running.consume_with_handlers(handlers)
        return map(_jax.buffer_to_dlpack_managed_tensor, [result.block_until_ready() for result in results])

    return capsules


def register_handler(target: str, address: int) -> None:
    """Make the FFI handler at `address` the CPU's custom call `target`."""
    _cpu_client()  # Registrations wait in a queue until a client exists.
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
    xla_client.register_custom_call_target(target, new_capsule(address, None, None), "cpu", api_version=1)
