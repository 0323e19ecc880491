"""The dialect's `torch.library` ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge import BridgeError, ext
from dialects.quantum.ir import validation
from dialects.quantum.ir.definition import Kernel, define
from dialects.quantum.ir.gates import GATES, Gate
from dialects.quantum.ir.register import MAX_SIMULATED, REGISTER, Layout
from dialects.quantum.reference import eager, tape

Tensor = torch.Tensor
Wires = Sequence[Any]
MODIFIED = "SymInt[] wires, SymInt[] controls=[], bool adjoint=False"
_EAGER_STATES = 4  # An eager gate holds this many copies of the state at once.


def like(q: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """A fake result with the register's batch size in front."""
    return torch.empty((*Layout.of(q).batch, *shape), dtype=dtype or q.dtype, device=_device(q))


def _device(q: Tensor) -> torch.device | str:
    # Eager runs the fake kernels for their checks, and should allocate nothing for that.
    return "meta" if type(q) in (Tensor, torch.nn.Parameter) else q.device


def same(q: Tensor, **_: Any) -> Tensor:
    return torch.empty(q.shape, dtype=q.dtype, device=_device(q))


def require_shape(name: str, given: Tensor, model: Tensor) -> None:
    if given.shape != model.shape or given.dtype != model.dtype:
        raise BridgeError(
            f"{name} is {ext.describe(given.shape, given.dtype)}, not {ext.describe(model.shape, model.dtype)}"
        )


def _require(holds: Tensor, cause: str, fix: str) -> None:
    if not holds.all():
        raise ext.bridge_error_like(ValueError)(cause, fix=fix)


def _fake_alloc(qubits: int, batch: int | None, dtype: torch.dtype | None) -> Tensor:
    if qubits < 1 or (isinstance(batch, int) and batch < 1):
        raise BridgeError("a register needs at least one qubit, and a batch at least one member", fix="ask for more")
    if dtype not in (None, torch.complex64, torch.complex128):
        raise BridgeError(f"a register cannot hold {dtype}", fix="use torch.complex128 or torch.complex64")
    layout = Layout(qubits, dtype or torch.complex128, () if batch is None else (batch,))
    return torch.empty(layout.shape, dtype=layout.real)


def _alloc(qubits: int, batch: int | None, dtype: torch.dtype | None) -> Tensor:
    tape.refuse("alloc")
    layout = Layout(qubits, dtype or torch.complex128, () if batch is None else (batch,))
    layout.require_memory(_EAGER_STATES if qubits <= MAX_SIMULATED else 1)
    q = torch.zeros(layout.shape, dtype=layout.real)
    q[..., 0, 0] = 1
    return q


alloc = define(
    "alloc(int qubits, SymInt? batch=None, ScalarType? dtype=None) -> Tensor", _fake_alloc, _alloc, returns=REGISTER
)
define("clone(", same, lambda q: q.clone(), smooth=lambda q: q * 1, returns=REGISTER, consumes=False, is_defined=True)


def fake_load(amplitudes: Tensor) -> Tensor:
    if not amplitudes.is_complex():
        raise BridgeError("amplitudes must be complex", fix="convert them with .to(torch.complex128)")
    layout = Layout.of_shape((*amplitudes.shape, 2), amplitudes.dtype.to_real())
    return torch.empty(layout.shape, dtype=layout.real)


load = define(
    "load(Tensor amplitudes) -> Tensor",
    fake_load,
    lambda amplitudes: eager.register(amplitudes),
    smooth=lambda amplitudes: eager.register(amplitudes),
    returns=REGISTER,
)
"""The inverse of `state`: how a register enters a program."""

unitary_parameters: dict[str, str] = {}
"""For each op that takes modifiers, the parameters between its register and its wires."""


def _define_unitary(
    name: str, parameters: str, check: Kernel, compute: Kernel, check_values: Kernel | None = None
) -> None:
    def fake(q: Tensor, controls: Wires, adjoint: bool, **rest: Any) -> Tensor:
        check(Layout.of(q), **rest)
        validation.wires(Layout.of(q), [*controls, *rest["wires"]])
        return same(q)

    def real(**arguments: Any) -> Tensor:
        if check_values:
            check_values(**arguments)
        return arguments["q"].clone() if tape.record(name, arguments) else compute(**arguments)

    define(f"{name}(Tensor q, {parameters}{MODIFIED}) -> Tensor", fake, real, smooth=compute, returns=REGISTER)
    unitary_parameters[name] = parameters


def _check_gate(record: Gate, layout: Layout, wires: Wires, **angles: Tensor) -> None:
    validation.wires(layout, wires, record.wire_count)
    for angle in angles.values():
        validation.batched(layout, "an angle", angle, (), is_real=True)


def _check_pauli_rot(layout: Layout, angle: Tensor, word: str, wires: Wires) -> None:
    validation.wires(layout, wires)
    validation.word(word, len(wires))
    validation.batched(layout, "the angle", angle, (), is_real=True)


def _check_unitary(layout: Layout, matrix: Tensor, wires: Wires) -> None:
    validation.wires(layout, wires)
    if len(wires) > validation.MAX_UNITARY_WIRES:
        raise BridgeError(f"a matrix acts on at most {validation.MAX_UNITARY_WIRES} wires", fix="write it as gates")
    validation.batched(layout, f"the matrix for {len(wires)} wires", matrix, [2 ** len(wires)] * 2)


def _require_unitary(q: Tensor, matrix: Tensor, **_: Any) -> None:
    exact = matrix.to(torch.complex128)
    error = (exact.mH @ exact - torch.eye(exact.shape[-1])).abs()
    _require(
        error <= validation.tolerance(q.dtype, matrix.dtype), validation.NOT_UNITARY, "make its columns orthonormal"
    )


for _gate in GATES.values():
    _angles = "".join(f"Tensor {name}, " for name in _gate.angles)
    _define_unitary(_gate.name, _angles, functools.partial(_check_gate, _gate), functools.partial(eager.gate, _gate))
_define_unitary("pauli_rot", "Tensor angle, str word, ", _check_pauli_rot, eager.pauli_rot)
_define_unitary("unitary", "Tensor matrix, ", _check_unitary, eager.unitary, _require_unitary)


def fake_prepare(q: Tensor, amplitudes: Tensor, wires: Wires) -> Tensor:
    validation.wires(Layout.of(q), wires)
    validation.batched(
        Layout.of(q), f"the amplitudes of {len(wires)} wires", amplitudes, [validation.outcomes(len(wires))]
    )
    return same(q)


def _prepare(q: Tensor, amplitudes: Tensor, wires: Wires) -> Tensor:
    tape.refuse("prepare")
    slack = validation.tolerance(q.dtype, amplitudes.dtype)
    norm = amplitudes.to(torch.complex128).abs().square().sum(-1)
    _require((norm - 1).abs() <= slack, validation.NOT_NORMALISED, "divide them by their norm")
    others = eager.probs(q, wires)[..., 1:].sum(-1)
    _require(
        others <= validation.min_probability(Layout.of(q)), validation.NOT_ZERO, "prepare them first, or reset them"
    )
    return eager.prepare(q, amplitudes, wires)


prepare = define(
    "prepare(Tensor q, Tensor amplitudes, SymInt[] wires) -> Tensor",
    fake_prepare,
    _prepare,
    smooth=eager.prepare,
    returns=REGISTER,
)


def _fake_measure(q: Tensor, wire: int, reset: bool, postselect: int | None) -> tuple[Tensor, Tensor]:
    validation.wires(Layout.of(q), [wire])
    if postselect not in (None, 0, 1):
        raise BridgeError(f"cannot postselect on {postselect}", fix="use 0, 1 or None")
    return same(q), like(q, dtype=torch.bool)


def _measure(q: Tensor, wire: int, reset: bool, postselect: int | None) -> tuple[Tensor, Tensor]:
    tape.refuse("measure")
    if postselect is None:
        bit = eager.draw_outcomes(q, 1, [wire])[..., 0].bool()
    else:
        chance = eager.probs(q, [wire])[..., postselect]
        _require(
            chance > validation.min_probability(Layout.of(q)), validation.IMPOSSIBLE, "postselect on the other one"
        )
        bit = torch.full_like(chance, postselect, dtype=torch.bool)
    return eager.collapse(q, bit, wire, reset), bit


measure = define(
    "measure(Tensor q, SymInt wire, bool reset=False, int? postselect=None) -> (Tensor, Tensor)",
    _fake_measure,
    _measure,
    smooth=lambda bit, q, wire, reset, postselect: eager.collapse(q, bit, wire, reset),
    returns=REGISTER,
)


def refuse_estimate(shots: int | None) -> None:
    if shots is not None:
        raise BridgeError(
            "an estimate from finite shots has no gradient of its own",
            fix='compile the program with gradient="parameter-shift"',
        )


def _define_readout(schema: str, fake: Kernel, exact: Kernel, estimate: Kernel | None = None) -> Any:
    """`estimate` serves instead of `exact` when the op is given a number of shots."""
    name = schema.partition("(")[0]

    def real(**arguments: Any) -> Tensor:
        tape.refuse(name)
        shots = arguments.pop("shots") if estimate else None
        return exact(**arguments) if estimate is None or shots is None else estimate(shots=shots, **arguments)

    def smooth(shots: int | None = None, **arguments: Any) -> Tensor:
        refuse_estimate(shots)
        return exact(**arguments)

    return define(schema, fake, real, smooth=None if name in ("sample", "counts") else smooth, consumes=False)


def _fake_moment(q: Tensor, coefficients: Tensor | None, words: Sequence[str], shots: int | None = None) -> Tensor:
    validation.observable(Layout.of(q), words, coefficients)
    validation.shots(shots)
    return like(q)


def _fake_over_wires(shape: Callable[[int, Any], Sequence[int]], dtype: torch.dtype | None = None) -> Kernel:
    def fake(q: Tensor, wires: Wires | None, shots: int | None) -> Tensor:
        validation.shots(shots)
        if wires is not None:
            validation.wires(Layout.of(q), wires)
        return like(q, *shape(Layout.of(q).qubits if wires is None else len(wires), shots), dtype=dtype)

    return fake


def _for_each_outcome(count: int, shots: int | None) -> list[int]:
    return [validation.outcomes(count)]


def fake_state(q: Tensor) -> Tensor:
    return like(q, validation.outcomes(Layout.of(q).qubits), dtype=Layout.of(q).dtype)


expval = _define_readout(
    "expval(Tensor q, Tensor? coefficients, str[] words, int? shots=None) -> Tensor",
    _fake_moment,
    eager.expval,
    lambda q, coefficients, words, shots: eager.weighted(eager.estimated(eager.paulis(q, words), shots), coefficients),
)
expval_z = _define_readout(
    "expval_z(Tensor q, SymInt[] wires, int? shots=None) -> Tensor",
    _fake_over_wires(lambda count, shots: [count]),
    eager.expval_z,
    lambda q, wires, shots: (1 - 2 * eager.sample(q, shots, wires).to(q.dtype)).mean(-2),
)
var = _define_readout("var(Tensor q, Tensor? coefficients, str[] words) -> Tensor", _fake_moment, eager.var)
probs = _define_readout(
    "probs(Tensor q, SymInt[]? wires=None, int? shots=None) -> Tensor",
    _fake_over_wires(_for_each_outcome),
    eager.probs,
    lambda q, wires, shots: eager.counts(q, shots, wires).to(q.dtype) / shots,
)
state = _define_readout("state(Tensor q) -> Tensor", fake_state, eager.state)
sample = _define_readout(
    "sample(Tensor q, int shots, SymInt[]? wires=None) -> Tensor",
    _fake_over_wires(lambda count, shots: [shots, count], torch.int64),
    eager.sample,
)
counts = _define_readout(
    "counts(Tensor q, int shots, SymInt[]? wires=None) -> Tensor",
    _fake_over_wires(_for_each_outcome, torch.int64),
    eager.counts,
)


def _no_gradient(**_: Any) -> Tensor:
    raise BridgeError(tape.NO_GRADIENT, fix=tape.NO_GRADIENT_FIX)


begin_modified = define("begin_modified(Tensor q) -> Tensor", same, tape.begin, smooth=_no_gradient, returns=REGISTER)
end_modified = define(
    "end_modified(Tensor q, SymInt[] controls=[], bool adjoint=False) -> Tensor",
    same,
    tape.end,
    smooth=_no_gradient,
    returns=REGISTER,
)
