"""The dialect against PennyLane's simulators, and `hlo.qubit` against `default.qubit`. `make interop` runs these."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import bridge
from dialects import quantum as qu
from tests.dialects.quantum.circuits import angles, assert_close, with_gradients

qml = pytest.importorskip("pennylane")
SKIPS = Path(__file__).with_name("pennylane_skips.txt")


@pytest.fixture(autouse=True)
def _in_double_precision():
    torch.set_default_dtype(torch.float64)  # PennyLane gives its results in this.
    yield
    torch.set_default_dtype(torch.float32)


def test_channels_and_their_gradients_are_those_of_default_mixed():
    matrices = [np.sqrt(0.3) * np.eye(2)[::-1], np.sqrt(0.7) * np.diag([1, 1j])]
    channels = {
        qu.depolarize: qml.DepolarizingChannel,
        qu.bit_flip: qml.BitFlip,
        qu.phase_flip: qml.PhaseFlip,
        qu.amplitude_damp: qml.AmplitudeDamping,
        qu.phase_damp: qml.PhaseDamping,
    }

    def ours(theta):
        q = qu.alloc(3, mixed=True)
        for k, channel in enumerate(channels):
            q = channel(qu.cnot(qu.rx(q, theta[k], k % 3), k % 3, (k + 1) % 3), theta[5].sin() ** 2 / 2, k % 3)
        q, bit = qu.measure(qu.kraus(q, np.array(matrices), 1), 0)
        return qu.probs(bridge.cond(bit, lambda q: qu.ry(q, theta[0], 2), None, (q,)), [2, 1])

    @qml.qnode(qml.device("default.mixed", wires=4))
    def theirs(theta):
        for k, channel in enumerate(channels.values()):
            qml.RX(theta[k], k % 3)
            qml.CNOT([k % 3, (k + 1) % 3])
            channel(theta[5].sin() ** 2 / 2, k % 3)
        qml.QubitChannel(matrices, 1)
        qml.cond(qml.measure(0), qml.RY)(theta[0], 2)
        return qml.probs([2, 1])

    # PennyLane adds 1e-14 under its square roots.
    theta = angles()
    assert_close(with_gradients(bridge.compile(qu.average(ours)), theta), with_gradients(theirs, theta), 1e-10)


@pytest.mark.parametrize("method", ["dense", "sector"])
def test_uccsd_is_the_template(method):
    singles, doubles = qml.qchem.excitations(3, 6)
    theta, word = angles(len(singles) + len(doubles)), "XZXIYY"

    @qml.qnode(qml.device("default.qubit"))
    def theirs(theta):
        qml.UCCSD(theta, range(6), *qml.qchem.excitations_to_wires(singles, doubles), qml.qchem.hf_state(3, 6))
        return qml.expval(qml.pauli.string_to_pauli_word(word))

    ours = bridge.compile(lambda theta: qu.expval(qu.uccsd(qu.alloc(6), theta, 3), word), method=method)
    assert qu.excitations(3, 6) == (singles, doubles)
    assert_close(with_gradients(ours, theta), with_gradients(theirs, theta))


def test_an_operator_as_an_observable():
    assert sorted(qu.observable(0.5 * qml.X(0) @ qml.Z(2) - qml.Y(1), 4)) == [("IYII", -1.0), ("XIZI", 0.5)]


def node_on(device, circuit, **options):
    return qml.QNode(circuit, qml.device(device, wires=["a", 1, 2, 3]), **options)


def layered(inputs, weights):
    qml.AngleEmbedding(inputs, ["a", 1, 2])
    qml.StronglyEntanglingLayers(weights, ["a", 1, 2])
    return [qml.expval(qml.Z(wire)) for wire in ("a", 2)]


@pytest.mark.parametrize("method", ["best", "adjoint", "device"])
def test_a_torch_layer_trains_as_on_default_qubit(method):
    def step(node):
        torch.manual_seed(0)
        layer = qml.qnn.TorchLayer(node, {"weights": (2, 3, 3)})
        results = layer(x := torch.rand(5, 3, requires_grad=True))
        return results, torch.autograd.grad(results.square().sum(), (x, layer.weights))

    assert_close(step(node_on("hlo.qubit", layered, diff_method=method)), step(node_on("default.qubit", layered)))


def test_new_angles_compile_nothing(monkeypatch):
    node, compiled, compile = node_on("hlo.qubit", lambda x: qml.expval(qml.RX(x, 3) and qml.Y(3))), [], bridge.compile
    monkeypatch.setattr(bridge, "compile", lambda *args, **options: compiled.append(args) or compile(*args, **options))
    np.testing.assert_allclose([node(x) for x in (0.1, 0.2, 0.3)], -np.sin([0.1, 0.2, 0.3]))
    assert len(compiled) == 1


def feedback(angle):
    qml.RY(angle, "a")
    qml.cond(bit := qml.measure("a", reset=True), qml.RX)(0.8, 1)
    return qml.expval(qml.Z(1)), qml.expval(bit), qml.expval(qml.Z("a"))


@pytest.mark.parametrize(("shots", "tolerance"), [(None, 1e-12), (40_000, 0.02)])  # Four standard deviations.
def test_a_measurement_on_the_way_steers_a_gate(shots, tolerance):
    chance = np.sin(0.6) ** 2
    found = qml.set_shots(qml.QNode(feedback, qml.device("hlo.qubit", seed=0)), shots)(1.2)
    np.testing.assert_allclose(found, [1 - chance + chance * np.cos(0.8), chance, 1], atol=tolerance)


def test_excitations_reach_the_sector_method(monkeypatch):
    programs, compile = [], bridge.compile
    monkeypatch.setattr(bridge, "compile", lambda *args: programs.append(compile(*args)) or programs[-1])
    wires = qml.qchem.excitations_to_wires(*qml.qchem.excitations(2, 14))

    def circuit(theta):
        qml.UCCSD(theta, range(14), *wires, qml.qchem.hf_state(2, 14))
        return qml.expval(qml.X(0) @ qml.Z(1) @ qml.X(2) + qml.Z(13))

    theta = angles(sum(map(len, wires))).numpy()
    ours, theirs = (qml.QNode(circuit, qml.device(name))(theta) for name in ("hlo.qubit", "lightning.qubit"))
    assert ours == pytest.approx(theirs, abs=1e-12)
    assert [choice.method for choice in programs[0].methods] == ["sector"]


@pytest.mark.parametrize("shots", ["None", "20000"])
def test_pennylanes_own_device_tests(shots, tmp_path):
    """They skip what does not apply to a run with, or without, shots. `pennylane_skips.txt` names each."""
    command = ["pl-device-test", "--device=hlo.qubit", f"--shots={shots}", "-v"]
    settings = {**os.environ, "PATH": os.path.dirname(sys.executable), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    skipped = {f"{shots} {name}" for name in re.findall(r"::(\w+::\w+).* SKIPPED", done.stdout)}
    assert skipped == {line for line in SKIPS.read_text().splitlines() if line.startswith(shots)}
