"""`bridge.hlo` and `call_jax`, as the author of a rule uses them."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import bridge
from bridge import hlo
from bridge.ext import call_jax
from tests.helpers import assert_matches_eager

TABLE = np.exp(1j * np.arange(200))  # Long enough for MLIR to print it in hexadecimal.
CASES = {
    "scan": (lambda x: hlo.scan([x], 0, lambda a, b: [a + b])[0], lambda x: x.cumsum(0)),
    "take": (lambda x: hlo.take(x, 199 - hlo.iota([200]), 0), lambda x: x.flip(0)),
    "complex_constant": (lambda x: x * hlo.constant(TABLE) + 2j, lambda x: x * torch.tensor(TABLE) + 2j),
    "complex_constants_in_jax": (
        lambda x: call_jax(lambda x: x * TABLE + jnp.tile(TABLE[:2], 100) - 2j, x)[0],
        lambda x: x * torch.tensor(TABLE) + torch.tensor(TABLE[:2]).repeat(100) - 2j,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_built_rule_matches_its_kernel(name):
    build, kernel = CASES[name]
    op = torch.library.custom_op(f"built::{name}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)
    bridge.register_builder(op)(lambda out, x: build(x))
    assert_matches_eager(lambda x: op(x), torch.randn(200, dtype=torch.complex128), target="xla")
