"""Ctrl-C while XLA runs a program, which Python alone would act on only afterwards.

For the length of such a call on the main thread, a native handler stands in front of the process's own for SIGINT. It
passes the signal on, and sets the flags that the program polls (see `polling`). What a stopped run gives is dropped.
"""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bridge import kernels as k
from bridge.adapters.jax import XlaError, buffer_maker, data_pointer
from bridge.kernels.control import address_of, call_address
from bridge.kernels.library import abort_run
from bridge.kernels.native_module import NativeModule
from bridge.kernels.process import Global

FLAGS = 64
_CLEAR = bytes(FLAGS)
_ACTION_WORDS = 32  # More than any platform's struct sigaction, whose first field is the handler.
_state = Global("interrupt_state", (ctypes.c_int64 * (1 + _ACTION_WORDS))())
"""The address of the flags to set, and then the action that ours stands in front of."""


def _sigaction(new: k.Pointer | None, old: k.Pointer | None) -> None:
    addresses = (action.address if action else k.constant(0) for action in (new, old))
    k.call_c("sigaction", torch.int32, k.constant(int(signal.SIGINT), torch.int32), *addresses)


def _on_signal(number: k.Pointer, info: k.Pointer, context: k.Pointer) -> None:
    state = _state.pointer()
    flags = state[0]
    call_address(state[1], None, number, info, context)  # First, so that Python knows by the time the run stops.
    k.call_c("memset", torch.int64, flags, k.constant(1, torch.int32), k.constant(FLAGS))


def _our_handler() -> k.Value:
    return address_of("handle_on_signal", 3, 0).address


def _install(flags: k.Pointer) -> None:
    state, action = _state.pointer(), k.allocate(_ACTION_WORDS, torch.int64)
    state[0] = flags.address
    _sigaction(None, action)
    with k.when((action[0] > int(signal.SIG_IGN)) & (action[0] != _our_handler())):
        with k.loop(_ACTION_WORDS) as word:
            state[1 + word] = action[word]
        action[0] = _our_handler()
        _sigaction(action, None)


def _uninstall() -> None:
    action = k.allocate(_ACTION_WORDS, torch.int64)
    _sigaction(None, action)
    with k.when(action[0] == _our_handler()):  # A called-back kernel may have set another.
        _sigaction(_state.pointer() + 1, None)


def _poll(frame: k.Frame) -> None:
    with k.when(frame.operand(1, torch.int8)[0] != 0):
        no_message = k.allocate(1, torch.int8)
        no_message[0] = 0
        abort_run(frame, no_message)


POLL = k.Library("bridge_interrupts", {"poll": _poll}, sources=[__name__]).target("poll")
_CODE = NativeModule(
    "bridge_signals", {"on_signal": _on_signal, "install": _install, "uninstall": _uninstall}, sources=[__name__]
)
_retired: list[object] = []
"""Flags that were set. A run that was left behind, or the handler on another thread, may still use them."""


class _Flags:
    def __init__(self) -> None:
        self.buffer = buffer_maker([FLAGS], np.int8)(np.zeros(FLAGS, np.int8)).block_until_ready()
        self.memory = (ctypes.c_char * FLAGS).from_address(data_pointer(self.buffer))


class Interrupter:
    """Runs a program that has polls. It `is_repeatable` if it has no side effects. Make it inside `mlir_context`."""

    def __init__(self, *, is_repeatable: bool) -> None:
        self._is_repeatable, self._flags, self._never_set = is_repeatable, _Flags(), _Flags()
        self._install = ctypes.PYFUNCTYPE(None, ctypes.c_char_p)(_CODE.addresses["install"])
        self._uninstall = ctypes.PYFUNCTYPE(None)(_CODE.addresses["uninstall"])

    def run(self, start: Callable[[Any, Any], Any], inputs: Any) -> Any:
        """`start(inputs, flags)`, stopped by SIGINT if this is the main thread, where Python handles it.

        A handler of the user's own may not raise. Then the program starts again; if it cannot, it is never stopped.
        """
        can_stop = self._is_repeatable or signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if not can_stop or threading.get_ident() != threading.main_thread().ident:
            return start(inputs, self._never_set.buffer)
        while True:
            if self._flags.memory.raw != _CLEAR:
                _retired.append(self._flags)
                self._flags = _Flags()
            flags = self._flags
            try:
                self._install(flags.memory)
                results = start(inputs, flags.buffer)
                if flags.memory.raw == _CLEAR:
                    return results
            except XlaError:
                if flags.memory.raw == _CLEAR:
                    raise
            finally:
                self._uninstall()
            if not self._is_repeatable:
                raise KeyboardInterrupt
