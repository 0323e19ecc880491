"""The functions that users call. Each turns Python values into the arguments of one op."""

from __future__ import annotations

import contextlib
import functools
import inspect
import string
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard, TypeVar

import torch

import bridge
from bridge import BridgeError, GradientWarning, ext
from dialects.quantum import noise
from dialects.quantum.arguments import (
    Angle,
    Register,
    Wire,
    Wires,
    call,
    consuming,
    fixed_wires,
    integer,
    is_eager,
    is_recorded,
    mark_consumed,
    mark_fresh,
    optional_wires,
    require,
    require_unconsumed,
    tensor_of,
    unconsumed,
    wire_list,
)
from dialects.quantum.information import density_matrix
from dialects.quantum.ir import ops, validation
from dialects.quantum.ir.definition import check_arguments
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.records import Gate
from dialects.quantum.ir.register import Layout
from dialects.quantum.observables import MAX_EXPANDED_WIRES, Hermitian, Observable, pauli_terms
from dialects.quantum.reference import eager, tape

Function = TypeVar("Function", bound=Callable[..., Register])


def _readout(op: Any, q: Register, *args: Any) -> torch.Tensor:
    return call(op, unconsumed(q), *args)


def _drawn(op: Any, q: Register, shots: int, wires: Wires | None) -> torch.Tensor:
    result = _readout(op, q, integer(shots, "the number of shots"), optional_wires(wires))
    if is_eager(q) and q.requires_grad and torch.is_grad_enabled():
        ext.warn(validation.NO_GRADIENT_OF_DRAWS, GradientWarning)
    return result


def alloc(n: int, *, batch: int | None = None, dtype: torch.dtype = torch.complex128, mixed: bool = False) -> Register:
    """Return a register of `n` qubits in the zero state. A `mixed` one is a density matrix, on which noise is exact.

    With a `batch`, every result has that size in front, and so may every angle. `dtype` is `torch.complex128` or
    `torch.complex64`. Raises a `BridgeError` for any other, for a size below 1, or if the state does not fit in memory.
    """
    size = None if batch is None else integer(batch, "the batch size")
    op = ops.alloc_mixed if mixed else ops.alloc
    return mark_fresh(op(integer(n, "the number of qubits"), size, None if dtype is torch.complex128 else dtype))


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
        angles = [tensor_of(angle, "an angle", torch.float64) for angle in args[:count]]
        wires = [integer(wire, "a wire") for wire in args[count:]]
        if not is_eager(q) or tape.is_open() or not q.is_cpu:
            return consuming(op, q, *angles, wires)
        # Autograd follows the formula itself. PyTorch's dispatch of a custom op would take longer than the gate.
        require_unconsumed(q)
        _check_gate(op, tuple(wires), *[(x.shape, x.dtype) for x in (q, *angles)])
        result = eager.gate(gate, q, wires, (), False, **dict(zip(gate.angles, angles, strict=True)))
        mark_consumed(q, name)
        return result

    apply.__name__ = apply.__qualname__ = name
    apply.__module__, apply.__doc__ = __package__, _gate_docstring(gate, names[count:])
    parameters = [inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD) for key in ("q", *names)]
    apply.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return noise.with_noise(name, ext.unwatched(apply), lambda given: given[1 + count :])


GATE_FUNCTIONS = {name: _gate_function(gate) for name, gate in GATES.items()}


def _noisy(wires_of: Callable[[list[Any]], Any]) -> Callable[[Function], Function]:
    return lambda gate: noise.with_noise(gate.__name__, gate, wires_of)


@_noisy(lambda given: given[3])
@ext.unwatched
def pauli_rot(q: Register, angle: Angle, word: str, wires: Wires) -> Register:
    """Apply exp(-i `angle` P / 2), for the Pauli `word` P, and return the next register.

    Raises a `BridgeError` unless `word` has one of I, X, Y and Z for each of `wires`.
    """
    return consuming(
        torch.ops.quantum.pauli_rot.default, q, tensor_of(angle, "an angle", torch.float64), word, wire_list(wires)
    )


@_noisy(lambda given: [*wire_list(given[2]), *wire_list(given[3])])
@ext.unwatched
def fermionic_excitation(q: Register, angle: Angle, occupied: Wires, virtual: Wires) -> Register:
    """Move one or two electrons, with the signs of the Jordan-Wigner strings, and return the next register.

    It applies exp(`angle` (T - T†) / 2), where T annihilates `occupied` in order and then creates `virtual` in order.
    Those are PennyLane's `FermionicSingleExcitation` and `FermionicDoubleExcitation`. Raises a `BridgeError` unless
    both lists have one wire, or both have two.
    """
    full, empty = fixed_wires(occupied, "fermionic_excitation"), fixed_wires(virtual, "fermionic_excitation")
    if len(full) != len(empty) or len(full) not in (1, 2):
        raise BridgeError(f"an excitation cannot take {len(full)} wires to {len(empty)}", fix="give 1 or 2 of each")
    validation.wires(Layout.of(unconsumed(q)), moved := [*full, *empty])
    # Each operator has a minus for every electron on a lower wire.
    minuses = sum(other < wire for k, wire in enumerate(moved) for other in full[k:] + empty[: max(k - len(full), 0)])
    string = [wire for wire in range(max(moved)) if wire not in moved and sum(x > wire for x in moved) % 2]
    word = "".join(letter * len(full) for letter in ("+-" if minuses % 2 else "-+")) + "Z" * len(string)
    op = torch.ops.quantum.fermionic_excitation.default
    return consuming(op, q, tensor_of(angle, "an angle", torch.float64), word, [*moved, *string])


def barrier(q: Register, wires: Wires | None = None) -> Register:
    """Return the next register, unchanged. No pass merges or cancels gates across this, and OpenQASM keeps it."""
    listed = wire_list(range(Layout.of(unconsumed(q)).qubits) if wires is None else wires)
    return consuming(torch.ops.quantum.barrier.default, q, listed)


@_noisy(lambda given: given[2])
def unitary(q: Register, matrix: Any, wires: Wires) -> Register:
    """Apply `matrix` to at most 12 `wires`, and return the next register.

    The first wire is the most significant bit of the matrix's indices. A matrix that is not unitary raises a
    `BridgeError` that is also a `ValueError`.
    """
    return consuming(
        torch.ops.quantum.unitary.default, q, tensor_of(matrix, "a matrix", torch.complex128), wire_list(wires)
    )


def prepare(q: Register, amplitudes: Any, wires: Wires) -> Register:
    """Put `wires` into the state with these `amplitudes`, and return the next register.

    Raises a `BridgeError` that is also a `ValueError` unless the wires are in the zero state and the norm is 1.
    """
    return consuming(ops.prepare, q, tensor_of(amplitudes, "amplitudes", torch.complex128), wire_list(wires))


class _Measuring(threading.local):
    instead: Callable[..., tuple[Register, torch.Tensor]] | None = None
    is_capturing = False


_measuring = _Measuring()


@contextlib.contextmanager
def measuring_by(instead: Callable[..., tuple[Register, torch.Tensor]]) -> Iterator[None]:
    """Have `instead(q, wire, reset, error)` make the enclosed code's random measurements, but not in compiled calls."""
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
    error = noise.readout_error() if postselect is None else None
    if postselect is None and _measuring.instead is not None:
        if torch.compiler.is_dynamo_compiling():
            raise BridgeError("average cannot measure inside torch.cond", fix="use `if`, or bridge.cond")
        if _measuring.is_capturing == ext.is_capturing():
            return _measuring.instead(unconsumed(q), integer(w, "a wire"), reset, error)
    outcome = None if postselect is None else int(postselect)
    q, bit = consuming(ops.measure, q, integer(w, "a wire"), reset, outcome)
    return q, bit if error is None else ops.misread(bit, error.detach())


def reset(q: Register, w: Wire) -> Register:
    """Measure the wire `w`, forget the outcome, clear the wire, and return the next register.

    On a mixed register nothing is drawn: the result is the mixture of both outcomes.
    """
    if Layout.of(unconsumed(q)).is_mixed:
        return noise.kraus(q, [[[1, 0], [0, 0]], [[0, 1], [0, 0]]], w)
    return measure(q, w, reset=True)[0]


def _moments(q: Register, obs: Hermitian) -> tuple[torch.Tensor, torch.Tensor]:
    """The means of a matrix and of its square."""
    reduced = density_matrix(q, obs.wires)
    product = obs.matrix @ reduced.to(obs.matrix.dtype)
    return product.real.diagonal(0, -2, -1).sum(-1).to(q.dtype), (product * obs.matrix.mT).real.sum((-2, -1)).to(
        q.dtype
    )


def _is_large(obs: Observable) -> TypeGuard[Hermitian]:
    return isinstance(obs, Hermitian) and len(obs.wires) > MAX_EXPANDED_WIRES


def _terms(q: Register, obs: Observable) -> tuple[torch.Tensor | None, list[str]]:
    layout = Layout.of(unconsumed(q))
    if isinstance(obs, Hermitian):
        validation.wires(layout, obs.wires)
    return pauli_terms(obs, layout.qubits)


def expval(q: Register, obs: Observable, *, shots: int | None = None) -> torch.Tensor:
    """Return the expectation value of `obs`: a Pauli word, a list of `(word, coefficient)`, or a `hermitian`.

    A word has a letter for every wire. With `shots`, it is an estimate from that many samples of each set of
    `group_terms`. Any other `obs` raises a `BridgeError`.
    """
    error = noise.readout_error()
    if _is_large(obs) and shots is None and error is None:
        return _moments(q, obs)[0]
    coefficients, words = _terms(q, obs)
    if error is not None:
        damping = torch.stack([_contrast(error) ** count for count in range(len(words[0]) + 1)])
        damping = damping[[len(word) - word.count("I") for word in words]]
        coefficients = damping if coefficients is None else coefficients * damping
    return _readout(ops.expval if shots is None or len(words) == 1 else ops.estimate, q, coefficients, words, shots)


def _contrast(error: torch.Tensor) -> torch.Tensor:
    """The factor by which a readout error shrinks ⟨Z⟩."""
    require((error >= 0) & (error <= 1), validation.NOT_A_PROBABILITY, "correct the noise model's readout")
    return 1 - 2 * error.double()


def expval_z(q: Register, wires: Wires | None = None, *, shots: int | None = None) -> torch.Tensor:
    """Return ⟨Z⟩ of each of `wires`, or of every wire. With `shots`, estimate them from that many samples."""
    means = _readout(ops.expval_z, q, wire_list(range(Layout.of(q).qubits) if wires is None else wires), shots)
    return means if (error := noise.readout_error()) is None else means * _contrast(error)


def var(q: Register, obs: Observable) -> torch.Tensor:
    """Return the variance of `obs`, an observable as for `expval`."""
    if noise.readout_error() is not None:
        raise BridgeError("var has no readout error", fix="compute it from expval, or from samples")
    if _is_large(obs):
        mean, square = _moments(q, obs)
        return square - mean * mean
    return _readout(ops.var, q, *_terms(q, obs))


def probs(q: Register, wires: Wires | None = None, *, shots: int | None = None) -> torch.Tensor:
    """Return the probability of each outcome of `wires`, or of all wires. The first is the most significant bit.

    With `shots`, they are the frequencies in that many samples.
    """
    chances = _readout(ops.probs, q, optional_wires(wires), shots)
    if (error := noise.readout_error()) is not None:
        contrast = _contrast(error)
        for _ in range(chances.shape[-1].bit_length() - 1):  # Each turn blurs the first bit, and makes it the last.
            zero, one = chances.chunk(2, -1)
            mean, half = (zero + one) / 2, (zero - one) / 2 * contrast
            chances = torch.stack([mean + half, mean - half], -1).flatten(-2)
    return chances


def state(q: Register) -> torch.Tensor:
    """Return a pure register's complex amplitudes. Wire 0 is the most significant bit of an index."""
    return _readout(ops.state, q)


def sample(q: Register, shots: int, wires: Wires | None = None) -> torch.Tensor:
    """Return `shots` random outcomes of `wires`, or of all wires, as int64 zeros and ones of shape (shots, wires).

    The register does not collapse. The result has no gradient.
    """
    bits = _drawn(ops.sample, q, shots, wires)
    return bits if (error := noise.readout_error()) is None else ops.misread(bits.bool(), error.detach()).long()


def counts(q: Register, shots: int, wires: Wires | None = None) -> torch.Tensor:
    """Return how often each outcome comes up in `shots` samples, in the order of `probs`. It has no gradient."""
    if noise.readout_error() is None:
        return _drawn(ops.counts, q, shots, wires)
    bits = sample(q, shots, wires)
    outcomes = (bits << torch.arange(bits.shape[-1] - 1, -1, -1)).sum(-1)
    zeros = outcomes.new_zeros(*outcomes.shape[:-1], validation.outcomes(bits.shape[-1]))
    return zeros.scatter_add(-1, outcomes, torch.ones_like(outcomes))


def _modified(fn: Callable[..., Register], controls: Wires, is_adjoint: bool) -> Callable[..., Register]:
    def run(q: Register, *args: Any, **kwargs: Any) -> Register:
        wires = wire_list(controls)
        if is_eager(unconsumed(q, "ctrl" if wires else "adjoint")):
            return tape.modified(lambda stand_in: unconsumed(fn(stand_in, *args, **kwargs)), q, wires, is_adjoint)
        return ops.end_modified(unconsumed(fn(ops.begin_modified(q), *args, **kwargs)), wires, is_adjoint)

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
