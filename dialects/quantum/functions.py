"""The functions that users call. Each turns Python values into the arguments of one op."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import string
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

import bridge
from bridge import BridgeError, GradientWarning, ext
from dialects.quantum.ir import ops, validation
from dialects.quantum.ir.definition import check_arguments, run_eagerly
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.records import Gate
from dialects.quantum.ir.register import REUSE_FIX, Layout
from dialects.quantum.reference import eager, kernels, tape  # noqa: F401  Importing `kernels` gives the ops theirs.

Register: TypeAlias = torch.Tensor
Wire: TypeAlias = int | torch.Tensor
Wires: TypeAlias = Wire | Iterable[Wire]
Angle: TypeAlias = float | torch.Tensor
Observable: TypeAlias = str | Sequence[tuple[str, Any]]

_CONSUMED = "_consumed_by"


def _is_eager(q: object) -> bool:
    return not torch.compiler.is_dynamo_compiling() and type(q) is torch.Tensor and not ext.is_tracing()


def is_recorded() -> bool:
    """Whether tensors have no values: in a trace, or in the rehearsal of a region."""
    return ext.is_capturing() or ext.is_tracing()


def _mark_consumed(q: Register, consumer: str) -> None:
    where = ext.user_line()
    setattr(q, _CONSUMED, f"quantum.{consumer}" + (f" on line {where.line}" if where else ""))


def _require_unconsumed(q: Register) -> None:
    if hasattr(q, _CONSUMED):
        raise BridgeError(f"this register is used again after {getattr(q, _CONSUMED)} consumed it", fix=REUSE_FIX)


def _unconsumed(q: Any, consumer: str | None = None) -> Register:
    """Return `q` after checking, in eager, that no op has consumed it. With `consumer`, mark it as consumed."""
    if not isinstance(q, torch.Tensor):
        fix = "unpack it, as in `q, bit = qu.measure(q, 0)`" if isinstance(q, tuple) else "pass the register first"
        raise BridgeError(f"a {type(q).__name__} is not a register", fix=fix)
    if _is_eager(q):
        _require_unconsumed(q)
        if consumer:
            _mark_consumed(q, consumer)
    return q


def _call(op: Any, q: Register, *args: Any) -> Any:
    """Call an op on `q`. `torch.func` and forward mode cannot see into a custom op, so they get its formula."""
    if _is_eager(q) and ext.is_transforming():
        return run_eagerly(op, ext.bind(op, (q, *args), {}))
    return op(q, *args)


def _readout(op: Any, q: Register, *args: Any) -> torch.Tensor:
    return _call(op, _unconsumed(q), *args)


def _drawn(op: Any, q: Register, shots: int, wires: Wires | None) -> torch.Tensor:
    result = _readout(op, q, _integer(shots, "the number of shots"), _optional_wires(wires))
    if _is_eager(q) and q.requires_grad and torch.is_grad_enabled():
        ext.warn(validation.NO_GRADIENT_OF_DRAWS, GradientWarning)
    return result


def _consuming(op: Any, q: Register, *args: Any) -> Any:
    """Call an op, and mark `q` as consumed by it."""
    if isinstance(q, torch.Tensor) and not _is_eager(q):
        return ext.call_op(op, q, *args)
    _unconsumed(q)
    name = op.name().partition("::")[2]
    if tape.is_open() and name in ops.UNITARIES:
        tape.record(name, ext.bind(op, (q, *args), {}))  # Here, above autograd, the angles keep their history.
        result = q.clone()
    else:
        result = _call(op, q, *args)
    _unconsumed(q, name)
    return result


def _integer(number: Any, role: str) -> Any:
    if type(number) is int:
        return number
    if isinstance(number, torch.Tensor):
        if number.numel() == 1 and not (number.dtype.is_floating_point or number.dtype.is_complex):
            return number.to(torch.int64).item() if number.dtype == torch.bool else number.item()
    elif isinstance(number, (int, torch.SymInt)):
        return number
    elif hasattr(number, "__index__"):
        return operator.index(number)
    raise BridgeError(f"{role} must be one integer, not {number!r}", fix="pass an int or a 0-d integer tensor")


def wire_list(wires: Any) -> list[Any]:
    """One wire or several as a list of integers, symbolic where they are known only at run time."""
    is_one = wires.ndim == 0 if isinstance(wires, torch.Tensor) else not isinstance(wires, Iterable)
    return [_integer(wire, "a wire") for wire in ([wires] if is_one else wires)]


def _optional_wires(wires: Wires | None) -> list[Any] | None:
    return None if wires is None else wire_list(wires)


def _tensor(values: Any, role: str, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return ext.exact_value(values)
    if isinstance(values, np.floating):
        values = float(values)
    if isinstance(values, (int, float, torch.SymInt, torch.SymFloat)):
        return torch.scalar_tensor(values, dtype=dtype)  # type: ignore[arg-type]
    if isinstance(values, (list, tuple)) and any(torch.is_tensor(leaf) for leaf in ext.pytree.tree_leaves(values)):
        parts = [_tensor(value, role, dtype) for value in values]
        return torch.stack(torch.broadcast_tensors(*parts), -1) if dtype is torch.float64 else torch.stack(parts)
    try:
        return torch.tensor(values, dtype=dtype if isinstance(values, (list, tuple)) else None)
    except (TypeError, ValueError, RuntimeError):
        kind = "numbers" if dtype.is_complex else "real numbers"
        raise BridgeError(f"{role} cannot be {values!r}", fix=f"pass {kind} or a tensor") from None


def alloc(n: int, *, batch: int | None = None, dtype: torch.dtype = torch.complex128) -> Register:
    """Return a register of `n` qubits in the zero state.

    With a `batch`, every result has that size in front, and so may every angle. `dtype` is `torch.complex128` or
    `torch.complex64`. Raises a `BridgeError` for any other, for a size below 1, or if the state does not fit in memory.
    """
    size = None if batch is None else _integer(batch, "the batch size")
    return ops.alloc(_integer(n, "the number of qubits"), size, None if dtype is torch.complex128 else dtype)


def _gate_docstring(gate: Gate, wires: Sequence[str]) -> str:
    def listed(names: Sequence[str]) -> str:
        return ", ".join(f"`{name}`" for name in names)

    lines = [
        f"{gate.title}, on {listed(wires[gate.controls :])}. Consumes the register `q` and returns the next one.\n",
        f"It acts only where {listed(wires[: gate.controls])} hold{'s' * (gate.controls == 1)} 1."
        * bool(gate.controls),
        f"Each angle ({listed(gate.angles)}) is a float or a tensor, perhaps of the batch size." * bool(gate.angles),
        "A wire is an int or a 0-d integer tensor. One that is out of range or repeated raises a `BridgeError`.",
    ]
    return "\n".join(filter(None, lines))


@functools.lru_cache(4096)
def _check_gate(op: Any, wires: tuple[int, ...], *types: tuple[torch.Size, torch.dtype]) -> None:
    tensors = (torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in types)
    check_arguments(op, ext.bind(op, (*tensors, wires), {}))


def _gate_function(gate: Gate) -> Callable[..., Register]:
    """The public function of a gate: `(q, *angles, *wires)`."""
    names = (*gate.angles, *(string.ascii_lowercase[: gate.wire_count] if gate.wire_count > 1 else "w"))
    name, count, op = gate.name, len(gate.angles), getattr(torch.ops.quantum, gate.name).default

    def apply(q: Register, *args: Any, **kwargs: Any) -> Register:
        if kwargs or len(args) != len(names):
            if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
                raise BridgeError(f"{name} takes (q, {', '.join(names)})", fix="pass each of those once")
            args = (*args, *(kwargs[key] for key in names[len(args) :]))
        angles = [_tensor(angle, "an angle", torch.float64) for angle in args[:count]]
        wires = [_integer(wire, "a wire") for wire in args[count:]]
        if not _is_eager(q) or tape.is_open() or not q.is_cpu:
            return _consuming(op, q, *angles, wires)
        # Autograd follows the formula itself. PyTorch's dispatch of a custom op would take longer than the gate.
        _require_unconsumed(q)
        _check_gate(op, tuple(wires), *[(x.shape, x.dtype) for x in (q, *angles)])
        result = eager.gate(gate, q, wires, (), False, **dict(zip(gate.angles, angles, strict=True)))
        _mark_consumed(q, name)
        return result

    apply.__name__ = apply.__qualname__ = name
    apply.__module__, apply.__doc__ = __package__, _gate_docstring(gate, names[count:])
    parameters = [inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD) for key in ("q", *names)]
    apply.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return ext.unwatched(apply)


GATE_FUNCTIONS = {name: _gate_function(gate) for name, gate in GATES.items()}


@ext.unwatched
def pauli_rot(q: Register, angle: Angle, word: str, wires: Wires) -> Register:
    """Apply exp(-i `angle` P / 2), for the Pauli `word` P, and return the next register.

    Raises a `BridgeError` unless `word` has one of I, X, Y and Z for each of `wires`.
    """
    return _consuming(
        torch.ops.quantum.pauli_rot.default, q, _tensor(angle, "an angle", torch.float64), word, wire_list(wires)
    )


def unitary(q: Register, matrix: Any, wires: Wires) -> Register:
    """Apply `matrix` to at most 12 `wires`, and return the next register.

    The first wire is the most significant bit of the matrix's indices. A matrix that is not unitary raises a
    `BridgeError` that is also a `ValueError`.
    """
    return _consuming(
        torch.ops.quantum.unitary.default, q, _tensor(matrix, "a matrix", torch.complex128), wire_list(wires)
    )


def prepare(q: Register, amplitudes: Any, wires: Wires) -> Register:
    """Put `wires` into the state with these `amplitudes`, and return the next register.

    Raises a `BridgeError` that is also a `ValueError` unless the wires are in the zero state and the norm is 1.
    """
    return _consuming(ops.prepare, q, _tensor(amplitudes, "amplitudes", torch.complex128), wire_list(wires))


class _Measuring(threading.local):
    instead: Callable[..., tuple[Register, torch.Tensor]] | None = None
    is_capturing = False


_measuring = _Measuring()


@contextlib.contextmanager
def measuring_by(instead: Callable[..., tuple[Register, torch.Tensor]]) -> Iterator[None]:
    """Have `instead(q, wire, reset)` make the random measurements of the enclosed code, but not in compiled calls."""
    outer = _measuring.instead, _measuring.is_capturing
    _measuring.instead, _measuring.is_capturing = instead, ext.is_capturing()
    try:
        yield
    finally:
        _measuring.instead, _measuring.is_capturing = outer


def measure(
    q: Register, w: Wire, *, reset: bool = False, postselect: int | None = None
) -> tuple[Register, torch.Tensor]:
    """Measure Z on the wire `w`, and return the collapsed register and the outcome, a bool tensor.

    The outcome is random, or else `postselect`, which raises a `BridgeError` if it is impossible. `reset` then clears
    the wire. Outcomes are bools, so their parity is `a ^ b`, and `a + b` is `or`.
    """
    if postselect is None and _measuring.instead is not None:
        if torch.compiler.is_dynamo_compiling():
            raise BridgeError("average cannot measure inside torch.cond", fix="use `if`, or bridge.cond")
        if _measuring.is_capturing == ext.is_capturing():
            return _measuring.instead(_unconsumed(q), _integer(w, "a wire"), reset)
    outcome = None if postselect is None else int(postselect)
    return _consuming(ops.measure, q, _integer(w, "a wire"), reset, outcome)


def reset(q: Register, w: Wire) -> Register:
    """Measure the wire `w`, forget the outcome, clear the wire, and return the next register."""
    return measure(q, w, reset=True)[0]


def _terms(obs: Observable) -> tuple[torch.Tensor | None, list[str]]:
    if isinstance(obs, str):
        return None, [obs]
    terms = list(obs) if isinstance(obs, Iterable) else [obs]
    if not all(isinstance(term, (tuple, list)) and len(term) == 2 and isinstance(term[0], str) for term in terms):
        raise BridgeError(
            "that is not an observable", fix='give a Pauli word such as "IZZ", or a list of (word, coefficient)'
        )
    return _tensor([term[1] for term in terms], "the coefficients", torch.float64), [term[0] for term in terms]


def expval(q: Register, obs: Observable, *, shots: int | None = None) -> torch.Tensor:
    """Return the expectation value of `obs`: a Pauli word over all wires, or a list of `(word, coefficient)`.

    With `shots`, it is an estimate from that many samples of each word. Any other `obs` raises a `BridgeError`.
    """
    return _readout(ops.expval, q, *_terms(obs), shots)


def expval_z(q: Register, wires: Wires | None = None, *, shots: int | None = None) -> torch.Tensor:
    """Return ⟨Z⟩ of each of `wires`, or of every wire. With `shots`, estimate them from that many samples."""
    return _readout(ops.expval_z, q, wire_list(range(Layout.of(q).qubits) if wires is None else wires), shots)


def var(q: Register, obs: Observable) -> torch.Tensor:
    """Return the variance of `obs`, an observable as for `expval`."""
    return _readout(ops.var, q, *_terms(obs))


def probs(q: Register, wires: Wires | None = None, *, shots: int | None = None) -> torch.Tensor:
    """Return the probability of each outcome of `wires`, or of all wires. The first is the most significant bit.

    With `shots`, they are the frequencies in that many samples.
    """
    return _readout(ops.probs, q, _optional_wires(wires), shots)


def state(q: Register) -> torch.Tensor:
    """Return the register's complex amplitudes. Wire 0 is the most significant bit of an index."""
    return _readout(ops.state, q)


def sample(q: Register, shots: int, wires: Wires | None = None) -> torch.Tensor:
    """Return `shots` random outcomes of `wires`, or of all wires, as int64 zeros and ones of shape (shots, wires).

    The register does not collapse. The result has no gradient.
    """
    return _drawn(ops.sample, q, shots, wires)


def counts(q: Register, shots: int, wires: Wires | None = None) -> torch.Tensor:
    """Return how often each outcome comes up in `shots` samples, in the order of `probs`. It has no gradient."""
    return _drawn(ops.counts, q, shots, wires)


def _modified(fn: Callable[..., Register], controls: Wires, is_adjoint: bool) -> Callable[..., Register]:
    def run(q: Register, *args: Any, **kwargs: Any) -> Register:
        wires = wire_list(controls)
        if _is_eager(_unconsumed(q, "ctrl" if wires else "adjoint")):
            return tape.modified(lambda stand_in: _unconsumed(fn(stand_in, *args, **kwargs)), q, wires, is_adjoint)
        return ops.end_modified(_unconsumed(fn(ops.begin_modified(q), *args, **kwargs)), wires, is_adjoint)

    return run


def adjoint(fn: Callable[..., Register]) -> Callable[..., Register]:
    """Return the inverse of `fn(q, *args)`, as a function of the same form.

    `fn` applies gates and returns the register. A measurement, a readout or an `alloc` in it raises a `BridgeError`.
    """
    return _modified(fn, (), True)


def ctrl(fn: Callable[..., Register], controls: Wires) -> Callable[..., Register]:
    """Return `fn(q, *args)` as a function that acts only where every wire of `controls` is 1.

    `fn` is as for `adjoint`, and raises a `BridgeError` if it touches a control.
    """
    return _modified(fn, controls, False)


def _as_tensor(result: Any) -> torch.Tensor:
    if isinstance(result, torch.Tensor):
        return result
    return torch.tensor(result, dtype=torch.float64 if isinstance(result, float) else None)


def shots(fn: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Return a function that runs `fn` `count` times with its own arguments, and stacks its tensors and numbers.

    When compiled it is one loop, marked `quantum.shots` in the IR. A `count` below 1 raises a `BridgeError`.
    """
    validation.shots(count)

    def run(*args: Any, **kwargs: Any) -> Any:
        def once() -> Any:
            return ext.pytree.tree_map(_as_tensor, fn(*args, **kwargs))

        def shot(i: Any, stacks: Any) -> Any:
            row = (torch.as_tensor(i).reshape(1),)
            return ext.pytree.tree_map(lambda rows, value: rows.index_put(row, value[None]), stacks, once())

        if not is_recorded():
            return ext.pytree.tree_map(lambda *rows: torch.stack(rows), *(once() for _ in range(count)))
        model = ext.rehearse(once)
        empty = ext.pytree.tree_map(lambda value: torch.zeros(count, *value.shape, dtype=value.dtype), model)
        return bridge.for_loop(ops.shot_count(count) if ext.is_capturing() else count, shot, empty)

    return run
