"""Seeded random programs, and comparing their gradients."""

import math
import random

import torch
from torch.utils import _pytree as pytree

import bridge
from dialects import quantum as qu
from dialects.quantum.ir.gates import GATES

ANGLES = 6


def angles(count=ANGLES, *batch):
    return torch.rand(*batch, count, dtype=torch.float64) * 2 * math.pi


def random_unitary(size, seed=0):
    matrix = torch.randn(size, size, dtype=torch.complex128, generator=torch.Generator().manual_seed(seed))
    return torch.linalg.qr(matrix)[0]


MATRICES = [random_unitary(4, seed) for seed in range(2)]


def random_word(rng, count):
    return "".join(rng.choices("IXYZ", k=count))


def random_observable(rng, qubits, terms=5):
    return [(random_word(rng, qubits), rng.uniform(-1, 1)) for _ in range(terms)]


def spread(q, theta, qubits):
    """A state with no zero amplitude, so that every gate shows."""
    for wire in range(qubits):
        q = qu.rz(qu.ry(q, theta[..., wire % ANGLES], wire), 0.3 + wire, wire)
    return q


def random_gates(rng, q, theta, wires, count):
    """Often a gate is repeated, which gives the passes something to do."""
    fitting = [gate for gate in GATES.values() if gate.wire_count <= len(wires)]
    for _ in range(count):
        gate, angle = rng.choice(fitting), lambda: theta[..., rng.randrange(ANGLES)]
        places = rng.sample(wires, gate.wire_count)
        for _ in range(rng.choice([1, 1, 2])):
            q = getattr(qu, gate.name)(q, *(angle() for _ in gate.angles), *places)
        if rng.random() < 0.15:
            places = rng.sample(wires, rng.randint(1, min(len(wires), 4)))
            q = qu.pauli_rot(q, angle(), random_word(rng, len(places)), places)
        if rng.random() < 0.15 and len(wires) > 1:
            q = qu.unitary(q, MATRICES[rng.randrange(2)], rng.sample(wires, 2))
    return q


EDGES = [0.0, math.pi, -math.pi, 2 * math.pi, 1e-9, math.pi - 3e-6, math.pi + 1e-7, 1e-160]
"""Angles at which a rotation loses an entry, or nearly."""


def random_layers(rng, q, theta, qubits, count):
    """Gates on most wires at once, then many diagonal ones, then CNOTs that scramble the layout."""
    for _ in range(count):
        for wire in rng.sample(range(qubits), rng.randint(qubits - 2, qubits)):
            for name in rng.choice([["rx"], ["ry"], ["h"], ["ry", "rz"], ["rx", "ry", "rz"], ["sx", "t"], ["y"]]):
                q = getattr(qu, name)(q, *(theta[..., rng.randrange(ANGLES)] for _ in GATES[name].angles), wire)
        for _ in range(rng.choice([0, 1, qubits])):
            a, b, *controls = rng.sample(range(qubits), rng.choice([2, 2, 2, 4]))
            gate = rng.choice([qu.rzz, qu.cphase, qu.crz])
            q = (qu.ctrl(gate, controls) if controls else gate)(q, theta[..., rng.randrange(ANGLES)], a, b)
        for _ in range(rng.choice([0, qubits])):
            q = qu.cnot(q, *rng.sample(range(qubits), 2))
    return q


def readouts(rng, q, qubits):
    wires, observable = rng.sample(range(qubits), min(qubits, 2)), random_observable(rng, qubits)
    return qu.state(q), qu.probs(q, wires), qu.expval(q, observable), qu.var(q, observable), qu.expval_z(q)


def random_circuit(seed, qubits, count, layers=0, **register):
    def circuit(theta):
        rng = random.Random(seed)
        q = random_gates(rng, spread(qu.alloc(qubits, **register), theta, qubits), theta, range(qubits), count)
        return readouts(rng, random_layers(rng, q, theta, qubits, layers), qubits)

    return circuit


class Flow:
    """The compiler's control flow, with random measurements."""

    cond, for_loop, while_loop = map(staticmethod, (bridge.cond, bridge.for_loop, bridge.while_loop))

    def measure(self, q, wire):
        return qu.measure(q, wire)


class Unrolled(Flow):
    """Python's own control flow, with the outcomes that some run had, as the bits of `history` after its first 1."""

    def __init__(self, history):
        self.outcomes = iter(bin(int(history))[3:])

    def measure(self, q, wire):
        return qu.measure(q, wire, postselect=int(next(self.outcomes)))

    def cond(self, predicate, on_true, on_false, operands):
        return on_true(*operands) if predicate else on_false(*operands)

    def for_loop(self, count, body, carry):
        for i in range(count):
            carry = body(torch.tensor(i), carry)
        return carry

    def while_loop(self, test, body, carry):
        while test(carry):
            carry = body(carry)
        return carry


def random_nest(seed, flow, qubits=4, depth=2):
    """A program of branches, loops, modifiers and measurements. Its last result is the history of outcomes."""

    def block(seed, carry, theta, depth):
        rng, (q, x, history) = random.Random(seed), carry
        for kind in rng.sample(["cond", "for", "while", "measure", "modified"][0 if depth else 3 :], 2):
            first, second, wire = rng.random(), rng.random(), rng.randrange(qubits)
            q = random_gates(rng, q, theta, range(qubits), 2)

            def inner(*carry, seed=first):
                return block(seed, carry, theta, depth - 1)

            if kind == "cond":
                other = lambda q, x, history, wire=wire: (qu.ry(q, x, wire), x.cos(), history)  # noqa: E731
                q, x, history = flow.cond(qu.expval_z(q, [wire])[0] > 0.1 - history % 2, inner, other, (q, x, history))
            elif kind == "for":
                body = lambda i, c, inner=inner: inner(qu.rx(c[0], theta[i] * c[1], i), c[1] + theta[i], c[2])  # noqa: E731
                q, x, history = flow.for_loop(2, body, (q, x, history))
            elif kind == "while":
                test = lambda c: (c[0] < 1) | ((c[0] < 2) & (c[3] % 2 == 1))  # noqa: E731
                body = lambda c, inner=inner: (c[0] + 1, *inner(*c[1:]))  # noqa: E731
                _, q, x, history = flow.while_loop(test, body, (torch.tensor(0), q, x, history))
            elif kind == "measure":
                q, bit = flow.measure(qu.rx(q, x, wire), wire)
                x, history = x + bit * qu.expval_z(q)[wire - 1], 2 * history + bit
            else:
                rest = [other for other in range(qubits) if other != wire]

                def gates(q, seed=second, rest=rest):
                    step = lambda i, q: random_gates(random.Random(seed), qu.ry(q, theta[i], rest[0]), theta, rest, 2)  # noqa: E731
                    return flow.for_loop(2, step, q)

                q = qu.ctrl(qu.adjoint(gates), wire)(q) if second < 0.5 else qu.adjoint(qu.ctrl(gates, [wire]))(q)
        return q, x, history

    def program(theta):
        q, x, history = block(
            seed, (spread(qu.alloc(qubits), theta, qubits), theta[0] * 1, torch.tensor(1)), theta, depth
        )
        return *readouts(random.Random(seed), q, qubits), x, history

    return program


def weighted_sum(results):
    generator = torch.Generator().manual_seed(1)
    floats = [y for y in pytree.tree_leaves(results) if y.is_floating_point() or y.is_complex()]
    return sum((y * torch.randn(y.shape, dtype=y.dtype, generator=generator)).real.sum() for y in floats)


def with_gradients(program, *inputs):
    """The results, and the gradients of a fixed random sum of them."""
    leaves = [x.detach().clone().requires_grad_(x.is_floating_point() or x.is_complex()) for x in inputs]
    results = program(*leaves)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return results, torch.autograd.grad(weighted_sum(results), wanted, materialize_grads=True)


def assert_close(ours, theirs, tolerance=1e-12):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def every_way(program, *inputs, **options):
    """The program in eager, as StableHLO alone and on the native kernels."""
    exported = bridge.export(program, inputs, **options)
    return [program, exported.compile("xla"), exported.compile("cpu")]


def assert_all_agree(program, *inputs, tolerance=1e-12, gradients=False, **options):
    run = with_gradients if gradients else lambda f, *inputs: f(*inputs)
    expected, *compiled = (run(way, *inputs) for way in every_way(program, *inputs, **options))
    for results in compiled:
        assert_close(results, expected, tolerance)
    return expected
