"""Noise channels, and the noise model that puts them behind a program's gates."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from bridge import BridgeError, ext
from dialects.quantum.arguments import Register, Wires, consuming, is_eager, tensor_of, unconsumed, wire_list
from dialects.quantum.ir import ops, validation
from dialects.quantum.ir.channels import CHANNELS, Channel
from dialects.quantum.ir.gates import UNITARY_OPS
from dialects.quantum.ir.tables import Table
from dialects.quantum.reference import tape

Probability = float | torch.Tensor


@dataclasses.dataclass(frozen=True)
class _Model:
    after_gates: Mapping[str, Callable[..., Register]]
    misreading: Probability


class _Context(threading.local):
    noise_model: _Model | None = None
    is_in_noise = False
    """Noise gets none of its own."""
    is_in_fold = False


_context = _Context()


def _with_flag(flag: str, function: Callable[..., Register], *args: Any, **kwargs: Any) -> Register:
    before = getattr(_context, flag)
    setattr(_context, flag, True)
    try:
        return function(*args, **kwargs)
    finally:
        setattr(_context, flag, before)


@contextlib.contextmanager
def _applying(model: _Model) -> Iterator[None]:
    if _context.noise_model:
        raise BridgeError("a program takes one noise model", fix="merge the two dictionaries")
    _context.noise_model = model
    try:
        yield
    finally:
        _context.noise_model = None


def _active_model() -> _Model | None:
    return None if _context.is_in_noise else _context.noise_model


def as_noise(function: Callable[[Register], Register], q: Register) -> Register:
    """`function(q)`, as the noise of the gate before: it gets no noise itself, and no modifier changes it."""
    if is_eager(q):
        return tape.add_noise(function, q)
    return ops.end_noise(unconsumed(_with_flag("is_in_noise", function, ops.begin_noise(q))))


def noiseless(function: Callable[[Register], Register], q: Register) -> Register:
    """`function(q)`, for gates that stand for no gates of the user's."""
    return as_noise(function, q) if _active_model() else function(q)


def with_noise(name: str, gate: Callable[..., Register], wires_of: Callable[[list[Any]], Any]) -> Any:
    """The function of a gate, followed by what the noise model has for it. `wires_of` takes its arguments."""

    @functools.wraps(gate)
    def noisy(*args: Any, **kwargs: Any) -> Register:
        q = gate(*args, **kwargs)
        if (model := _active_model()) is None or name not in model.after_gates:
            return q
        given = [*args, *(kwargs[key] for key in names[len(args) :])]
        return as_noise(lambda q: model.after_gates[name](q, *wire_list(wires_of(given))), q)

    names = list(inspect.signature(gate).parameters)
    return noisy


def readout_error() -> torch.Tensor | None:
    """The chance that the noise model flips a measured bit, if it has one."""
    model = _active_model()
    is_exact = model is None or (not isinstance(model.misreading, torch.Tensor) and model.misreading == 0)
    return None if model is None or is_exact else probability_of(model.misreading)


def keeping_channels(function: Callable[..., Register], *args: Any, **kwargs: Any) -> Register:
    """Call a function whose channels count as the noise of its gates, so that `adjoint` leaves them behind those."""
    return _with_flag("is_in_fold", function, *args, **kwargs)


def _require_in_range(p: Any) -> None:
    if type(p) in (int, float) and not 0 <= p <= 1:
        raise ext.bridge_error_like(ValueError)(f"{validation.NOT_A_PROBABILITY}: {p}", fix="pass one from 0 to 1")


def probability_of(p: Probability) -> torch.Tensor:
    """A probability as a tensor. A number is checked at once, and a tensor by the op that takes it."""
    _require_in_range(p)
    return tensor_of(p, "a probability", torch.float64)


def apply_channel(name: str, q: Register, parameter: torch.Tensor, wires: Wires) -> Register:
    def channel(q: Register) -> Register:
        return consuming(ops.NOISE[name], q, parameter, listed)[0]

    listed = wire_list(wires)
    return as_noise(channel, unconsumed(q)) if _context.is_in_fold else channel(q)


def _channel_function(record: Channel) -> Callable[..., Register]:
    def on_one(q: Register, p: Probability, w: Wires) -> Register:
        return apply_channel(record.name, q, probability_of(p), w)

    def on_two(q: Register, p: Probability, a: Wires, b: Wires) -> Register:
        firsts, seconds = wire_list(a), wire_list(b)
        if len(firsts) != len(seconds):
            raise BridgeError(f"{record.name} got {len(firsts)} and {len(seconds)} wires", fix="give as many of each")
        return on_one(q, p, [wire for pair in zip(firsts, seconds, strict=True) for wire in pair])

    function: Any = on_one if record.wire_count == 1 else on_two
    function.__name__ = function.__qualname__ = record.name
    function.__module__ = __package__
    function.__doc__ = (
        f"{record.title}, and return the next register.\n\n"
        "That is exact on a mixed register, and one random trajectory on a pure one. Lists of wires get it in turn.\n"
        "A `p` outside 0 to 1 raises a `BridgeError` that is also a `ValueError`."
    )
    return function


CHANNEL_FUNCTIONS = {name: _channel_function(record) for name, record in CHANNELS.items()}


def kraus(q: Register, matrices: Any, wires: Wires) -> Register:
    """Apply the channel with these Kraus `matrices` to at most 4 `wires`, and return the next register.

    That is exact on a mixed register, and one random trajectory on a pure one. Unless the K†K sum to the identity, it
    raises a `BridgeError` that is also a `ValueError`.
    """
    return apply_channel("kraus", q, tensor_of(matrices, "Kraus matrices", torch.complex128), wires)


def noise_model(gates: Mapping[str, Callable[..., Register]] | None = None, readout: Probability = 0.0) -> Any:
    """Return an entry for `passes=` that makes a program noisy.

    `gates` maps a gate's name to a function `fn(q, *wires)`, which follows each call of that gate, under `adjoint` and
    `ctrl` too. Each measured bit flips with the chance `readout`, and `probs`, `expval` and `expval_z` give what such
    bits would. An unknown name raises a `BridgeError`.
    """
    if not isinstance(gates := {} if gates is None else gates, Mapping) or not all(map(callable, gates.values())):
        fix = 'write {"cnot": lambda q, a, b: qu.depolarize2(q, 0.01, a, b)}'
        raise BridgeError("a noise model maps the names of gates to functions", fix=fix)
    if unknown := [name for name in gates if name not in UNITARY_OPS]:
        raise BridgeError(f"there is no gate {unknown[0]!r}", fix=f"use some of {', '.join(UNITARY_OPS)}")
    _require_in_range(readout)
    model = _Model(dict(gates), readout)
    return ext.CapturePass("noise_model", functools.partial(_applying, model), model)


def _gate_names(node: fx.Node) -> Sequence[str]:
    if node.target is not ops.gates:
        return [ops.UNITARY_NAMES[node.target]] if node.target in ops.UNITARY_NAMES else []
    table = Table.parse(str(node.args[3]))
    return [table.gates[k].name for k in table.order]


def require_noise_applied(graph: fx.Graph) -> None:
    """Refuse a graph with a gate that the noise model has not seen."""
    if (model := _context.noise_model) is None:
        return
    depth = 0
    for node in ext.all_nodes(graph):
        depth += (node.target is ops.begin_noise) - (node.target is ops.end_noise)
        names = _gate_names(node)[: -1 if any(user.target is ops.begin_noise for user in node.users) else None]
        if not depth and not model.after_gates.keys().isdisjoint(names):
            cause = "a noise model follows the dialect's functions, and this program calls their ops directly"
            raise BridgeError(cause, fix="compile the Python function itself").at(node.meta.get("line"))
