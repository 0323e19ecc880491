"""The FFI handler through which a compiled program calls a PyTorch kernel."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import threading
from typing import Any

import torch

from bridge.adapters import xla_ffi
from bridge.adapters.jax import register_handler
from bridge.adapters.torch import pytree
from bridge.errors import BridgeError, bridge_error_like, raising_line, summary
from bridge.ir.dtypes import describe
from bridge.lowering.callbacks import TARGET, CallSite, Operand, call_sites
from bridge.ops.definition import unbind
from bridge.ops.verifier import flat_results, number_dtype

RAISED = -1
"""The status of a call whose kernel raised. Its value is the ticket that `take_exception` wants."""

_SITE_ATTRIBUTE = 1  # XLA sorts attributes by name: op, site.
_exceptions: dict[int, BaseException] = {}
_tickets = itertools.count(1)


class _Activity(threading.local):
    inside_callback = False


activity = _Activity()


def take_exception(ticket: int) -> BaseException:
    return _exceptions.pop(ticket)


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


def _reported(site: CallSite, error: BaseException) -> BaseException:
    if isinstance(error, BridgeError) or not isinstance(error, Exception):
        return error
    inner = raising_line(error)
    cause = f"the kernel of {site.definition.op} raised {summary(error)}" + (f"\n  in {inner}" if inner else "")
    reported = bridge_error_like(type(error))(cause).at(site.where)
    reported.__cause__ = error
    return reported


def _execute(frame: xla_ffi.CallFrame) -> None:
    status_before, *operands = (_borrow(frame.operands.buffers[k].contents) for k in range(frame.operands.size))
    status, *results = (_borrow(frame.results.buffers[k].contents) for k in range(frame.results.size))
    name = xla_ffi.ByteSpan.from_address(frame.attributes.values[_SITE_ATTRIBUTE])
    site = call_sites[ctypes.string_at(name.data, name.size).decode()]
    status.copy_(status_before)
    if status[0] == 0:
        activity.inside_callback = True
        try:
            return _run(site, operands, results)
        except BaseException as error:
            ticket = next(_tickets)
            _exceptions[ticket] = _reported(site, error)
            status[0], status[1] = RAISED, ticket
        finally:
            activity.inside_callback = False
    for result in results:
        result.zero_()


@xla_ffi.Handler
def _handler(pointer: Any) -> None:
    frame = pointer.contents
    if frame.extension_start and frame.extension_start.contents.type == xla_ffi.METADATA_EXTENSION:
        metadata = frame.extension_start.contents.metadata.contents
        metadata.major_version, metadata.minor_version, metadata.traits = *xla_ffi.VERSION, 0
        return
    with torch.no_grad():
        _execute(frame)


@functools.cache
def enable_callbacks() -> None:
    register_handler(TARGET, ctypes.cast(_handler, ctypes.c_void_p).value or 0)
