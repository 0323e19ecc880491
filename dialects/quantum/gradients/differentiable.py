"""The adjoint method in ordinary ops, for a gradient that is differentiated again.

The pair is a register with one more wire in front, which is 0 for the state and 1 for its cotangent. Undoing a gate is
a gate, and an angle's gradient is a readout, so each order of derivative doubles the memory, whatever the depth.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from bridge import BridgeError, ext
from dialects.quantum.ir import ops, validation
from dialects.quantum.ir.calls import angle_names, substitute
from dialects.quantum.ir.gates import GATES, WORD_GATES
from dialects.quantum.ir.matrices import GateMatrix, pauli_basis
from dialects.quantum.ir.records import Call
from dialects.quantum.reference import eager

Tensor = torch.Tensor
Gradients = Mapping[str, Any]
quantum = torch.ops.quantum

MAX_CONTROLS = 12
"""On a gate with an angle. Its generator has a Pauli word for each subset of them."""
RULES: dict[Any, Callable[..., Gradients]] = {}


def _joined(state: Tensor, cotangent: Tensor) -> Tensor:
    return ops.load(torch.cat([state, cotangent], -1))


def halves(wide: Tensor) -> Sequence[Tensor]:
    return ops.state(wide).chunk(2, -1)


def start_pair(state: Tensor) -> Tensor:
    return _joined(state, torch.zeros_like(state))


def add_cotangent(pair: Tensor, amplitudes: Tensor) -> Tensor:
    """The pair with these amplitudes added to its cotangent, in the form that the gradient is being built in."""
    if not ext.is_creating_graph():
        return quantum.state_backward.default(pair, amplitudes)
    state, cotangent = halves(pair)
    return _joined(state, cotangent + amplitudes)


def add_pairs(pair: Tensor, other: Tensor) -> Tensor:
    return add_cotangent(pair, halves(other)[1])


def _like(gradient: Tensor, argument: Tensor) -> Tensor:
    return gradient.sum_to_size(argument.shape).to(argument.dtype)


@functools.cache
def _generator(factor: GateMatrix) -> dict[str, float]:
    """The weight of each Pauli word in G, where the matrix is exp(-i angle G)."""
    matrix = 1j * factor.rate * factor.sine
    weights = {word: np.vdot(pauli, matrix).real for word, pauli in pauli_basis(len(matrix).bit_length() - 1).items()}
    return {word: float(weight) / len(matrix) for word, weight in weights.items() if abs(weight) > 1e-12}


def _slope(wide: Tensor, generator: Mapping[str, float], targets: Any, controls: Any) -> tuple[Tensor, Tensor]:
    """The pair, and Im ⟨cotangent|G|state⟩ under the controls, which is -⟨Y ⊗ G⟩ / 2."""
    if len(controls) > MAX_CONTROLS:
        cause = f"a gate with more than {MAX_CONTROLS} controls has a first derivative in reverse mode only"
        raise BridgeError(cause, fix="gather the controls in one further wire")
    subsets, terms = list(map("".join, itertools.product("IZ", repeat=len(controls)))), []
    for word, weight in generator.items():
        # A wire that is known only at run time can be read in the basis of Z alone.
        turns = {
            k: {"X": quantum.h, "Y": quantum.sx}[word[k]]
            for k, w in enumerate(targets)
            if type(w) is not int and word[k] in "XY"
        }
        for k, turn in turns.items():
            wide = turn.default(wide, [targets[k]])
        letters = "".join("Z" if k in turns else letter for k, letter in enumerate(word))
        values = ops.paulis(wide, [f"Y{letters}{subset}" for subset in subsets], [0, *targets, *controls])
        for k, turn in turns.items():
            wide = turn.default(wide, [targets[k]], [], True)
        for _ in controls:  # Each is the projector (I - Z) / 2.
            values = values[..., 0::2] - values[..., 1::2]
        terms.append(values[..., 0] * (-weight / 2 ** (1 + len(controls))))
    return wide, functools.reduce(torch.add, terms)


def _through_gate(name: str, cotangents: Any, results: Any, q: Any, adjoint: bool, **arguments: Any) -> Gradients:
    wide, found = cotangents[0], {}
    wires, controls = ([wire + 1 for wire in arguments[key]] for key in ("wires", "controls"))
    whole = Call(name, tuple(wires), angle_names(name), tuple(controls), adjoint)
    word = [arguments["word"]] if name == "pauli_rot" else []
    if name in WORD_GATES and not word:
        calls = substitute(whole, WORD_GATES[name].decomposition(arguments["word"]))
    else:
        calls = substitute(whole, GATES[name].decompositions[0]) if len(whole.angles) > 1 else [whole]
    for call in reversed(calls):
        for key in call.angles:
            own = 0 if word else GATES[call.name].controls
            generator = {word[0]: 0.5} if word else _generator(*GATES[call.name].factors)
            wide, slope = _slope(wide, generator, call.wires[own:], (*call.controls, *call.wires[:own]))
            found[key] = _like(-slope if call.adjoint else slope, arguments[key])
        angles = [arguments[key] for key in call.angles]
        wide = getattr(quantum, call.name).default(wide, *angles, *word, call.wires, call.controls, not call.adjoint)
    return {"q": wide, **found}


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def by_formula(formula: Callable[..., Tensor], cotangent: Tensor, state: Tensor, **arguments: Any) -> dict[str, Any]:
    """The gradients of one of `eager`'s formulas, with that of the register in its saved form."""
    inputs = {key: x for key, x in arguments.items() if torch.is_tensor(x) and _is_inexact(x)} | {"q": state}
    with torch.enable_grad():
        leaves = [tensor.requires_grad_() for tensor in inputs.values()]
        result = formula(q=eager.register(state) if state.is_complex() else state, **arguments)
        found = torch.autograd.grad(result, leaves, cotangent, create_graph=True, allow_unused=True)
    return {key: gradient for key, gradient in zip(inputs, found, strict=True) if gradient is not None}


def _through_dense(
    formula: Callable[..., Tensor], cotangents: Any, results: Any, q: Any, **arguments: Any
) -> Gradients:
    """The state is saved, since the op has no inverse, or none where its matrix is not quite unitary."""
    found = by_formula(formula, eager.register(halves(cotangents[0])[1]), q.saved, **arguments)
    return found | {"q": _joined(q.saved, found["q"])}


def _through_measure(cotangents: Any, results: Any, q: Any, wire: int, reset: bool, **_: Any) -> Gradients:
    return _through_dense(eager.collapse, cotangents, results, q, bit=results[1], wire=wire, reset=reset)


def _through_probs(cotangents: Any, results: Any, q: Any, wires: Any, shots: int | None) -> Gradients:
    validation.no_shots(shots)
    return {"q": add_cotangent(q.cotangent, by_formula(eager.probs, cotangents[0], q.saved, wires=wires)["q"])}


def _through_paulis(cotangents: Any, results: Any, q: Any, words: Sequence[str], wires: Any) -> Gradients:
    return {"q": add_cotangent(q.cotangent, ops.pauli_sum(ops.load(q.saved), 2 * cotangents[0], words, wires))}


def _overlaps(bra: Tensor, ket: Tensor, words: Sequence[str], wires: Any) -> Tensor:
    """Re ⟨bra|P|ket⟩ for each word."""
    return ops.paulis(_joined(bra, ket), [f"X{word}" for word in words], [0, *(wire + 1 for wire in wires)]) / 2


def through_pauli_sum(cotangents: Any, results: Any, q: Any, weights: Tensor, words: Any, wires: Any) -> Gradients:
    """The rule for any order."""
    change = ops.pauli_sum(ops.load(cotangents[0]), weights, words, wires)
    slopes = _overlaps(cotangents[0], q.saved, words, wires)
    return {"q": add_cotangent(q.cotangent, change), "weights": _like(slopes, weights)}


def _through_expval_z(cotangents: Any, results: Any, q: Any, wires: Any, shots: int | None) -> Gradients:
    validation.no_shots(shots)
    words = ["I" * k + "Z" + "I" * (len(wires) - 1 - k) for k in range(len(wires))]
    return _through_paulis(cotangents, results, q, words, wires)


def _through_moment(
    is_variance: bool, cotangents: Any, results: Any, q: Any, coefficients: Any, words: Any, shots: int | None = None
) -> Gradients:
    validation.no_shots(shots)
    wires, scale = list(range(len(words[0]))), cotangents[0][..., None]
    weights = torch.ones(len(words), dtype=scale.dtype) if coefficients is None else coefficients.to(scale.dtype)
    change, slopes = (
        ops.pauli_sum(ops.load(q.saved), weights, words, wires),
        ops.paulis(ops.load(q.saved), words, wires),
    )
    if is_variance:
        mean = (q.saved.conj() * change).real.sum(-1, keepdim=True)
        slopes = 2 * (_overlaps(change, q.saved, words, wires) - mean * slopes)
        change = ops.pauli_sum(ops.load(change), weights, words, wires) - 2 * mean * change
    found = {} if coefficients is None else {"coefficients": _like(scale * slopes, coefficients)}
    return {"q": add_cotangent(q.cotangent, 2 * scale * change), **found}


RULES |= {op: functools.partial(_through_gate, name) for op, name in ops.UNITARY_NAMES.items()}
RULES |= {
    quantum.unitary.default: functools.partial(_through_dense, eager.unitary),
    ops.prepare: functools.partial(_through_dense, eager.prepare),
    ops.measure: _through_measure,
    ops.load: lambda cotangents, results, amplitudes: {"amplitudes": halves(cotangents[0])[1]},
    ops.state: lambda cotangents, results, q: {"q": add_cotangent(q.cotangent, cotangents[0])},
    ops.probs: _through_probs,
    ops.paulis: _through_paulis,
    ops.expval_z: _through_expval_z,
    ops.expval: functools.partial(_through_moment, False),
    ops.var: functools.partial(_through_moment, True),
}
