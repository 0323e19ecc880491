"""Time each op that has a rule beside eager PyTorch, on about four million elements, and list the slow ones."""

from __future__ import annotations

import argparse
import fnmatch
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

import bridge
from bridge.adapters.torch import OpOverload, pytree, schema
from bridge.lowering import pipeline  # noqa: F401  Importing it fills the table.
from bridge.lowering.table import rules
from scripts.classical import seconds

SLOW = 1 / 3
_SIDE = 2048
_NO_WORK = [
    "*assert*",
    "sym_*",
    "item*",
    "_local_scalar_dense*",
    "scalar_tensor*",
    "empty*",
    "_efficientzerotensor*",
    "xor_sum*",
]
"""They handle one number, give memory with no values, or have no kernel in eager."""


def _arguments() -> dict[str, tuple[Any, ...]]:
    """For the patterns of names, the first that matches has the arguments."""
    r, n = torch.randn, _SIDE
    x, y, rows, places = r(n, n), r(n, n), torch.randperm(n), torch.rand(n, n).argsort(1)
    z, square, image, volume = torch.complex(x, y), r(128, 128), r(32, 32, 64, 64), r(8, 16, 32, 32, 32)
    pooled, indices = torch.ops.aten.max_pool2d_with_indices(image, [3, 3], [2, 2], [1, 1])
    return {
        "floor_divide.Scalar fill.Scalar full_like.*": (x, 0.3),
        "floor_divide.* complex.* mm.* copy.*": (x, y),
        "fake_quantize_per_tensor*": (x, 0.1, 0, -128, 127),
        "_fake_quantize_per_tensor*": (x, torch.tensor(0.1), torch.tensor(0).int(), torch.ones(1).long(), -128, 127),
        "fake_quantize_per_channel*": (x, torch.rand(n) + 0.1, torch.zeros(n).int(), 0, -128, 127),
        "mv.*": (x, y[0]),
        "dot.*": (x.flatten(), y.flatten()),
        "bmm.*": (r(16, 256, 64), r(16, 64, 256)),
        "linear.*": (x[:256], y, y[0]),
        "convolution.*": (image, r(32, 32, 3, 3), r(32), [1, 1], [1, 1], [1, 1], False, [0, 0], 1),
        "full.*": ([n, n], 1.5),
        "fill.Tensor": (x, r(())),
        "zeros.* rand.* randn.*": ([n, n],),
        "randint.*": (0, 10, [n, n]),
        "arange.*": (0, n * n, 1),
        "iota.*": (n * n, {"start": 0, "step": 1, "dtype": torch.int64, "device": "cpu", "requires_grad": False}),
        "linalg_cholesky_ex.*": (square @ square.T + torch.eye(128),),
        "linalg_solve_triangular.*": (square + 20 * torch.eye(128), r(128, 128), {"upper": True}),
        "lu_unpack.*": tuple(torch.linalg.lu_factor(square)),
        "linalg_householder_product.*": tuple(torch.geqrf(square)),
        "*linalg_* geqrf.*": (square,),
        "_fft_c2c.*": (z, [1], 0, True),
        "_fft_r2c.*": (x, [1], 0, True),
        "_fft_c2r.*": (z[:, : n // 2 + 1].clone(), [1], 0, n),
        "select.*": (r(4, n, n), 0, 2),
        "select_scatter.*": (x, y[0], 0, 3),
        "index.*": (x, [rows]),
        "index_select.*": (x, 0, rows),
        "embedding.*": (x, rows),
        "index_put.*": (x, [rows], y),
        "gather.*": (x, 1, places),
        "scatter.value": (x, 1, places, 1.0),
        "scatter_reduce.*": (x, 1, places, y, "amax"),
        "scatter.* scatter_add.*": (x, 1, places, y),
        "*conj.* view_as_real.*": (z,),
        "_to_copy.*": (x, {"dtype": torch.float64}),
        "sort.*": (x, {"stable": True}),
        "cum* logcumsumexp.* prod.* max.dim min.dim unsqueeze.* squeeze.dim": (x, 1),
        "any.dim": (x > 4, 1),
        "any.dims": (x > 4, [1]),
        "any.*": (x > 9,),
        "sum.dim_IntList amax.* amin.* mean.dim flip.* squeeze.dims": (x, [1]),
        "max_pool2d*backward.*": (pooled, image, [3, 3], [2, 2], [1, 1], [1, 1], False, indices),
        "avg_pool2d_backward.*": (pooled, image, [2, 2], [2, 2], [0, 0], False, True, None),
        "avg_pool3d_backward.*": (r(8, 16, 16, 16, 16), volume, [2] * 3, [2] * 3, [0] * 3, False, True, None),
        "*pool2d*": (image, [3, 3], [2, 2], [1, 1]),
        "*pool3d*": (volume, [2, 2, 2]),
        "view.dtype": (x, torch.int32),
        "view.* _unsafe_view.* reshape.*": (x, [n * n]),
        "collapse_view.*": (x, 0, 1),
        "split_dim.*": (x, 0, 4),
        "prims.squeeze.*": (x[None], [0]),
        "permute.* transpose.*": (x, [1, 0]),
        "expand.*": (y[0], [n, n]),
        "broadcast_in_dim.*": (y[0], [n, n], [1]),
        "cat.*": ([x, y], 1),
        "slice.*": (x, 1, 8, n - 8),
        "slice_scatter.*": (x, r(n, 16), 1, 8, 24),
        "constant_pad_nd.*": (x, [1, 2, 3, 4]),
        "view_as_complex.*": (r(n, n, 2),),
        "where.*": (x > 0, x, y),
        "clamp.default": (x, -1, 1),
        "clamp.Tensor": (x, y, y + 1),
        "convert_element_type.*": (x, torch.float64),
        "div.Tensor_mode": (x, y, {"rounding_mode": "floor"}),
        "div.Scalar_mode": (x, 0.3, {"rounding_mode": "floor"}),
    }


def _matches(op: OpOverload, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(name, p) for p in patterns for name in (str(op), str(op).partition(".")[2]))


def _by_schema(op: OpOverload) -> Iterator[Any]:
    """Tensors and numbers in the op's domain, for the arguments that it needs."""
    is_integral, offset = "bitwise" in str(op), 1 if "acosh" in str(op) or "zeta" in str(op) else 0
    for argument in (argument for argument in schema(op).arguments if not argument.has_default_value()):
        if str(argument.type) == "Tensor":
            yield torch.randint(8, (_SIDE, _SIDE)) if is_integral else torch.rand(_SIDE, _SIDE) * 0.9 + 0.05 + offset
        else:
            yield 3 if is_integral else 1.7


def _calls(op: OpOverload, args: tuple[Any, ...]) -> tuple[Callable[[], Any], Callable[[], Any]]:
    leaves, spec = pytree.tree_flatten((args[:-1], args[-1]) if isinstance(args[-1], dict) else (args, {}))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def run(*given: torch.Tensor) -> Any:
        remaining = iter(given)
        args, kwargs = pytree.tree_unflatten(
            [next(remaining) if isinstance(x, torch.Tensor) else x for x in leaves], spec
        )
        result = op(*args, **kwargs)
        return (
            result.clone(memory_format=torch.contiguous_format) if op.is_view or "view" in str(op) else result
        )  # Else it costs nothing.

    compiled = bridge.compile(run)
    return lambda: run(*tensors), lambda: compiled(*tensors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="ops to time, such as 'cum*'")
    names, table, rows = parser.parse_args().names, _arguments(), []
    ops = [op for op in rules if isinstance(op, OpOverload) and op.namespace in ("aten", "prims")]
    for op in (op for op in ops if _matches(op, names) and not _matches(op, _NO_WORK)):
        args = next((args for key, args in table.items() if _matches(op, key.split())), None) or tuple(_by_schema(op))
        eager, ours = (seconds(call, 0.05) for call in _calls(op, args))
        rows.append((eager / ours, f"| `{op}` | {eager * 1e3:.2f} | {ours * 1e3:.2f} | {eager / ours:.2f} |"))
    slow = sorted((row for row in rows if row[0] < SLOW), key=operator.itemgetter(0))
    print("| op | eager, ms | `cpu`, ms | speed |\n|---|--:|--:|--:|", *(text for _, text in slow), sep="\n")
    print(f"\n{len(slow)} of {len(rows)} ops run at under a third of eager's speed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
