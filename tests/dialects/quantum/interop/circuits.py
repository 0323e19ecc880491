"""Programs that every route out of the compiler is tried on."""

import json
import random

import torch

import bridge
from dialects import quantum as qu
from dialects.quantum.ir.gates import GATES
from tests.helpers import ROOT

H2 = json.loads((ROOT / "examples/data/h2.json").read_text())


def f64(values):
    return torch.tensor(values, dtype=torch.float64)


def teleport(theta):
    q = qu.ry(qu.alloc(3), theta, 0)
    q = qu.cnot(qu.h(q, 1), 1, 2)
    q = qu.h(qu.cnot(q, 0, 1), 0)
    q, m0 = qu.measure(q, 0, reset=True)
    q, m1 = qu.measure(q, 1, reset=True)
    q = torch.cond(m1, lambda q: qu.x(q, 2), lambda q: q.clone(), (q,))
    q = bridge.cond(m0, lambda q: qu.z(q, 2), None, (q,))
    return qu.probs(qu.ry(q, 0.4, 2))


def layers(x, weights):
    angles = torch.tanh(weights @ x)

    def layer(i, q):
        return qu.cnot(qu.ry(q, angles[i], i % 3), i % 3, (i + 1) % 3)

    return qu.probs(bridge.for_loop(len(weights), layer, qu.alloc(3)))


def ladder(theta):
    q = bridge.for_loop(3, lambda i, q: qu.cry(q, theta * (i + 1) / 2, i, i + 1), qu.h(qu.alloc(4), 0))
    return qu.probs(q)


def repeated(angles):
    def trip(i, q):
        return qu.cnot(qu.rx(q, 2 * angles[0] - angles[1], 0), 0, 1)

    return qu.probs(bridge.for_loop(3, trip, qu.alloc(2)))


def until_success(theta):
    def attempt(carry):
        return qu.measure(qu.h(carry[0], 0), 0)

    q, _ = bridge.while_loop(lambda carry: ~carry[1], attempt, (qu.alloc(2), torch.tensor(False)))
    return qu.probs(qu.cry(q, theta, 0, 1))


def parity_feedback(theta):
    """Wires 2 to 4 take the AND NOT, OR and XOR of two outcomes, and gates then undo each."""
    q, a = qu.measure(qu.ry(qu.alloc(5), theta, 0), 0)
    q, b = qu.measure(qu.h(q, 1), 1)
    for wire, bit in enumerate([a & ~b, a | b, a ^ b], 2):
        q = bridge.cond(bit, lambda q, wire=wire: qu.x(q, wire), None, (q,))
    q = qu.cnot(qu.toffoli(q, 0, 1, 2), 0, 2)
    q = qu.cnot(qu.cnot(qu.toffoli(q, 0, 1, 3), 0, 3), 1, 3)
    q = qu.cnot(qu.cnot(q, 0, 4), 1, 4)
    return qu.probs(qu.reset(qu.reset(q, 0), 1))


def h2_energy(theta):
    q = qu.pauli_rot(qu.x(qu.x(qu.alloc(4), 0), 1), theta, "YXXX", range(4))
    return qu.expval(q, H2["terms"])


def random_gates(seed, qubits=5, most_controls=2):
    """Every gate and some Pauli rotations, in a random order and with random modifiers, as a function of 3 angles."""

    def apply(q, angles):
        rng = random.Random(seed)
        for wire in range(qubits):
            q = qu.rot(q, rng.uniform(0, 6), rng.uniform(1, 2), rng.uniform(0, 6), wire)
        for name in rng.sample([*GATES, "XYZ", "YI", "II"], len(GATES) + 3):
            wires = rng.sample(range(qubits), qubits)
            if name in GATES:
                count, gate = GATES[name].wire_count, getattr(qu, name)
                arguments = [*(angles[rng.randrange(3)] for _ in GATES[name].angles), *wires[:count]]
            else:
                count, gate, arguments = len(name), qu.pauli_rot, [angles[0], name, wires[: len(name)]]
            gate = qu.adjoint(gate) if rng.random() < 0.5 else gate
            controls = wires[count : count + rng.randint(0, most_controls)]
            q = (qu.ctrl(gate, controls) if controls else gate)(q, *arguments)
        return q

    return apply


def random_circuit(seed, readout=qu.probs):
    return lambda angles: readout(random_gates(seed)(qu.alloc(5), angles))


ANGLES = f64([0.7, -1.9, 2.3])
CASES = {
    "teleport": (teleport, f64(0.9)),
    "layers": (layers, f64([0.3, -0.8]), torch.linspace(-2, 3, 10, dtype=torch.float64).reshape(5, 2)),
    "ladder": (ladder, f64(1.1)),
    "repeated": (repeated, f64([0.5, 0.2])),
    "until_success": (until_success, f64(1.3)),
    "parity_feedback": (parity_feedback, f64(1.6)),
}
"""Each returns the probabilities of all its wires, which do not depend on what it measures."""
