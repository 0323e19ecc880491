import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import bridge
from bridge import BridgeError
from dialects import quantum as qu
from tests.dialects.quantum.interop.circuits import ANGLES, CASES, H2, f64, h2_energy, random_circuit
from tests.dialects.quantum.interop.tools import needs, run_script
from tests.helpers import blamed_code

with_catalyst = needs("CATALYST_PYTHON")


def on_lightning(folder, program, *args):
    exported = bridge.export(program, args)
    exported.write_mlir(folder / "p.mlir", "catalyst")
    tool = Path(os.environ["CATALYST_PYTHON"]).absolute().with_name("catalyst")
    verified = subprocess.run([tool, "--tool=opt", "--verify-each", "--cse", "p.mlir"], cwd=folder, capture_output=True)
    assert verified.returncode == 0, verified.stderr.decode()
    tensors = [*args, *exported.weights.values()]
    for position, tensor in enumerate(tensors):
        np.save(folder / f"{position}.npy", tensor.detach().numpy())
    inputs = [f"{position}.npy" for position in range(len(tensors))]
    done = run_script("CATALYST_PYTHON", "run_catalyst.py", "p.mlir", "out.npz", *inputs, cwd=folder)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return [torch.from_numpy(array) for array in np.load(folder / "out.npz").values()]


def every_readout(matrix, amplitudes, wire):
    q = qu.prepare(qu.alloc(3), amplitudes, [2, 0])
    q = qu.ctrl(qu.adjoint(qu.unitary), 1)(qu.h(q, 1), matrix, [2, 0])
    early = qu.expval(q, "XZY")
    q, bit = qu.measure(qu.cnot(q, wire, 1), wire, postselect=1)
    terms = [("XZI", 0.5), ("III", 2.0), ("IYZ", -1.5)]
    moments = qu.expval(q, terms), qu.var(q, terms), qu.var(q, "ZII"), qu.expval_z(q, [2, 0])
    return early, bit, *moments, qu.probs(q, [wire, 0]), qu.probs(q, [1, 2, 0]), qu.state(q)


_generator = torch.Generator().manual_seed(0)
UNITARY = torch.linalg.qr(torch.randn(4, 4, dtype=torch.complex128, generator=_generator)).Q
EXACT = CASES | {f"random{seed}": (random_circuit(seed, qu.state), ANGLES) for seed in range(4)}
EXACT["every_readout"] = every_readout, UNITARY.contiguous(), UNITARY[1].contiguous(), torch.tensor(2)


@with_catalyst
@pytest.mark.parametrize("name", EXACT)
def test_lightning_gives_our_results(name, tmp_path):
    program, *args = EXACT[name]
    want = pytree.tree_leaves(program(*args))
    torch.testing.assert_close(on_lightning(tmp_path, program, *args), want, rtol=0, atol=1e-12)


@with_catalyst
def test_the_energy_of_h2(tmp_path):
    # The energy is a + b cos θ + c sin θ, so three values give its minimum.
    zero, half, whole = (h2_energy(f64(angle)) for angle in (0, torch.pi / 2, torch.pi))
    best = torch.atan2((zero + whole) / 2 - half, (whole - zero) / 2)
    (energy,) = on_lightning(tmp_path, h2_energy, best)
    assert energy.item() == pytest.approx(H2["ground_energy"], abs=1e-9)  # The data's own precision.


@with_catalyst
def test_samples_and_counts_follow_the_order_of_wires(tmp_path):
    def program(theta):
        q = qu.rx(qu.alloc(3), theta, 0)
        return qu.sample(q, 7, [2, 0]), qu.counts(q, 7, [2, 0, 1]), qu.counts(q, 7), qu.expval(q, "ZZI", shots=7)

    torch.testing.assert_close(on_lightning(tmp_path, program, f64(torch.pi)), list(program(f64(torch.pi))))


@with_catalyst
@pytest.mark.parametrize(("wire", "message"), [(2, "wire is out of range"), (1, "postselect|zero|impossible")])
def test_run_time_faults_are_errors_there_too(wire, message, tmp_path):
    with pytest.raises(RuntimeError, match=message):
        on_lightning(tmp_path, lambda w: qu.probs(qu.measure(qu.alloc(2), w, postselect=1)[0]), torch.tensor(wire))


def test_the_text_has_catalysts_ops_and_none_of_ours():
    program, *args = CASES["layers"]
    text = bridge.export(program, args).mlir("catalyst")
    kept = ["stablehlo.tanh", "scf.for", "-> (!quantum.reg)", 'quantum.custom "RY"', "[%extracted", "catalyst.assert"]
    assert all(part in text for part in kept), text
    assert not any(part in text for part in ("quantum.register", "bridge.", "unrealized", '"quantum.'))


REFUSED = {
    "a batch": lambda: qu.probs(qu.alloc(1, batch=2)),
    "a second register": lambda: (qu.probs(qu.alloc(1)), qu.probs(qu.alloc(2))),
    "clone": lambda: (qu.probs(qu.h((q := qu.alloc(1)).clone(), 0)), qu.probs(q)),
    "prepare after": lambda: qu.probs(qu.prepare(qu.x(qu.alloc(2), 0), [0, 1], 1)),
    "random numbers": lambda: qu.probs(qu.rx(qu.alloc(1), torch.rand(()), 0)),
    "readouts with different": lambda: (qu.probs(q := qu.alloc(1)), qu.sample(q, 5)),
}


@pytest.mark.parametrize("what", REFUSED)
def test_what_catalyst_cannot_do_is_refused_by_name(what):
    with pytest.raises(BridgeError, match=f"cannot express {what}") as caught:
        bridge.export(REFUSED[what], ()).mlir("catalyst")
    assert "qu." in blamed_code(caught.value)
