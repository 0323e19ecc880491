"""Each method against eager or the dense one, on both sides of its condition. `make fuzz` tries many more circuits."""

import random

import pytest
import torch

import bridge
from bridge import BridgeError
from dialects import quantum as qu
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.records import Conserved
from tests.dialects.quantum.circuits import ANGLES, angles, assert_close, random_observable, random_word, with_gradients
from tests.helpers import seeds

CONSTANT = [[0.6, 0.8j], [0.8j, 0.6]]
ALL_GATES = tuple(GATES.values())


def names(program):
    return [choice.method for choice in program.methods]


def some_gate(rng, q, theta, wires, gates=ALL_GATES):
    gate = rng.choice([gate for gate in gates if gate.wire_count <= len(wires)])
    order, function = rng.sample(wires, len(wires)), getattr(qu, gate.name)
    function = qu.adjoint(function) if rng.random() < 0.3 else function
    function = qu.ctrl(function, order[-1]) if len(wires) > gate.wire_count and rng.random() < 0.2 else function
    given = [rng.choice([0.4, theta[..., rng.randrange(ANGLES)], theta.flatten()[0]]) for _ in gate.angles]
    return function(q, *given, *order[: gate.wire_count])


def local_terms(rng, qubits, count):
    starts = (rng.randrange(qubits - 1) for _ in range(count))
    return [(("I" * k + random_word(rng, 2)).ljust(qubits, "I"), rng.uniform(-1, 1)) for k in starts]


def readouts(rng, q, theta, terms):
    return (
        qu.expval(q, terms),
        qu.expval(q, [(word, theta.flatten()[1]) for word, _ in terms[:2]]),
        qu.expval_z(q, [2, 0]),
        qu.probs(q, [1, 0]),
    )


def sector(rng, theta, **kind):
    q = qu.basis_state(qu.alloc(6, **kind), rng.sample([1, 1, 1, 0, 0, 0], 6))
    conserving = [gate for gate in GATES.values() if gate.conserves >= Conserved.WEIGHT]
    for _ in range(6):
        a, b, c, d = rng.sample(range(6), 4)
        q = qu.fermionic_excitation(q, theta[..., a], *rng.choice([([a, b], [c, d]), (a, b)]))
        q = qu.pauli_rot(some_gate(rng, q, theta, range(6), conserving), theta[..., b], "ZIZ", [a, b, c])
    return readouts(rng, q, theta, random_observable(rng, 6, 60))


def shallow(rng, theta, qubits=12, **kind):
    q = bridge.for_loop(qubits, lambda i, q: qu.rx(qu.h(q, i), 2 * theta[..., i % 2], i), qu.alloc(qubits, **kind))
    for start in (*range(0, qubits, 3), *range(1, qubits - 2, 3)):
        q = some_gate(rng, some_gate(rng, q, theta, range(start, start + 3)), theta, range(start, start + 2))
    q = qu.pauli_rot(qu.unitary(q, CONSTANT, 1), theta[..., 3], random_word(rng, 2), [0, 1])
    return readouts(rng, q, theta, local_terms(rng, qubits, 5))


def small(rng, theta, **kind):
    q = qu.alloc(4, **kind)
    for k in range(20):
        q = some_gate(rng, qu.ry(q, theta[..., k], k) if k < 4 else q, theta, range(4))
    return readouts(
        rng, qu.pauli_rot(q, theta[..., 0], random_word(rng, 3), [3, 1, 2]), theta, random_observable(rng, 4)
    )


def noisy(rng, theta, **kind):
    q = qu.alloc(5, mixed=True, **kind)
    for k in range(8):
        q = some_gate(rng, qu.ry(q, theta[..., k % 4], k % 4), theta, range(k % 2, k % 2 + 3))
        p = rng.choice([0.1, theta[..., 5].sin() ** 2 / 2])
        channel = rng.choice([qu.depolarize, qu.bit_flip, qu.phase_flip, qu.amplitude_damp, qu.phase_damp])
        q = qu.depolarize2(q, p, 2, 1) if k == 3 else qu.reset(q, 3) if k == 5 else channel(q, p, rng.randrange(4))
    return readouts(rng, qu.h(q, 4), theta, local_terms(rng, 5, 6))


FAMILIES = {"sector": sector, "light-cone": shallow, "batch": small, "pauli-basis": noisy}


def family(method, seed, **kind):
    return lambda theta: FAMILIES[method](random.Random(seed), theta, **kind)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    ("method", "batch"), [("sector", None), ("sector", 3), ("light-cone", None), ("batch", 6), ("pauli-basis", None)]
)
def test_random_circuits_give_eagers_values_and_gradients(method, batch, seed):
    batch = batch or (None, 2)[seed % 2]
    program, theta = family(method, seed, batch=batch), angles(ANGLES, *[batch][: bool(batch)])
    expected = with_gradients(program, theta)
    for target in ("cpu", "xla")[: 1 + (seed > 0 and method != "batch")]:
        compiled = bridge.compile(program, method=method, target=target)
        assert_close(compiled(theta), expected[0])
        assert names(compiled) == [method]
        assert_close(with_gradients(compiled, theta), expected, 1e-11)
        assert names(compiled) == [method]


def feedback(rng, theta, qubits=5):
    q, bits, results = qu.alloc(qubits), [], []
    for wire in range(qubits):
        q = qu.ry(q, theta[wire % ANGLES], wire)
    for _ in range(5):
        q, bit = qu.measure(some_gate(rng, q, theta, range(qubits)), rng.randrange(qubits), reset=rng.random() < 0.4)
        bits.append(bit)
        a, b, wire, seed = rng.choice(bits), rng.choice(bits), rng.randrange(qubits), rng.random()
        test = rng.choice([a, a ^ b, a & ~b, a.long() + b == 1, torch.rand((), dtype=torch.float64) < 0.3])
        arms = (lambda q, k=k + seed: some_gate(random.Random(k), q, theta, range(qubits)) for k in range(2))
        q = bridge.cond(test, *arms, (q,))
        q = rng.choice([qu.rx, qu.rz])(q, theta[0] * bit, wire)
        q = rng.choice([qu.depolarize, qu.bit_flip, qu.phase_flip])(q, rng.choice([0.2, theta[1].sin() ** 2]), wire)
        results.append(qu.expval(q, random_observable(rng, qubits, 3)))
    return (
        torch.stack(bits),
        torch.stack(bits).sum(),
        torch.stack(results),
        qu.probs(qu.depolarize2(q, 0.3, 0, 1), [1, 0]),
    )


def seeded(program, *inputs):
    torch.manual_seed(3)
    return program(*inputs)


@pytest.mark.parametrize("seed", seeds(2))
def test_the_tree_gives_the_loops_very_draws(seed):
    def program(theta):
        return qu.shots(lambda: feedback(random.Random(seed), theta, 11 if seed % 2 else 5), 50)(), torch.rand(2)

    theta, model = angles(), [qu.noise_model(readout=0.1)] * (seed % 3 == 2)
    tree, dense = (bridge.compile(program, method=method, passes=model) for method in ("tree", "dense"))
    try:
        found = seeded(tree, theta)
    except BridgeError as error:
        assert model and "an angle depends on a random number" in error.cause
    else:
        assert_close(found, seeded(dense, theta))
        assert (names(tree), names(dense)) == (["tree"], ["dense"])
