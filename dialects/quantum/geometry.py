"""How a circuit's state moves with its parameters."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bridge import ext
from dialects.quantum import functions
from dialects.quantum.arguments import Register, Step, consuming, is_fresh, logging_steps
from dialects.quantum.ir import ops
from dialects.quantum.ir.calls import angle_names
from dialects.quantum.ir.gates import GATES, NAMED_GATES
from dialects.quantum.ir.register import Layout

_MAX_COPIES_PER_PARAMETER = 4
"""Past that, a tangent for each parameter is less work than a shifted copy for each angle."""


class _Gate(NamedTuple):
    op: Any
    angles: tuple[Tensor, ...]
    others: tuple[Any, ...]


def _gates(fn: Callable[[], Register]) -> tuple[Layout, list[_Gate] | None]:
    """The named gates on fixed wires from `alloc` to the register that `fn` returns; None if it does anything else."""
    seen: set[Any] = set()
    with logging_steps() as steps:
        last = ext.rehearse(fn, on_op=lambda op, _: seen.add(op))
    layout, gates = Layout.of(last), [gate for step in steps if (gate := _as_gate(step))]
    registers = [*(step.q for step in steps), last]
    is_chain = is_fresh(registers[0]) and all(step.result is q for step, q in zip(steps, registers[1:], strict=True))
    others = {op for op in seen if getattr(op, "namespace", None) == "quantum"} - {ops.alloc, *(x.op for x in gates)}
    return layout, gates if is_chain and len(gates) == len(steps) and not (others or layout.batch) else None


def _as_gate(step: Step) -> _Gate | None:
    if (name := ops.UNITARY_NAMES.get(step.op)) not in NAMED_GATES:
        return None
    count = len(angle_names(name))
    is_fixed = all(type(leaf) in (int, str) for leaf in ext.pytree.tree_leaves(step.args[count:]))
    return _Gate(step.op, step.args[:count], step.args[count:]) if is_fixed else None


def _shifts(gate: _Gate) -> Iterator[list[tuple[float, float]]]:
    """For each angle, the shifts and the weights of the states whose sum is the derivative."""
    name = ops.UNITARY_NAMES[gate.op]
    for k in range(len(gate.angles)):
        record = GATES.get(name)
        rate = record.factors[k].rate if record else 0.5
        has_constant = record.controls or record.factors[k].constant.any() if record else name != "pauli_rot"
        quarter = math.pi / 2 / rate
        yield [(quarter, rate / 2), (-quarter, -rate / 2)] if has_constant else [(quarter, rate)]


def _real(state: Tensor) -> Tensor:
    return torch.view_as_real(state).flatten(-2)


def _from_slopes(slopes: Tensor, state: Tensor) -> Tensor:
    phases = slopes @ _real(1j * state)[..., None]  # ⟨ψ|∂ψ⟩ is imaginary, since the norm is fixed.
    return slopes @ slopes.mT - phases @ phases.mT


def _by_tangents(fn: Callable[[Tensor], Register], theta: Tensor) -> Tensor:
    def parts(angles: Tensor) -> tuple[Tensor, Tensor]:
        return _real(state := functions.state(fn(angles))), state

    slopes, state = torch.func.jacfwd(parts, has_aux=True)(theta)
    return _from_slopes(slopes.reshape(*state.shape[:-1], 2 * state.shape[-1], theta.numel()).mT, state)


def _by_shifts(fn: Callable[[Tensor], Register], theta: Tensor) -> Tensor | None:
    """One batch has the state, and a copy for each shift of an angle. None where that does not apply."""
    layout, gates = _gates(functools.partial(fn, theta))
    rules = [rule for gate in gates or () for rule in _shifts(gate)]
    rows = [(k, shift, weight) for k, rule in enumerate(rules) for shift, weight in rule]
    if not gates or not 0 < len(rows) <= _MAX_COPIES_PER_PARAMETER * theta.numel():
        return None
    shifts, weights = np.zeros((len(rules), len(rows) + 1)), np.zeros((len(rows), len(rules)))
    for row, (k, shift, weight) in enumerate(rows):
        shifts[k, row], weights[row, k] = shift, weight

    def angles_of(theta: Tensor) -> tuple[Tensor, Tensor]:
        with logging_steps(is_dry=True) as steps:
            fn(theta)
        own = (step.args[: len(gate.angles)] for step, gate in zip(steps, gates, strict=True))
        return (angles := torch.stack([angle.double() for angle in itertools.chain(*own)])), angles

    jacobian, angles = torch.func.jacfwd(angles_of, has_aux=True)(theta)
    shifted = iter(angles[:, None] + torch.from_numpy(shifts))
    q = functions.alloc(layout.qubits, batch=len(rows) + 1, dtype=layout.dtype)
    for gate in gates:
        q = consuming(gate.op, q, *(next(shifted) for _ in gate.angles), *gate.others)
    states = functions.state(q)
    mixing = (torch.from_numpy(weights) @ jacobian.reshape(len(rules), -1).double()).to(layout.dtype.to_real())
    return mixing.mT @ _from_slopes(_real(states[:-1]), states[-1]) @ mixing


def metric_tensor(fn: Callable[..., Register]) -> Callable[..., Tensor]:
    """Return a function that gives the Fubini-Study metric, Re(⟨∂i ψ|∂j ψ⟩ - ⟨∂i ψ|ψ⟩⟨ψ|∂j ψ⟩), of `fn(theta, *args)`.

    `fn` returns a register. The result has the shape of `theta` twice, behind the register's batch size. It is the
    whole matrix, so it takes a few states for each element of `theta`.
    """

    def metric(theta: Any, *args: Any, **kwargs: Any) -> Tensor:
        def circuit(angles: Tensor) -> Register:
            return fn(angles, *args, **kwargs)

        theta = torch.as_tensor(theta)
        matrix = _by_shifts(circuit, theta) if ext.is_capturing() else None
        matrix = _by_tangents(circuit, theta) if matrix is None else matrix
        return matrix.reshape((*matrix.shape[:-2], *theta.shape, *theta.shape))

    return metric
