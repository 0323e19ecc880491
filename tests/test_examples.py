import math
import re

import pytest

from examples import (
    classifier,
    dissociation,
    learned_feedback,
    lih_energy,
    natural_gradient,
    noisy_vqe,
    phase_estimation,
    physics_informed,
    qaoa,
    quench,
    repeat_until_success,
    repetition_code,
    surface_code,
    teleport,
    vqe,
)
from tests.helpers import ROOT, run_python


def test_teleportation_shows_its_ir(capsys):
    assert teleport.main() == pytest.approx(math.cos(0.3), abs=1e-12)
    assert "scf.if" in capsys.readouterr().out


def test_the_hartree_fock_energy_of_lih_from_its_one_amplitude():
    assert lih_energy.main() < 1e-9
    assert lih_energy.hartree_fock_energy.methods[0].method == "sector"


def test_vqe_reaches_the_ground_energies():
    errors = vqe.main()
    assert abs(errors["h2"]) < 1e-6
    assert 0 < errors["lih"] < 1.6e-3


def test_qaoa_finds_the_largest_cut():
    mean, best = qaoa.main()
    assert best == 12
    assert mean > 11.5


def test_the_classifier_learns():
    assert classifier.main(epochs=8) > 0.8


def test_repeat_until_success():
    attempts, z = repeat_until_success.main()
    assert (z + 1 / 3).abs().max() < 1e-12
    assert attempts.float().mean() == pytest.approx(4 / 3, abs=0.02)  # Four standard deviations.


def test_the_repetition_code_fails_as_often_as_theory_says():
    for _, measured, expected in repetition_code.main():
        assert abs(measured - expected) < 4 * math.sqrt(expected / repetition_code.SHOTS)


def test_phase_estimation_gives_the_nearest_ten_bits():
    for phase, found in phase_estimation.main():
        assert found == round(phase * 1024) / 1024


def test_scipy_and_the_natural_gradient_reach_the_ground_state():
    assert max(map(abs, natural_gradient.main().values())) < 1e-9


def test_the_physics_informed_network_solves_its_equation():
    assert physics_informed.main() < 1e-3  # The circuit's few frequencies only approximate the solution.


def test_the_learned_feedback_is_the_best_there_is():
    fidelity, best = learned_feedback.main()
    assert fidelity == pytest.approx(best, abs=1e-9)


def test_uccsd_is_exact_for_h2_at_every_bond_length():
    assert dissociation.main() < 1e-8


def test_extrapolation_gives_chemical_accuracy():
    errors = noisy_vqe.main()
    assert abs(errors["extrapolated"]) < 1.6e-3 < errors["noise × 1"] < errors["noise × 3"] < errors["noise × 5"]


def test_the_entropy_after_a_quench_is_the_matrix_exponentials():
    assert quench.main() < 5e-3  # The error of the product formula.


def test_a_larger_surface_code_fails_less_often(tmp_path):
    (small,), (large,) = surface_code.main(tmp_path / "rates.png", (3, 5), [0.002], 20_000)
    assert 0 < large < small < 0.01
    assert (tmp_path / "rates.png").stat().st_size


def test_the_accelerator_is_the_tutorials_and_trains_its_model():
    done = run_python("examples/accelerator.py")
    assert (done.returncode, done.stderr) == (0, "")
    assert "matches: [1, 2, 1, 1]\non the npu: npu.LayerNorm npu.MatMul npu.Softmax" in done.stdout
    blocks = re.findall(r"```python title=npu\n(.*?)```", (ROOT / "docs/dialect-tutorial.md").read_text(), re.DOTALL)
    assert len(blocks) == 4 and all(block in (ROOT / "examples/accelerator.py").read_text() for block in blocks)
