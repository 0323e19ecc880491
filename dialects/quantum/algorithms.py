"""Building blocks of algorithms, as plain functions over gates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

import bridge
from bridge import BridgeError
from dialects.quantum.arguments import (
    Angle,
    Register,
    Wire,
    Wires,
    is_recorded,
    require,
    tensor_of,
    unconsumed,
    wire_list,
)
from dialects.quantum.functions import GATE_FUNCTIONS, ctrl, fermionic_excitation, pauli_rot
from dialects.quantum.ir import validation
from dialects.quantum.ir.register import Layout
from dialects.quantum.observables import Observable, pauli_terms

_MAX_UNROLLED_GATES = 256


def basis_state(q: Register, bits: Any, wires: Wires | None = None) -> Register:
    """Apply X to each of `wires`, or of all wires, whose bit is 1. From the zero state, that gives the state `bits`.

    `bits` is a string or a list of zeros and ones, or a tensor of them, perhaps with the batch size in front. Anything
    else raises a `BridgeError`.
    """
    listed = wire_list(range(Layout.of(unconsumed(q)).qubits) if wires is None else wires)
    validation.wires(Layout.of(q), listed)
    is_tensor = isinstance(bits, torch.Tensor)
    if (bits.shape[-1:] if is_tensor else (len(bits),) if hasattr(bits, "__len__") else ()) != (len(listed),):
        raise BridgeError(f"{len(listed)} wires need as many bits", fix="pass one for each wire, or name the wires")
    if is_tensor:
        require((bits == 0) | (bits == 1), "a bit is neither 0 nor 1", "round it")
        for k, wire in enumerate(listed):
            turn = math.pi * bits[..., k].double()
            q = GATE_FUNCTIONS["ry"](GATE_FUNCTIONS["phase"](q, turn, wire), turn, wire)
        return q
    for bit, wire in zip(bits, listed, strict=True):
        if bit not in (0, 1, "0", "1"):
            raise BridgeError(f"the bit {bit!r} is neither 0 nor 1", fix="pass zeros and ones")
        q = GATE_FUNCTIONS["x"](q, wire) if int(bit) else q
    return q


def qft(q: Register, wires: Wires) -> Register:
    """Apply the quantum Fourier transform to `wires`, of which the first is the most significant bit."""
    listed = wire_list(wires)
    validation.wires(Layout.of(unconsumed(q)), listed)
    for k, wire in enumerate(listed):
        q = GATE_FUNCTIONS["h"](q, wire)
        for distance, other in enumerate(listed[k + 1 :], 1):
            q = GATE_FUNCTIONS["cphase"](q, math.pi / 2**distance, other, wire)
    for k in range(len(listed) // 2):
        q = GATE_FUNCTIONS["swap"](q, listed[k], listed[-1 - k])
    return q


def mcx(q: Register, controls: Wires, target: Wire) -> Register:
    """Apply X to `target` where every wire of `controls` is 1."""
    listed = wire_list(controls)
    if len(listed) > 2:
        return ctrl(GATE_FUNCTIONS["x"], listed)(q, target)
    return GATE_FUNCTIONS[("x", "cnot", "toffoli")[len(listed)]](q, *listed, target)


def _product_formula(count: int, order: int) -> list[tuple[int, float]]:
    """Suzuki's: the terms of one step in order, each with its share of the step's time."""
    if order == 1:
        return [(k, 1.0) for k in range(count)]
    if order == 2:
        factors = [(k, 0.5) for k in (*range(count), *reversed(range(count)))]
    else:
        outer, inner = 1 / (4 - 4 ** (1 / (order - 1))), _product_formula(count, order - 2)
        factors = [(k, part * share) for part in (outer, outer, 1 - 4 * outer, outer, outer) for k, share in inner]
    return [(k, sum(share for _, share in same)) for k, same in itertools.groupby(factors, lambda factor: factor[0])]


def trotter(q: Register, obs: Observable, time: Angle, steps: int = 1, order: int = 1) -> Register:
    """Apply exp(-i `time` `obs`) by a product formula, in so many `steps`. Each step takes the terms in their order.

    `order` is 1 or an even number, and the error falls as `steps` to that power. Any other raises a `BridgeError`.
    """
    if type(steps) is not int or steps < 1 or order not in (1, 2, 4, 6, 8):
        cause = f"there is no product formula of order {order} with {steps} steps"
        raise BridgeError(cause, fix="use the order 1, 2, 4, 6 or 8, and a whole number of steps from 1 up")
    layout = Layout.of(unconsumed(q))
    coefficients, words = pauli_terms(obs, layout.qubits)
    validation.observable(layout, words, coefficients)
    angles = tensor_of(time, "the time", torch.float64).double()[..., None] * (2 / steps)
    angles = angles if coefficients is None else angles * coefficients
    factors = _product_formula(len(words), order)

    def step(_: Any, q: Register) -> Register:
        for k, share in factors:
            wires = [wire for wire, letter in enumerate(words[k]) if letter != "I"] or [0]
            q = pauli_rot(q, angles[..., k] * share, "".join(words[k][wire] for wire in wires), wires)
        return q

    if is_recorded() and steps > 1 and steps * len(factors) > _MAX_UNROLLED_GATES:
        return bridge.for_loop(steps, step, q)
    for i in range(steps):
        q = step(i, q)
    return q


def excitations(electrons: int, qubits: int) -> tuple[list[list[int]], list[list[int]]]:
    """Return the single and the double excitations that keep the spin, as PennyLane's `qchem.excitations` does.

    Each lists its occupied wires and then its virtual ones. Even wires have one spin, and odd wires the other. Raises a
    `BridgeError` unless there are some electrons, and fewer than `qubits`.
    """
    if not 0 < electrons < qubits:
        raise BridgeError(f"{electrons} electrons in {qubits} orbitals have no excitations", fix="leave some empty")
    singles, doubles = (
        [
            [*full, *empty]
            for full in itertools.combinations(range(electrons), count)
            for empty in itertools.combinations(range(electrons, qubits), count)
            if sum(wire % 2 for wire in full) == sum(wire % 2 for wire in empty)
        ]
        for count in (1, 2)
    )
    return singles, doubles


def uccsd(q: Register, angles: torch.Tensor | Sequence[Angle], electrons: int) -> Register:
    """From the zero state, prepare the Hartree-Fock state and apply UCCSD, as PennyLane's template does.

    `angles` has one for each single of `excitations` and then one for each double, though the doubles are applied
    first. Any other number raises a `BridgeError`.
    """
    singles, doubles = excitations(electrons, Layout.of(unconsumed(q)).qubits)
    given = tensor_of(angles, "the angles", torch.float64)
    if given.shape[-1:] != (count := len(singles) + len(doubles),):
        cause = f"UCCSD takes {count} angles here, not a tensor of shape {tuple(given.shape)}"
        raise BridgeError(cause, fix="pass one for each single and each double of qu.excitations")
    q = basis_state(q, [1] * electrons, range(electrons))
    for k, wires in (*enumerate(doubles, len(singles)), *enumerate(singles)):
        q = fermionic_excitation(q, given[..., k], wires[: len(wires) // 2], wires[len(wires) // 2 :])
    return q
