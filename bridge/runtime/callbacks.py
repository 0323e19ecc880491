"""The FFI handler through which a compiled program calls a PyTorch kernel."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from typing import Any

import torch

from bridge import kernels as k
from bridge.adapters import xla_ffi
from bridge.adapters.jax import register_handler
from bridge.adapters.torch import pytree
from bridge.errors import BridgeError, bridge_error_like, raising_line, summary
from bridge.ir.dtypes import describe
from bridge.kernels.library import abort_run, handle_call
from bridge.kernels.native_module import NativeModule
from bridge.kernels.process import Global, eager_float_mode, float_mode
from bridge.lowering.callbacks import TARGET, CallSite, Operand, call_sites
from bridge.ops.definition import unbind
from bridge.ops.verifier import flat_results, number_dtype

_SITE_ATTRIBUTE = 1  # XLA sorts attributes by name: op, site.
_raised: dict[str, BaseException] = {}
"""What each failed call back raised, by the message of the error that it ended XLA's run with."""


class _Activity(threading.local):
    inside_callback = False


activity = _Activity()


def take_exception(failure: BaseException) -> BaseException | None:
    """What a call back raised, if that is the cause of this error of XLA's."""
    return next((_raised.pop(ticket) for ticket in list(_raised) if ticket in str(failure)), None)


def _borrow(buffer: xla_ffi.Buffer) -> torch.Tensor:
    """A tensor over XLA's memory, valid until the handler returns."""
    shape, dtype = buffer.dims[: buffer.rank], xla_ffi.DTYPES[buffer.dtype]
    if size := math.prod(shape) * dtype.itemsize:
        return torch.frombuffer((ctypes.c_char * size).from_address(buffer.data), dtype=dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device="cpu")


def _run(site: CallSite, operands: list[torch.Tensor], results: list[torch.Tensor]) -> None:
    def argument(operand: Operand) -> Any:
        # A copy, since the kernel may keep its argument or write to it.
        return operands[operand.position].item() if operand.is_number else operands[operand.position].clone()

    op = site.definition.op
    arguments = pytree.tree_map_only(Operand, argument, site.arguments)
    args, kwargs = unbind(op, arguments)
    returned = [
        value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=number_dtype(value))
        for value in flat_results(op, arguments, op(*args, **kwargs))
    ]
    given, promised = (", ".join(describe(t.shape, t.dtype) for t in group) for group in (returned, results))
    if given != promised:
        cause = f"{op} returned {given or 'nothing'}, but its fake kernel promised {promised or 'nothing'}"
        raise BridgeError(cause, fix="make the two kernels agree").at(site.where)
    for target, value in zip(results, returned, strict=True):
        target.copy_(value)


def _reported(site: CallSite, error: Exception) -> BridgeError:
    inner = raising_line(error)
    cause = f"the kernel of {site.definition.op} raised {summary(error)}" + (f"\n  in {inner}" if inner else "")
    return bridge_error_like(type(error))(cause).at(site.where)


def _execute(address: int) -> None:
    """Serve the call frame at `address`. After a failed check the operands are meaningless, so no kernel runs."""
    frame = xla_ffi.CallFrame.from_address(address)
    status_before, *operands = (_borrow(frame.operands.buffers[j].contents) for j in range(frame.operands.size))
    status, *results = (_borrow(frame.results.buffers[j].contents) for j in range(frame.results.size))
    name = xla_ffi.ByteSpan.from_address(frame.attributes.values[_SITE_ATTRIBUTE])
    site = call_sites[ctypes.string_at(name.data, name.size).decode()]
    if status.copy_(status_before)[0]:
        for result in results:
            result.zero_()
        return
    try:
        activity.inside_callback = True
        with torch.no_grad():
            _run(site, operands, results)
    except BridgeError:
        raise
    except Exception as error:
        raise _reported(site, error) from error
    finally:
        activity.inside_callback = False


_objects = Global("callback_objects", (ctypes.py_object * 2)(_execute, _raised))  # type: ignore[misc]


def _call_python(frame: k.Frame) -> None:
    """The handler, in native code. One from ctypes swallows what is raised outside a `try`, as Ctrl-C can be."""
    execute, raised = _objects.pointer()[0], _objects.pointer()[1]
    lock = k.call_c("PyGILState_Ensure", torch.int32)
    with float_mode(eager_float_mode.pointer()):
        address = k.call_c("PyLong_FromVoidPtr", torch.int64, frame.address.address)
        result = k.call_c("PyObject_CallOneArg", torch.int64, execute, address)
    with k.when(result == 0):
        error = k.allocate(3, torch.int64)  # Its type, its value and its traceback.
        for function in ("PyErr_Fetch", "PyErr_NormalizeException"):
            k.call_c(function, None, error, error + 1, error + 2)
        with k.when(error[2] != 0):
            k.call_c("PyException_SetTraceback", torch.int32, error[1], error[2])
        identity = k.call_c("PyLong_FromVoidPtr", torch.int64, error[1])
        ticket = k.call_c("PyObject_Str", torch.int64, identity)
        k.call_c("PyDict_SetItem", torch.int32, raised, ticket, error[1])
        abort_run(frame, k.Pointer.at(k.call_c("PyUnicode_AsUTF8", torch.int64, ticket), torch.int8))
        for owned in (error[0], error[1], error[2], identity, ticket):
            k.call_c("Py_DecRef", None, owned)
    for owned in (address, result):
        k.call_c("Py_DecRef", None, owned)
    k.call_c("PyGILState_Release", None, lock)


_CODE = NativeModule("bridge_callbacks", {"call": functools.partial(handle_call, _call_python)}, sources=[__name__])


@functools.cache
def enable_callbacks() -> None:
    """Tell XLA of the handler, once."""
    register_handler(TARGET, _CODE.addresses["call"])
