"""Run by test_mesh.py, since JAX's devices are set once a process: `on_mesh.py CHECKS [PORT PROCESS]`."""

import math
import re
import sys
import tempfile

import jax
import pytest
import torch

import bridge
from dialects import quantum as qu
from tests.dialects.quantum.circuits import MATRICES, angles, assert_close, spread, with_gradients
from tests.dialects.quantum.test_method_choice import chain

QUBITS = 14
TERMS = [("XY" + "I" * (QUBITS - 3) + "Z", 0.3), ("IX" + "Y" * (QUBITS - 2), 0.5), ("Z" * QUBITS, 1.0)]


def layers(theta, q=None):
    q = spread(qu.alloc(QUBITS) if q is None else q, theta, QUBITS)
    for wire in range(QUBITS):
        q = qu.rx(qu.cnot(q, wire, (wire + 1) % QUBITS), theta[wire % 6], wire)
    return q


def energy(theta):
    return qu.expval(layers(theta), TERMS)


def feedback(theta):
    def measured(i, q):
        q, bit = qu.measure(qu.crx(q, theta[i], i, i + 1), i, reset=True)
        return bridge.cond(bit, lambda q: qu.ry(q, theta[0], 1), None, (q,))

    return qu.expval(bridge.for_loop(3, measured, layers(theta)), TERMS)


def matrices(theta):
    q = qu.prepare(qu.alloc(QUBITS), MATRICES[1][0], [9, 0])
    q = qu.ctrl(qu.unitary, [1, 8])(layers(theta, q), MATRICES[0], [4, 0])
    return qu.var(qu.ctrl(qu.ry, range(1, 9))(layers(theta, q), theta[0], 0), TERMS)


def readouts(theta):
    q = layers(theta)
    return qu.probs(q, [5, 0, 9]), qu.sample(q, 20), qu.counts(q, 20, [3, 1]), qu.state(q), qu.probs(q)


def batched(x):
    q = qu.alloc(10, batch=len(x))
    for wire in range(9):
        q = qu.cnot(qu.rot(q, x[:, 0], x[:, 1], x[:, 2], wire), wire, wire + 1)
    q, bit = qu.measure(q, 1)
    return qu.expval(q, "ZIZ" + "I" * 7), bit


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


def assert_holds_only_shares(program, shares):
    """No more than so many quarters of the state at once, and nothing near that size is gathered."""
    partitioned = program.executable.partitioned
    used = partitioned.memory_analysis()
    held = used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes
    assert held < shares * (16 << QUBITS) / 4, held
    for sizes in re.findall(r"\[([\d,]+)\]\S* all-(?:gather|reduce)\(", partitioned.as_text()):
        assert math.prod(map(int, sizes.split(","))) <= 2**QUBITS / 16, sizes


def check_register(circuit=energy, forward=4.5, backward=11):
    """A gate needs three shares, and its gradient three pairs. The rest is tables, which are large at this size."""
    theta, mesh = seeded(angles), bridge.Mesh(split="state")
    compiled = bridge.compile(circuit, target=mesh)
    assert_close(seeded(with_gradients, compiled, theta), seeded(with_gradients, bridge.compile(circuit), theta))
    (training,) = compiled.latest._gradients._compiled.values()
    ((_, backward_program),) = training._backwards.values()
    assert_holds_only_shares(training.derivative.forward.compile(mesh), forward + 1)  # It saves the state.
    assert_holds_only_shares(backward_program, backward)


def check_more_registers():
    check_register(feedback, 7, 18)
    check_register(matrices, 6, 14)
    check_register(readouts, 8, 16)


def check_shots():
    theta, tree = seeded(angles), bridge.compile(chain, method="tree")
    assert_close(seeded(bridge.compile(chain, target=bridge.Mesh(split="state")), theta), seeded(tree, theta), 0)


def check_batch(program=batched, gradients=False):
    x = seeded(torch.randn, 64, 3).double()
    four, one = (bridge.compile(program, target=bridge.Mesh(some)) for some in (None, jax.local_devices()[:1]))
    with torch.no_grad():
        assert_close(seeded(four, x), seeded(one, x))
    # A quarter, and what every device holds whole: weights and tables.
    assert four.latest.executable.bytes_needed < 0.3 * one.latest.executable.bytes_needed
    if gradients:
        assert_close(seeded(with_gradients, four, x), seeded(with_gradients, bridge.compile(program), x))


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1)).double()


def check_network():
    check_batch(network())


def check_training():
    net = network()
    x, on_mesh = torch.randn(64, 3).double(), bridge.compile(net, target=bridge.Mesh())
    assert_close(*(torch.autograd.grad(f(x).square().sum(), list(net.parameters())) for f in (on_mesh, net)))


def check_more_batches():
    check_batch(gradients=True)
    with tempfile.NamedTemporaryFile() as file:
        bridge.export(lambda x: -x, (torch.ones(3),), dynamic_shapes=[{0: torch.export.Dim("n")}]).save(file.name)
        assert_close(bridge.load(file.name, target=bridge.Mesh())(torch.arange(8.0)), -torch.arange(8.0))


def check_complaints():
    for split in ("batch", "state"):
        with pytest.warns(bridge.BridgeWarning, match="every device does all the work"):
            assert_close(bridge.compile(torch.neg, target=bridge.Mesh(split=split))(torch.ones(3)), -torch.ones(3))
    with pytest.raises(bridge.BridgeError, match="cannot be split over 3 devices"):
        bridge.compile(lambda: qu.probs(qu.alloc(8)), target=bridge.Mesh(jax.devices()[:3], split="state"))()
    with pytest.raises(bridge.BridgeError, match="needs a GPU, and JAX finds none"):
        bridge.compile(torch.neg, target="cuda")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2 if sys.argv[2:] else 4)
    if sys.argv[2:]:
        address = f"127.0.0.1:{sys.argv[2]}"
        jax.distributed.initialize(address, 2, int(sys.argv[3]), coordinator_bind_address=address)
    assert jax.device_count() == 4
    for name in sys.argv[1].split(","):
        globals()[f"check_{name}"]()
