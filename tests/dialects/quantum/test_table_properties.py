"""Random long circuits give the same IR, results and gradients as tables and through PyTorch's tracer."""

import contextlib
import random

import pytest
import torch

import bridge
from dialects import quantum as qu
from dialects.quantum.ir.gates import GATES
from tests.capture.tracing import without_shortcuts
from tests.dialects.quantum.circuits import MATRICES, assert_close, random_word, with_gradients
from tests.helpers import seeds

QUBITS, BATCH = 6, 3


def random_angle(rng, held, is_batched, depth=2):
    t, w, x = held["t"], held["w"], held["x"]
    k = rng.randrange(4)
    choices = [
        lambda: t[k],
        lambda: w[k % 2, -k, 2],
        lambda: w[1][k][1:][0],
        lambda: rng.choice(held["made"]),
        *([lambda: x[:, k], lambda: x.T[k]] if is_batched else []),
    ]
    if depth:
        inner = lambda: random_angle(rng, held, is_batched, depth - 1)  # noqa: E731
        choices += [
            lambda: rng.random() * inner() + 1,
            lambda: rng.choice([torch.sin, torch.atan, torch.neg, torch.square])(inner()),
            lambda: inner() - inner() / 3,
            lambda: 1 - 2 / (3 + inner() ** 2),
        ]
    return rng.choice(choices)()


def random_stretch(rng, q, held, wires, is_batched, count):
    def angle():
        return rng.uniform(-3, 3) if rng.random() < 0.2 else random_angle(rng, held, is_batched)

    for _ in range(count):
        if (gate := rng.choice([*GATES.values(), None])) is None:
            places = rng.sample(wires, rng.randint(1, 3))
            function, args = qu.pauli_rot, (angle(), random_word(rng, len(places)), places)
        else:
            places = rng.sample(wires, gate.wire_count)
            function, args = getattr(qu, gate.name), (*(angle() for _ in gate.angles), *places)
        spare = [wire for wire in wires if wire not in places]
        if spare and rng.random() < 0.1:
            function = qu.ctrl(function, rng.sample(spare, rng.randint(1, len(spare))))
        q = function(q, *args)
        q = qu.adjoint(function)(q, *args) if rng.random() < 0.1 else q
    return q


def random_program(seed):
    def program(t, w, x):
        rng, is_batched, read = random.Random(seed), seed % 2, []
        t = t * 1
        held = {"t": t, "w": w, "x": x, "made": [*w[0, 0], t[3], (2 * t)[1], t[0] * 2, t.sum()]}
        q = qu.alloc(QUBITS, batch=BATCH if is_batched else None)

        def stretch(q, salt, wires=range(QUBITS), count=28):
            return random_stretch(random.Random(salt), q, held, list(wires), is_batched, count)

        for wire in range(QUBITS):
            q = qu.ry(q, 0.3 + wire, wire)
        q = stretch(q, seed)
        for event in rng.sample(range(9), 3):
            salt = rng.random()
            if event == 0:
                rng.choice([t, t[1], held["made"][5]]).add_(0.25)
            elif event == 1:
                with torch.no_grad():
                    held["made"] += [t[0] * 3, torch.cos(w[0, 1, 1])] * 4
            elif event == 2:
                q = bridge.for_loop(2, lambda i, q, salt=salt: stretch(qu.rx(q, t[i], i), salt), q)
            elif event == 3:
                q = bridge.cond(t[0] > 0.5, lambda q, salt=salt: stretch(q, salt), None, (q,))
            elif event == 4:
                q = qu.adjoint(qu.ctrl(stretch, 0))(q, salt, range(1, QUBITS))
            elif event == 5:
                loop = lambda q, salt=salt: bridge.for_loop(2, lambda _, q: stretch(q, salt), q)  # noqa: E731
                q = qu.adjoint(loop)(q)
            elif event == 6:
                read.append(qu.expval_z(q))
                held["made"] += [read[-1][..., 0]] * 4
            elif event == 7:
                q = qu.unitary(q, MATRICES[0], [4, 1])
            else:
                with torch.autocast("cpu", enabled=False) if salt < 0.5 else contextlib.nullcontext():
                    read.append(qu.probs(stretch(q.clone(), salt), [0]))
            q = stretch(q, salt + 1, count=rng.choice([2, 28]))
        return qu.state(q), read

    return program


@pytest.mark.parametrize("seed", seeds(2))
def test_both_routes_agree(seed):
    program = random_program(seed)
    inputs = tuple(torch.rand(shape, dtype=torch.float64) for shape in ([4], [2, 4, 3], [BATCH, 4]))
    exported = bridge.export(program, inputs)
    assert "quantum.gates" in exported.packed_for("cpu").mlir()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):  # The angles change in place.
        eager = with_gradients(program, *inputs)
    assert_close(with_gradients(exported.compile(), *inputs), eager, 1e-11)
    with without_shortcuts():
        assert exported.mlir(locations=True) == bridge.export(program, inputs).mlir(locations=True)
