"""Circuits and observables from Qiskit, and noise against Aer. `make interop` runs these."""

import numpy as np
import pytest
import torch

import bridge
from dialects import quantum as qu
from tests.dialects.quantum.circuits import assert_close

qiskit = pytest.importorskip("qiskit")
aer = pytest.importorskip("qiskit_aer")


def state_of(circuit):
    return torch.from_numpy(qiskit.quantum_info.Statevector(circuit).reverse_qargs().data)


def imported_state(circuit, **inputs):
    imported = qu.from_qiskit(circuit)
    return bridge.compile(lambda inputs: qu.state(imported(qu.alloc(imported.qubits), **inputs)[0]))(inputs)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_circuit_gives_qiskits_state(seed):
    from qiskit.circuit.random import random_circuit

    circuit = random_circuit(5, 12, seed=seed)
    assert_close(imported_state(circuit), state_of(circuit))


def test_the_librarys_blocks_and_a_global_phase():
    from qiskit.circuit import library

    circuit = qiskit.QuantumCircuit(5, global_phase=0.3)
    circuit.prepare_state(qiskit.quantum_info.random_statevector(8, 0), [2, 0, 4])
    circuit.append(library.QFTGate(3), [3, 1, 0])
    circuit.unitary(qiskit.quantum_info.random_unitary(4, 0), [4, 1])
    circuit.append(library.RYGate(0.4).control(3, ctrl_state="010", annotated=True), [0, 1, 2, 3])
    circuit.mcx([4, 3, 0], 1)
    circuit.append(library.PauliEvolutionGate(qiskit.quantum_info.SparsePauliOp("XYZ"), 0.2), [0, 2, 3])
    assert_close(imported_state(circuit), state_of(circuit), 1e-10)


def test_parameters_become_inputs():
    from qiskit.circuit.library import efficient_su2

    circuit, gamma = efficient_su2(3, reps=1, parameter_prefix="theta"), qiskit.circuit.Parameter("gamma")
    circuit.rzz(2 * gamma.sin() - gamma / 3, 0, 2)
    theta = torch.rand(12, dtype=torch.float64)
    expected = state_of(circuit.assign_parameters([0.7, *theta.tolist()]))
    assert_close(imported_state(circuit, theta=theta, gamma=torch.tensor(0.7, dtype=torch.float64)), expected)


def test_control_flow_gives_aers_bits():
    from qiskit.circuit.classical import expr

    circuit = qiskit.QuantumCircuit(qiskit.QuantumRegister(4), bits := qiskit.ClassicalRegister(4, "bits"))
    circuit.x(0)
    circuit.measure(0, 0)
    with circuit.while_loop((bits[0], True)):
        circuit.h(0)
        circuit.measure(0, 0)
    with circuit.for_loop(range(3)):
        circuit.x(1)
    circuit.measure(1, 1)
    with circuit.if_test((bits, 3)) as otherwise:
        circuit.x(3)
    with otherwise:
        circuit.x(2)
    circuit.measure(2, 2)
    with circuit.if_test(expr.logic_and(bits[1], expr.greater(bits, 5))):
        circuit.x(3)
    circuit.reset(1)
    circuit.measure([1, 3], [1, 3])
    (expected,) = aer.AerSimulator().run(circuit).result().get_counts()
    imported = qu.from_qiskit(circuit)
    found = bridge.compile(qu.shots(lambda: imported(qu.alloc(4))[1]["bits"], 20))()
    assert found.int().tolist() == [list(map(int, expected[::-1]))] * 20


def test_observables_keep_their_wires():
    import openfermion

    expected = [("IYI", -1.0), ("XIZ", 0.5)]
    assert sorted(qu.observable(qiskit.quantum_info.SparsePauliOp(["ZIX", "IYI"], [0.5, -1]))) == expected
    assert sorted(qu.observable(openfermion.QubitOperator("X0 Z2", 0.5) - openfermion.QubitOperator("Y1"))) == expected


def test_a_noise_model_gives_aers_density_matrix():
    circuit, model = qiskit.QuantumCircuit(3), aer.noise.NoiseModel()
    for wire in range(3):
        circuit.ry(0.5 + wire, wire)
        circuit.cx(wire, (wire + 1) % 3)
    imported = qu.from_qiskit(circuit)
    circuit.save_density_matrix()
    model.add_all_qubit_quantum_error(aer.noise.depolarizing_error(0.1 * 16 / 15, 2), "cx")
    model.add_all_qubit_quantum_error(aer.noise.amplitude_damping_error(0.2), "ry")
    result = aer.AerSimulator(method="density_matrix", noise_model=model).run(circuit).result()
    noise = {"cnot": lambda q, a, b: qu.depolarize2(q, 0.1, a, b), "ry": lambda q, w: qu.amplitude_damp(q, 0.2, w)}
    program = bridge.compile(
        lambda: qu.density_matrix(imported(qu.alloc(3, mixed=True))[0], [2, 1, 0]), passes=[qu.noise_model(noise)]
    )
    assert_close(program(), torch.from_numpy(np.array(result.data()["density_matrix"])))


def test_qiskit_reads_openqasm_2():
    def circuit():
        q = qu.prepare(qu.alloc(5), [0.6, 0, 0.48j, -0.64], [3, 0])
        q = qu.unitary(qu.qft(q, [0, 1, 2]), qiskit.quantum_info.random_unitary(4, 1).data, [4, 1])
        return qu.mcx(qu.double_excitation(q, 0.3, 0, 1, 2, 4), [0, 1, 2, 3], 4)

    read = qiskit.qasm2.loads(bridge.export(lambda: qu.sample(circuit(), 1), ()).mlir("qasm2"))
    overlap = torch.vdot(state_of(read.remove_final_measurements(inplace=False)), qu.state(circuit()))
    assert overlap.abs().item() == pytest.approx(1, abs=1e-12)
