"""Second derivatives, forward mode and `vmap` of seeded random circuits, against finite differences and eager."""

import random

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck

import bridge
from dialects import quantum as qu
from tests.dialects.quantum.circuits import Flow, angles, assert_close, random_circuit, random_nest, weighted_sum
from tests.helpers import only_in_interop, seeds

pytestmark = pytest.mark.filterwarnings("ignore::bridge.GradientWarning", "ignore:`torch.jit.script`")


def second_derivative(program, *inputs):
    """The gradient of the slope along a fixed direction."""
    leaves = [x.detach().clone().requires_grad_() for x in inputs]
    slopes = torch.autograd.grad(weighted_sum(program(*leaves)), leaves, create_graph=True)
    return torch.autograd.grad(weighted_sum(slopes), leaves)


@pytest.mark.parametrize("seed", seeds(1))
def test_gradgradcheck_with_loops_branches_and_measurements(seed):
    compiled = bridge.compile(random_nest(seed, Flow(), qubits=3, depth=1), target="xla" if seed % 4 == 3 else "cpu")

    def program(theta):
        torch.manual_seed(seed)
        return weighted_sum(compiled(theta))

    theta = angles().requires_grad_()
    assert gradcheck(program, theta, check_forward_ad=seed % 2 == 0)
    assert gradgradcheck(program, theta)


@pytest.mark.parametrize("seed", seeds(2))
def test_second_derivatives_of_every_gate_and_readout(seed):
    rng = random.Random(seed)
    batch, qubits = rng.choice([None, 2]), rng.choice([3, 4, 11])
    circuit, theta = random_circuit(seed, qubits, 12, layers=qubits > 3, batch=batch), angles(6, *[2] * bool(batch))
    assert_close(second_derivative(bridge.compile(circuit), theta), second_derivative(circuit, theta), 1e-9)


@pytest.mark.parametrize("seed", seeds(1))
def test_vmap_of_gradients(seed):
    circuit = random_circuit(seed, 3, 8, batch=2 if seed % 2 else None)
    weights = [torch.randn_like(y) for y in circuit(angles())]
    slopes = func.vmap(func.grad(lambda x: sum((y * w).real.sum() for y, w in zip(circuit(x), weights, strict=True))))
    compiled, theta = bridge.compile(slopes), angles(6, 3)
    assert_close(compiled(theta), slopes(theta), 1e-11)
    assert "scf." not in compiled.mlir()


@only_in_interop
def test_matrices_amplitudes_and_coefficients_on_run_time_wires():
    def circuit(generator, amplitudes, weights):
        def trip(i, q):
            q = qu.unitary(q, torch.linalg.matrix_exp(generator - generator.mH), [(i + 2) % 3, i])
            q = qu.single_excitation(qu.ryy(q, weights[0], i, i + 1), weights[1], 2, i)
            return qu.measure(qu.h(q, i), i, postselect=1, reset=True)[0]

        q = bridge.for_loop(2, trip, qu.prepare(qu.alloc(3), amplitudes / amplitudes.norm(), [2, 0]))
        observable = list(zip(["XIY", "ZIZ"], weights, strict=True))
        return qu.var(q, observable), qu.expval(q, observable), qu.probs(q, [2])

    inputs = torch.randn(4, 4, dtype=torch.complex128), torch.randn(4, dtype=torch.complex128), angles(2)
    assert_close(second_derivative(bridge.compile(circuit), *inputs), second_derivative(circuit, *inputs), 1e-8)


def test_a_hessian_vector_product_needs_no_more_states_for_more_layers():
    def states_needed(layers, qubits=14):
        def energy(theta):
            q = qu.alloc(qubits)
            for angle in theta:
                q = qu.cnot(qu.rz(qu.ry(q, angle, 0), angle, 1), 0, 1)
            return qu.expval_z(q).sum()

        theta = angles(layers)
        product = bridge.export(lambda x, v: func.jvp(func.grad(energy), (x,), (v,))[1], (theta, theta))
        return product.compile().executable.program.bytes_needed() / (16 << qubits)

    assert states_needed(12) < states_needed(2) + 0.5
