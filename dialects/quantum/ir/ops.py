"""The dialect's `torch.library` ops, each with the fake kernel that verifies it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge import BridgeError
from dialects.quantum.ir import validation
from dialects.quantum.ir.channels import CHANNELS, MAX_KRAUS_WIRES, groups_of
from dialects.quantum.ir.definition import Kernel, define
from dialects.quantum.ir.gates import GATES, WORD_GATES
from dialects.quantum.ir.records import Gate, WordGate
from dialects.quantum.ir.register import REGISTER, Layout
from dialects.quantum.ir.tables import check_table

Tensor = torch.Tensor
Wires = Sequence[Any]
MODIFIED = "SymInt[] wires, SymInt[] controls=[], bool adjoint=False"
"""The last parameters of every op that `adjoint` and `ctrl` apply to."""


def _device(q: Tensor) -> torch.device | str:
    # Eager runs the fake kernels for their checks, and should allocate nothing for that.
    return "meta" if type(q) in (Tensor, torch.nn.Parameter) else q.device


def _fake_result(q: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor with the register's batch size in front of `shape`."""
    return torch.empty((*Layout.of(q).batch, *shape), dtype=dtype or q.dtype, device=_device(q))


def _fake_register(q: Tensor, **_: Any) -> Tensor:
    return torch.empty(q.shape, dtype=q.dtype, device=_device(q))


def allocated(qubits: int, batch: int | None, dtype: torch.dtype | None, is_mixed: bool = False) -> Layout:
    if qubits < 1 or (isinstance(batch, int) and batch < 1):
        raise BridgeError("a register needs at least one qubit, and a batch at least one member", fix="ask for more")
    if dtype not in (None, torch.complex64, torch.complex128):
        raise BridgeError(f"a register cannot hold {dtype}", fix="use torch.complex128 or torch.complex64")
    return Layout(qubits, dtype or torch.complex128, () if batch is None else (batch,), is_mixed)


def _fake_alloc(**arguments: Any) -> Tensor:
    layout = allocated(**arguments)
    return torch.empty(layout.shape, dtype=layout.real)


def _fake_entries(q: Tensor) -> Tensor:
    if not Layout.of(q).is_mixed:
        raise BridgeError("these are not the entries of a density matrix")
    validation.outcomes(Layout.of(q).index_bits)
    return _fake_register(q)


def fake_load(amplitudes: Tensor) -> Tensor:
    if not amplitudes.is_complex():
        raise BridgeError("amplitudes must be complex", fix="convert them with .to(torch.complex128)")
    layout = Layout.of_shape((*amplitudes.shape, 2), amplitudes.dtype.to_real())
    return torch.empty(layout.shape, dtype=layout.real)


def _check_gate(record: Gate, layout: Layout, wires: Wires, **angles: Tensor) -> None:
    validation.wires(layout, wires, record.wire_count)
    for angle in angles.values():
        validation.batched(layout, "an angle", angle, (), is_real=True)


def _check_word_gate(record: WordGate, layout: Layout, angle: Tensor, word: str, wires: Wires) -> None:
    validation.wires(layout, wires)
    validation.word(word, len(wires), record)
    validation.batched(layout, "the angle", angle, (), is_real=True)


def _check_barrier(layout: Layout, wires: Wires) -> None:
    validation.wires(layout, wires)


def _check_unitary(layout: Layout, matrix: Tensor, wires: Wires) -> None:
    validation.wires(layout, wires)
    if len(wires) > validation.MAX_UNITARY_WIRES:
        raise BridgeError(f"a matrix acts on at most {validation.MAX_UNITARY_WIRES} wires", fix="write it as gates")
    validation.batched(layout, f"the matrix for {len(wires)} wires", matrix, [2 ** len(wires)] * 2)


def _fake_unitary(check: Kernel, q: Tensor, controls: Wires, adjoint: bool, **rest: Any) -> Tensor:
    check(Layout.of(q), **rest)
    if check is not _check_barrier:  # That may lie across a control.
        validation.wires(Layout.of(q), [*controls, *rest["wires"]])
    return _fake_register(q)


def _fake_gates(q: Tensor, adjoint: bool, **rest: Any) -> Tensor:
    check_table(Layout.of(q), **rest)
    return _fake_register(q)


def _fake_prepare(q: Tensor, amplitudes: Tensor, wires: Wires) -> Tensor:
    validation.wires(Layout.of(q), wires)
    validation.batched(
        Layout.of(q), f"the amplitudes of {len(wires)} wires", amplitudes, [validation.outcomes(len(wires))]
    )
    return _fake_register(q)


def _fake_channel(name: str, q: Tensor, probability: Tensor, wires: Wires) -> tuple[Tensor, Tensor]:
    for group in (groups := groups_of(name, wires)) or [()]:
        validation.wires(Layout.of(q), group, CHANNELS[name].wire_count)
    validation.batched(Layout.of(q), "the probability", probability, (), is_real=True)
    return _fake_register(q), _fake_result(q, len(groups), dtype=torch.int64)


def _fake_kraus(q: Tensor, matrices: Tensor, wires: Wires) -> tuple[Tensor, Tensor]:
    validation.wires(Layout.of(q), wires)
    if len(wires) > MAX_KRAUS_WIRES:
        raise BridgeError(f"Kraus matrices act on at most {MAX_KRAUS_WIRES} wires", fix="write it as smaller channels")
    shape = max(matrices.shape[-3] if matrices.ndim > 2 else 1, 1), *[2 ** len(wires)] * 2
    validation.batched(Layout.of(q), f"the list of Kraus matrices for {len(wires)} wires", matrices, shape)
    return _fake_register(q), _fake_result(q, 1, dtype=torch.int64)


def _fake_misread(bits: Tensor, probability: Tensor) -> Tensor:
    if bits.dtype is not torch.bool or probability.ndim or probability.is_complex():
        raise BridgeError("a readout error takes bools and one real probability", fix="pass a float or a 0-d tensor")
    return torch.empty(bits.shape, dtype=torch.bool, device=_device(bits))


def _fake_measure(q: Tensor, wire: int, reset: bool, postselect: int | None) -> tuple[Tensor, Tensor]:
    validation.wires(Layout.of(q), [wire])
    if postselect not in (None, 0, 1):
        raise BridgeError(f"cannot postselect on {postselect}", fix="use 0, 1 or None")
    return _fake_register(q), _fake_result(q, dtype=torch.bool)


def _fake_moment(q: Tensor, coefficients: Tensor | None, words: Sequence[str], shots: int | None = None) -> Tensor:
    validation.observable(Layout.of(q), words, coefficients)
    validation.shots(shots)
    return _fake_result(q)


def _fake_over_wires(shape: Callable[[int, Any], Sequence[int]], dtype: torch.dtype | None = None) -> Kernel:
    """The fake kernel of a readout whose `shape` follows from its numbers of wires and of shots."""

    def fake(q: Tensor, wires: Wires | None, shots: int | None) -> Tensor:
        validation.shots(shots)
        if wires is not None:
            validation.wires(Layout.of(q), wires)
        return _fake_result(q, *shape(Layout.of(q).qubits if wires is None else len(wires), shots), dtype=dtype)

    return fake


def _fake_paulis(q: Tensor, words: Sequence[str], wires: Wires) -> Tensor:
    validation.wires(Layout.of(q), wires)
    for word in words or [""]:
        validation.word(word, len(wires))
        if any(letter in "XY" and not isinstance(wire, int) for letter, wire in zip(word, wires, strict=True)):
            raise BridgeError("a wire that is known only at run time takes the letters I and Z alone")
    return _fake_result(q, len(words))


def _fake_pauli_sum(q: Tensor, weights: Tensor, words: Sequence[str], wires: Wires) -> Tensor:
    validation.batched(
        Layout.of(q), "the list of weights", weights, _fake_paulis(q, words, wires).shape[-1:], is_real=True
    )
    return fake_state(q)


def fake_state(q: Tensor) -> Tensor:
    validation.pure(Layout.of(q), "state")
    return _fake_result(q, validation.outcomes(Layout.of(q).qubits), dtype=Layout.of(q).dtype)


_transform, _readout = functools.partial(define, returns=REGISTER), functools.partial(define, consumes=False)

UNITARIES: dict[str, tuple[str, Kernel]] = {
    **{
        name: ("".join(f"Tensor {angle}, " for angle in gate.angles), functools.partial(_check_gate, gate))
        for name, gate in GATES.items()
    },
    **{
        name: ("Tensor angle, str word, ", functools.partial(_check_word_gate, gate))
        for name, gate in WORD_GATES.items()
    },
    "barrier": ("", _check_barrier),
    "unitary": ("Tensor matrix, ", _check_unitary),
}
"""For each op that takes modifiers, the parameters between its register and its wires, and their check."""
UNITARY_NAMES = {
    _transform(f"{name}(Tensor q, {parameters}{MODIFIED}) -> Tensor", functools.partial(_fake_unitary, check)): name
    for name, (parameters, check) in UNITARIES.items()
}
"""The name of each of those ops."""

TABLE_PARAMETERS = "Tensor shared, Tensor batched, str table, SymInt[] controls=[], bool adjoint=False"
gates = _transform(f"gates(Tensor q, {TABLE_PARAMETERS}) -> Tensor", _fake_gates)
"""A long run of gates, on the way to the native kernels. See `tables`."""

alloc = _transform("alloc(int qubits, SymInt? batch=None, ScalarType? dtype=None) -> Tensor", _fake_alloc)
alloc_mixed = _transform(
    "alloc_mixed(int qubits, SymInt? batch=None, ScalarType? dtype=None) -> Tensor",
    functools.partial(_fake_alloc, is_mixed=True),
)
clone = _transform("clone", _fake_register, consumes=False)
load = _transform("load(Tensor amplitudes) -> Tensor", fake_load)
"""The inverse of `state`: how a register enters a program."""
entries = _readout("entries(Tensor q) -> Tensor", _fake_entries)
load_entries = _transform("load_entries(Tensor entries) -> Tensor", lambda entries: _fake_entries(entries))
"""A mixed register's `state` and `load`. Each row of the density matrix is pairs of a real and an imaginary part."""
NOISE = {
    name: _transform(
        f"{name}(Tensor q, Tensor probability, SymInt[] wires) -> (Tensor, Tensor)",
        functools.partial(_fake_channel, name),
    )
    for name in CHANNELS
} | {"kraus": _transform("kraus(Tensor q, Tensor matrices, SymInt[] wires) -> (Tensor, Tensor)", _fake_kraus)}
"""The second result says which term a pure register drew at each use of the channel. A mixed one gives 0."""
misread = define("misread(Tensor bits, Tensor probability) -> Tensor", _fake_misread)
"""Each bit, flipped with this chance."""
prepare = _transform("prepare(Tensor q, Tensor amplitudes, SymInt[] wires) -> Tensor", _fake_prepare)
measure = _transform(
    "measure(Tensor q, SymInt wire, bool reset=False, int? postselect=None) -> (Tensor, Tensor)", _fake_measure
)
begin_modified = _transform("begin_modified(Tensor q) -> Tensor", _fake_register)
end_modified = _transform("end_modified(Tensor q, SymInt[] controls=[], bool adjoint=False) -> Tensor", _fake_register)
"""These two mark the gates of `adjoint` and `ctrl` in a captured graph, until `transforms.modifiers` removes them."""
begin_noise = _transform("begin_noise(Tensor q) -> Tensor", _fake_register)
end_noise = _transform("end_noise(Tensor q) -> Tensor", _fake_register)
"""These two mark the noise of the gate before. Modifiers leave it as it is, and keep it behind that gate."""
shot_count = define("shot_count(int count) -> Tensor", lambda count: torch.empty((), dtype=torch.int64))
"""The number of trips of the loop of `shots`, until `transforms.mark_shots` has marked that loop."""

expval = _readout("expval(Tensor q, Tensor? coefficients, str[] words, int? shots=None) -> Tensor", _fake_moment)
estimate = _readout("estimate(Tensor q, Tensor? coefficients, str[] words, int shots) -> Tensor", _fake_moment)
"""`expval` with shots, where words that agree on every wire share their samples."""
var = _readout("var(Tensor q, Tensor? coefficients, str[] words) -> Tensor", _fake_moment)
state = _readout("state(Tensor q) -> Tensor", fake_state)
paulis = _readout("paulis(Tensor q, str[] words, SymInt[] wires) -> Tensor", _fake_paulis)
"""⟨P⟩ for each of the words over `wires`. With `pauli_sum`, it serves the derivatives beyond the first."""
pauli_sum = _readout("pauli_sum(Tensor q, Tensor weights, str[] words, SymInt[] wires) -> Tensor", _fake_pauli_sum)
"""The amplitudes of Σ weight P |state⟩."""
expval_z = _readout(
    "expval_z(Tensor q, SymInt[] wires, int? shots=None) -> Tensor", _fake_over_wires(lambda count, shots: [count])
)
probs = _readout(
    "probs(Tensor q, SymInt[]? wires=None, int? shots=None) -> Tensor",
    _fake_over_wires(lambda count, shots: [validation.outcomes(count)]),
)
sample = _readout(
    "sample(Tensor q, int shots, SymInt[]? wires=None) -> Tensor",
    _fake_over_wires(lambda count, shots: [shots, count], torch.int64),
)
counts = _readout(
    "counts(Tensor q, int shots, SymInt[]? wires=None) -> Tensor",
    _fake_over_wires(lambda count, shots: [validation.outcomes(count)], torch.int64),
)
