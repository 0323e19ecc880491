"""The functions that users call. Each turns Python values into the arguments of one op."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch

import bridge
from bridge import BridgeError, ext
from dialects.quantum.ir import ops, validation
from dialects.quantum.ir.gates import GATES, Gate
from dialects.quantum.ir.register import REUSE_FIX, Layout
from dialects.quantum.reference import tape

Register: TypeAlias = torch.Tensor
Wire: TypeAlias = int | torch.Tensor
Wires: TypeAlias = Wire | Iterable[Wire]
Angle: TypeAlias = float | torch.Tensor
Observable: TypeAlias = str | Sequence[tuple[str, Any]]

_CONSUMED = "_consumed_by"


def _is_eager(q: object) -> bool:
    return not torch.compiler.is_dynamo_compiling() and type(q) is torch.Tensor and not ext.is_tracing()


def _live(q: Any, consumer: str | None = None) -> Register:
    """`q`, which must be a register that no op has consumed. The compiler makes that check for captured programs."""
    if not isinstance(q, torch.Tensor):
        fix = "unpack it, as in `q, bit = qu.measure(q, 0)`" if isinstance(q, tuple) else "pass the register first"
        raise BridgeError(f"a {type(q).__name__} is not a register", fix=fix)
    if _is_eager(q):
        if hasattr(q, _CONSUMED):
            raise BridgeError(f"this register is used again after {getattr(q, _CONSUMED)} consumed it", fix=REUSE_FIX)
        if consumer:
            where = ext.user_line()
            setattr(q, _CONSUMED, f"quantum.{consumer}" + (f" on line {where.line}" if where else ""))
    return q


def _consuming(name: str, q: Register, *args: Any) -> Any:
    op = getattr(torch.ops.quantum, name).default
    _live(q)
    if name in ops.unitary_parameters and _is_eager(q) and tape.record(name, ext.bind(op, (q, *args), {})):
        result = q.clone()  # Recording here, above autograd, keeps the angles' history.
    else:
        result = op(q, *args)
    _live(q, name)
    return result


def _integer(number: Any, role: str) -> Any:
    if isinstance(number, torch.Tensor):
        if number.numel() == 1 and not (number.dtype.is_floating_point or number.dtype.is_complex):
            return number.to(torch.int64).item() if number.dtype == torch.bool else number.item()
    elif isinstance(number, (int, torch.SymInt)):
        return number
    elif hasattr(number, "__index__"):
        return operator.index(number)
    raise BridgeError(f"{role} must be one integer, not {number!r}", fix="pass an int or a 0-d integer tensor")


def wire_list(wires: Any) -> list[Any]:
    is_one = wires.ndim == 0 if isinstance(wires, torch.Tensor) else not isinstance(wires, Iterable)
    return [_integer(wire, "a wire") for wire in ([wires] if is_one else wires)]


def _optional_wires(wires: Wires | None) -> list[Any] | None:
    return None if wires is None else wire_list(wires)


def _tensor(values: Any, role: str, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values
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
    """A register of `n` qubits in the zero state. A `batch` adds a leading dimension to every result."""
    size = None if batch is None else _integer(batch, "the batch size")
    return ops.alloc(_integer(n, "the number of qubits"), size, None if dtype is torch.complex128 else dtype)


def _gate_function(gate: Gate) -> Callable[..., Register]:
    names = (*gate.angles, *("abc"[: gate.wire_count] if gate.wire_count > 1 else "w"))
    name, count = gate.name, len(gate.angles)

    def apply(q: Register, *args: Any, **kwargs: Any) -> Register:
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            raise BridgeError(f"{name} takes (q, {', '.join(names)})", fix="pass each of those once")
        args = (*args, *(kwargs[key] for key in names[len(args) :]))
        angles = [_tensor(angle, "an angle", torch.float64) for angle in args[:count]]
        return _consuming(name, q, *angles, [_integer(wire, "a wire") for wire in args[count:]])

    apply.__name__ = apply.__qualname__ = name
    apply.__doc__ = f"{gate.title}. Consumes the register and returns the next one."
    parameters = [inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD) for key in ("q", *names)]
    apply.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return apply


GATE_FUNCTIONS = {name: _gate_function(gate) for name, gate in GATES.items()}


def pauli_rot(q: Register, angle: Angle, word: str, wires: Wires) -> Register:
    """exp(-i angle P / 2), for the Pauli word P with a letter for each of `wires`."""
    return _consuming("pauli_rot", q, _tensor(angle, "an angle", torch.float64), word, wire_list(wires))


def unitary(q: Register, matrix: Any, wires: Wires) -> Register:
    """Any unitary matrix. The first of `wires` is the most significant bit of its indices."""
    return _consuming("unitary", q, _tensor(matrix, "a matrix", torch.complex128), wire_list(wires))


def prepare(q: Register, amplitudes: Any, wires: Wires) -> Register:
    """Put `wires`, which must be in the zero state, into the state with these normalised amplitudes."""
    return _consuming("prepare", q, _tensor(amplitudes, "amplitudes", torch.complex128), wire_list(wires))


def measure(
    q: Register, w: Wire, *, reset: bool = False, postselect: int | None = None
) -> tuple[Register, torch.Tensor]:
    """The collapsed register and one random outcome, or the outcome `postselect`. `reset` then clears the wire."""
    outcome = None if postselect is None else int(postselect)
    return _consuming("measure", q, _integer(w, "a wire"), reset, outcome)


def reset(q: Register, w: Wire) -> Register:
    """Measure a wire, forget the outcome and clear the wire."""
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
    """The expectation value of a Pauli word or of a list of `(word, coefficient)`, or with `shots` for each word."""
    return ops.expval(_live(q), *_terms(obs), shots)


def expval_z(q: Register, wires: Wires | None = None, *, shots: int | None = None) -> torch.Tensor:
    """⟨Z⟩ of each of `wires`, or of every wire, in one readout."""
    return ops.expval_z(_live(q), wire_list(range(Layout.of(q).qubits) if wires is None else wires), shots)


def var(q: Register, obs: Observable) -> torch.Tensor:
    """The variance of an observable."""
    return ops.var(_live(q), *_terms(obs))


def probs(q: Register, wires: Wires | None = None, *, shots: int | None = None) -> torch.Tensor:
    """The probability of each outcome of `wires`, the first being the most significant bit."""
    return ops.probs(_live(q), _optional_wires(wires), shots)


def state(q: Register) -> torch.Tensor:
    """The amplitudes."""
    return ops.state(_live(q))


def sample(q: Register, shots: int, wires: Wires | None = None) -> torch.Tensor:
    """Random outcomes as zeros and ones, of shape (shots, wires). The register does not collapse."""
    return ops.sample(_live(q), _integer(shots, "the number of shots"), _optional_wires(wires))


def counts(q: Register, shots: int, wires: Wires | None = None) -> torch.Tensor:
    """How often each outcome comes up in `shots` samples, in the order of `probs`."""
    return ops.counts(_live(q), _integer(shots, "the number of shots"), _optional_wires(wires))


def _modified(fn: Callable[..., Register], controls: Wires, is_adjoint: bool) -> Callable[..., Register]:
    def run(q: Register, *args: Any, **kwargs: Any) -> Register:
        wires = wire_list(controls)
        if _is_eager(_live(q, "ctrl" if wires else "adjoint")):
            return tape.modified(lambda stand_in: _live(fn(stand_in, *args, **kwargs)), q, wires, is_adjoint)
        return ops.end_modified(_live(fn(ops.begin_modified(q), *args, **kwargs)), wires, is_adjoint)

    return run


def adjoint(fn: Callable[..., Register]) -> Callable[..., Register]:
    """The inverse of `fn(q, *args)`, which applies gates and returns the register."""
    return _modified(fn, (), True)


def ctrl(fn: Callable[..., Register], controls: Wires) -> Callable[..., Register]:
    """`fn(q, *args)`, acting only where every wire of `controls` is 1."""
    return _modified(fn, controls, False)


def shots(fn: Callable[..., Any], count: int) -> Callable[..., Any]:
    """A function that runs `fn` `count` times, as one loop if compiled, and stacks its results."""
    validation.shots(count)

    def run(*args: Any, **kwargs: Any) -> Any:
        def shot(i: Any, stacks: Any) -> Any:
            row = (torch.as_tensor(i).reshape(1),)
            return ext.pytree.tree_map(
                lambda rows, value: rows.index_put(row, value[None]), stacks, fn(*args, **kwargs)
            )

        if not ext.is_tracing():
            return ext.pytree.tree_map(lambda *rows: torch.stack(rows), *(fn(*args, **kwargs) for _ in range(count)))
        model = ext.rehearse(lambda: fn(*args, **kwargs))
        empty = ext.pytree.tree_map(lambda value: torch.zeros(count, *value.shape, dtype=value.dtype), model)
        return bridge.for_loop(count, shot, empty)

    return run
