"""TenCirChem-NG's `civector` engine, with as many excitations and angles.

Its excitations have the Jordan-Wigner signs, so only its Hartree-Fock energy can be compared.
"""

from __future__ import annotations

import numpy as np
from pyscf import gto
from tencirchem import UCCSD

from scripts.bench.structured import Excitations
from scripts.bench.workloads import Call, Workload

_ATOMS = {"lih": "Li 0 0 0; H 0 0 1.5949", "h8": "; ".join(f"H 0 0 {z}" for z in range(8))}


def prepare(workload: Workload) -> Call | None:
    if not isinstance(workload, Excitations):
        return None
    ansatz = UCCSD(gto.M(atom=_ATOMS[workload.name]), init_method="zeros", pick_ex2=False, engine="civector")
    ansatz.param_ids = list(range(len(ansatz.ex_ops)))
    np.testing.assert_equal(len(ansatz.ex_ops), len(workload.theta))
    np.testing.assert_allclose(ansatz.energy(0 * workload.theta), workload.molecule["hartree_fock_energy"], atol=1e-6)
    theta = workload.theta

    def call() -> list[float]:
        ansatz.energy_and_grad(theta)
        return []

    return call
