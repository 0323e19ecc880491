"""Writing amplitudes and matrices as gates, global phase included.

The angles of a state, and of a matrix on one wire, come from array code that NumPy runs now or XLA at run time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from bridge import BridgeError, ext, hlo
from dialects.quantum.ir import validation
from dialects.quantum.ir.calls import substitute
from dialects.quantum.ir.records import Call, global_phase, on

MAX_MATRIX_WIRES, MAX_STATE_WIRES = 5, 12
_NEGLIGIBLE = 1e-15


def _gray_angles(angles: Any) -> Any:
    """From an angle for each outcome of some controls, those of the rotations between their CNOTs."""
    xp, size = angles.__array_namespace__(), angles.shape[0]
    for _ in range(size.bit_length() - 1):
        zero, one = angles[: size // 2], angles[size // 2 :]
        angles = xp.stack([zero + one, zero - one], 1).reshape(size) / 2
    return angles[np.arange(size) ^ np.arange(size) >> 1]


def _multiplexed(name: str, angles: Sequence[Any], controls: Sequence[Any], target: Any) -> Iterator[Call]:
    """A rotation whose angle depends on `controls`, from its `_gray_angles`."""
    if any(isinstance(angle, hlo.Tensor) or abs(angle) > _NEGLIGIBLE for angle in angles[1:]):
        for k, angle in enumerate(angles, 1):
            yield on(name, target, by=angle)
            yield on("cnot", controls[-min((k & -k).bit_length(), len(controls))], target)._replace(is_undone=True)
    elif isinstance(angles[0], hlo.Tensor) or abs(angles[0]) > _NEGLIGIBLE:
        yield on(name, target, by=angles[0])


def _state_angles(amplitudes: Any) -> Any:
    """Möttönen's: the global phase, and for each wire the angles about Y and then those about Z."""
    xp, parts = amplitudes.__array_namespace__(), list[Any]()
    norms, phases = xp.abs(amplitudes), xp.angle(amplitudes)
    while norms.shape[0] > 1:
        parts = [
            _gray_angles(2 * xp.arctan2(norms[1::2], norms[::2])),
            _gray_angles(phases[1::2] - phases[::2]),
            *parts,
        ]
        norms, phases = xp.hypot(norms[::2], norms[1::2]), (phases[::2] + phases[1::2]) / 2
    return xp.concatenate([phases, *parts])


def _euler_angles(matrix: Any) -> Any:
    """The global phase, and the angles of `rot`."""
    xp = matrix.__array_namespace__()
    phase = xp.angle(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0]) / 2
    top, bottom = xp.angle(matrix[0, 0]) - phase, xp.angle(matrix[1, 0]) - phase
    return xp.stack([phase, -top - bottom, 2 * xp.arctan2(xp.abs(matrix[1, 0]), xp.abs(matrix[0, 0])), bottom - top])


def _computed(function: Callable[[Any], Any], given: np.ndarray | hlo.Tensor) -> list[Any]:
    if isinstance(given, np.ndarray):
        return function(given.astype(complex)).tolist()
    (angles,) = ext.call_jax(function, hlo.convert(given, torch.complex128))
    return [hlo.pick(angles, 0, k) for k in range(angles.type.shape[0])]


def _state(amplitudes: Any, wires: Sequence[Any], phases: list[Any]) -> Iterator[Call]:
    angles = iter(_computed(_state_angles, amplitudes))
    phases.append(next(angles))
    for (k, wire), name in itertools.product(enumerate(wires), ("ry", "rz")):
        yield from _multiplexed(name, list(itertools.islice(angles, 2**k)), wires[:k], wire)


def _matrix(matrix: Any, wires: Sequence[Any], phases: list[Any]) -> Iterator[Call]:
    """The quantum Shannon decomposition."""
    if len(wires) == 1:
        phase, *angles = _computed(_euler_angles, matrix)
        phases.append(phase)
        yield on("rot", wires[0], by=tuple(angles))
        return
    import scipy.linalg  # It is slow to import.

    def by_first_wire(if_zero: np.ndarray, if_one: np.ndarray) -> Iterator[Call]:
        squares, basis = scipy.linalg.schur(if_zero @ if_one.conj().T, output="complex")
        turns = np.angle(squares.diagonal())
        yield from _matrix(np.exp(0.5j * turns)[:, None] * (basis.conj().T @ if_one), wires[1:], phases)
        yield from _multiplexed("rz", _gray_angles(-turns).tolist(), wires[1:], wires[0])
        yield from _matrix(basis, wires[1:], phases)

    after, angles, before = scipy.linalg.cossin(matrix.astype(complex), *[len(matrix) // 2] * 2, separate=True)
    yield from by_first_wire(*before)
    yield from _multiplexed("ry", _gray_angles(2 * np.asarray(angles)).tolist(), wires[1:], wires[0])
    yield from by_first_wire(*after)


def synthesize(
    name: str, given: np.ndarray | hlo.Tensor, arguments: Mapping[str, Any], *, is_exact: bool
) -> list[Call]:
    """The gates of `unitary` with this matrix, or of `prepare` with these amplitudes, which must have no batch.

    Unless it `is_exact`, the global phase is dropped where no control shows it.
    """
    wires, controls, is_state = arguments["wires"], tuple(arguments.get("controls", ())), name == "prepare"
    limit = MAX_STATE_WIRES if is_state else MAX_MATRIX_WIRES if isinstance(given, np.ndarray) else 1
    if len(wires) > limit or given.ndim != 2 - is_state:
        cause = f"{name} is decomposed only without a batch, and on at most {limit} wire{'s' * (limit > 1)}"
        if limit == 1:
            fix = f"make the matrix a constant, as .bind(...) does, which allows {MAX_MATRIX_WIRES}"
            raise BridgeError(f"{cause} if its matrix is known only at run time", fix=fix)
        raise BridgeError(cause, fix="write it as gates")
    if isinstance(given, np.ndarray):
        columns, slack = given.reshape(len(given), -1), validation.tolerance(torch.from_numpy(given.copy()).dtype)
        if not (abs(columns.conj().T @ columns - np.eye(columns.shape[1])) <= slack).all():
            raise ext.bridge_error_like(ValueError)(validation.NOT_NORMALISED if is_state else validation.NOT_UNITARY)
    calls = list((_state if is_state else _matrix)(given, wires, phases := list[Any]()))
    calls += global_phase(sum(phases[1:], phases[0]), wires[0]) if is_exact or controls else []
    return substitute(Call(name, (), (), controls, arguments.get("adjoint", False)), lambda: calls)


def require_zero_state(op: ext.ir.Operation) -> None:
    """Gates do what `prepare` does only on wires in the zero state, and hardware cannot check that."""
    wires, source = ext.arguments_of(op)["wires"], ext.producer(op.operands[0])
    while source is not None and source.name.startswith("quantum.") and source.name != "quantum.alloc":
        given = ext.arguments_of(source)
        used = [given["wire"]] if "wire" in given else [*given.get("wires", [None]), *given.get("controls", ())]
        if not all(isinstance(wire, int) for wire in (*used, *wires)):
            break
        if given.get("reset") or source.name == "quantum.barrier":
            if not (wires := [wire for wire in wires if wire != given.get("wire")]):
                return
        elif set(used) & set(wires):
            break
        source = ext.producer(source.operands[0])
    if source is None or source.name not in ("quantum.alloc", "quantum.alloc_mixed"):
        cause = "prepare is decomposed only on wires that no gate has touched since their alloc or their reset"
        raise BridgeError(cause, fix="prepare them first, or reset them")
