import pytest
import torch

from bridge.adapters.torch import find_op, operator_names, schema
from bridge.cli.ops import handling
from tests.helpers import assert_matches_eager

prims = torch.ops.prims
OPS = [find_op(name) for name in operator_names() if name.startswith(("aten::", "prims::"))]
WITHOUT_RULE = {
    "aten.nonzero.default": "its shape depends on the data",
    "prims.maximum_value.default": "torch.export cannot trace it",
    "prims.minimum_value.default": "torch.export cannot trace it",
}


def test_core_aten_and_prims_have_a_rule_or_a_decomposition():
    wanted = [op for op in OPS if op.namespace == "prims" or torch.Tag.core in op.tags]
    assert {str(op) for op in wanted if "refused:" in handling(op)} == set(WITHOUT_RULE)


@pytest.mark.parametrize("operands", [["self"], ["self", "other"]], ids=["unary", "binary"])
def test_elementwise_prims_match_eager(operands):
    ops = [op for op in OPS if op.namespace == "prims" and [a.name for a in schema(op).arguments] == operands]

    def inputs(op):
        if any(word in str(op) for word in ("bitwise", "shift", "gcd")):
            return [torch.randint(1, 7, (5,)) for _ in operands]
        dtype = torch.complex128 if any(word in str(op) for word in ("real", "imag", "conj")) else torch.float64
        return [torch.rand(5, dtype=dtype) for _ in operands]

    assert len(ops) > 20
    assert_matches_eager(lambda rows: [op(*row) for op, row in zip(ops, rows, strict=True)], list(map(inputs, ops)))


def test_other_prims_match_eager():
    def program(x, n):
        reduced = [op(x, [0, 2]) for op in (prims.sum, prims.prod, prims.amax, prims.amin)] + [prims.var(x, [1], 1)]
        moved = prims.rev(x, [1]), prims.collapse(x, 0, 1), prims.cat([x, x], 1), prims.reshape(x, [4, 6])
        spectra = prims.fft_c2r(prims.fft_r2c(x, dim=[1, 2], onesided=True), dim=[1, 2], last_dim_size=4)
        others = prims.div(n, n.flip(0)), prims.view_of_dtype(x, torch.int32), prims.svd(x, full_matrices=False)[1]
        return reduced, moved, spectra, others, prims.where(x > 0, x, prims.fill(x, 2.0))

    assert_matches_eager(program, torch.randn(2, 3, 4), torch.tensor([-7, 2]))


def test_bits_are_reinterpreted_between_widths():
    dtypes = [torch.uint8, torch.int16, torch.int64, torch.complex64]
    assert_matches_eager(lambda x: [(x.view(d), x.view(d).view(torch.int32)) for d in dtypes], torch.randn(3, 4))


def test_prims_that_change_a_tensor_or_order_effects():
    def program(x, y):
        prims._sink_tokens([prims._make_token()])
        prims.copy_to(x[1], y)[0].add_(1)
        return prims.copy_to(prims.resize(y.new_empty(0), [3]), y * 2)

    assert_matches_eager(program, torch.randn(2, 3), torch.randn(3))
