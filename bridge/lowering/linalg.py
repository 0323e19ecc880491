"""The `linalg` stage. StableHLO's own pass does most of it, and the ops that it would leave behind are written here."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.adapters.mlir import stablehlo
from bridge.errors import BridgeError
from bridge.ir.context import source_line
from bridge.ir.passes import Observer, Pass, run_passes
from bridge.ir.patterns import Conversion, convert_ops
from bridge.ir.walk import dialect_of, inline_region, walk
from bridge.lowering.portability import INLINE
from bridge.lowering.simplify_sizes import simplify_sizes
from bridge.lowering.stablehlo_to_scf import stablehlo_to_scf

_DIALECTS = {"affine", "arith", "complex", "func", "linalg", "math", "scf", "tensor"}


def _mapped(op: ir.Operation, xs: Sequence[hlo.Tensor], dtype: torch.dtype) -> hlo.Tensor:
    """The region of `op`, which takes scalars, on each element of `xs`."""
    kind = ir.RankedTensorType.get(xs[0].type.shape, hlo.tensor_type((), dtype).element_type)
    mapped = hlo.create_op("map", [kind], xs, regions=1, dimensions=range(xs[0].ndim))

    def body(*scalars: hlo.Tensor) -> list[hlo.Tensor]:
        return list(map(hlo.Tensor, inline_region(op, 0, [x.value for x in scalars])))

    hlo.scalar_region(mapped.regions[0], [x.dtype for x in xs], body)
    return hlo.Tensor(mapped.result)


def _sort(op: ir.Operation) -> list[ir.Value]:
    """A bitonic network of any length. Ties go by the first position, so it is stable."""
    xs = list(map(hlo.Tensor, op.operands))
    shape, dim = xs[0].shape, op.attributes["dimension"].value % xs[0].ndim
    if 0 in xs[0].type.shape:
        return list(op.operands)
    length, here = hlo.as_tensor(shape[dim], torch.int64), hlo.iota([shape[dim]])

    def step(span: hlo.Tensor, stride: hlo.Tensor, *values: hlo.Tensor) -> list[hlo.Tensor]:
        there = here ^ hlo.select(hlo.compare("EQ", stride * 2, span), span - 1, stride)
        there = hlo.select(there < length, there, here)
        others = [hlo.take(x, there, dim) for x in values]
        first, second = (
            _mapped(op, [x for pair in zip(*sides, strict=True) for x in pair], torch.bool)
            for sides in ((values[1:], others[1:]), (others[1:], values[1:]))
        )
        is_first = first | (~second & (values[0] < others[0]))
        stays = hlo.compare("EQ", is_first, hlo.broadcast_in_dim(here < there, shape, [dim]))
        is_last = hlo.compare("EQ", stride, 1)
        following = [hlo.select(is_last, span * 2, span), hlo.select(is_last, span, stride // 2)]
        return [*following, *(hlo.select(stays, *pair) for pair in zip(values, others, strict=True))]

    start = [hlo.constant(2), hlo.constant(1), hlo.iota(shape, dim), *xs]
    return [x.value for x in hlo.while_loop(lambda span, *_: span < length * 2, step, start)[3:]]


def _scatter(op: ir.Operation) -> list[ir.Value] | None:
    """One window at a time. As in XLA, one that does not lie wholly inside is left out."""
    if len(op.results) != 1:
        return None
    x, vectors, updates = map(hlo.Tensor, op.operands)
    if 0 in x.type.shape or 0 in updates.type.shape:
        return [x.value]
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    last, within, vectors = numbers.index_vector_dim, numbers.update_window_dims, hlo.convert(vectors, torch.int64)
    vectors = hlo.unsqueeze(vectors, last) if last == vectors.ndim else vectors
    column = hlo.with_size(vectors.shape, last, 1)
    vectors = hlo.concatenate([vectors, *(hlo.iota(column, d) for d in numbers.scatter_indices_batching_dims)], last)
    vectors = hlo.transpose(vectors, [*(d for d in range(vectors.ndim) if d != last), last])
    dims = [*numbers.scattered_dims_to_operand_dims, *numbers.input_batching_dims]
    sizes, single = (
        iter([updates.shape[d] for d in within]),
        {*numbers.inserted_window_dims, *numbers.input_batching_dims},
    )
    trips, window = hlo.numel(vectors.shape[:-1]), [1 if d in single else next(sizes) for d in range(x.ndim)]
    vectors = hlo.reshape(vectors, (trips, len(dims)))
    updates = hlo.transpose(updates, [*(d for d in range(updates.ndim) if d not in within), *within])
    updates = hlo.reshape(updates, (trips, *window))

    def update(i: hlo.Tensor, x: hlo.Tensor) -> list[hlo.Tensor]:
        corner: list[hlo.Size] = [0] * x.ndim
        is_inside = hlo.constant(True)
        for position, dim in enumerate(dims):
            given = hlo.pick(hlo.pick(vectors, 0, i), 0, position)
            corner[dim] = hlo.binary("minimum", hlo.binary("maximum", given, 0), x.shape[dim] - window[dim])
            is_inside &= hlo.compare("EQ", given, corner[dim])
        old = hlo.slice(x, corner, window)
        new = _mapped(op, [old, hlo.pick(updates, 0, i)], x.dtype)
        return [hlo.update_slice(x, hlo.select(is_inside, new, old), corner)]

    return [hlo.for_loop(trips, update, [x])[0].value]


def _build(name: str, kind: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return ir.Operation.create(name, [kind], list(operands), attributes).result


def _index(position: int) -> ir.Value:
    return _build("arith.constant", ir.IndexType.get(), value=ir.IntegerAttr.get(ir.IndexType.get(), position))


def _element(vector: ir.Value, position: int) -> ir.Value:
    return _build("tensor.extract", vector.type.element_type, vector, _index(position))


def _dynamic_reshape(op: ir.Operation) -> list[ir.Value]:
    (x, sizes), index = op.operands, ir.IndexType.get()
    indices = [_build("arith.index_cast", index, _element(sizes, dim)) for dim in range(op.result.type.rank)]
    shape = _build("tensor.from_elements", ir.RankedTensorType.get([len(indices)], index), *indices)
    return [_build("tensor.reshape", op.result.type, x, shape)]


def _size_vector(op: ir.Operation) -> list[ir.Value] | None:
    """As scalars, which fold into the ops that read them."""
    if str(op.result.type.element_type) != "i64" or any(part.type.shape != [1] for part in op.operands):
        return None
    return [_build("tensor.from_elements", op.result.type, *(_element(part, 0) for part in op.operands))]


def _dimension_size(op: ir.Operation) -> list[ir.Value]:
    size = _build("tensor.dim", ir.IndexType.get(), op.operands[0], _index(op.attributes["dimension"].value))
    return [
        _build("tensor.from_elements", op.result.type, _build("arith.index_cast", op.result.type.element_type, size))
    ]


def _dynamic_broadcast(op: ir.Operation) -> None:
    """As in PyTorch's capture, a dynamic dimension never expands. The pass needs to be told."""
    old, new = op.operands[0].type.shape, [op.result.type.shape[dim] for dim in op.attributes["broadcast_dimensions"]]
    grows = [size == 1 and result != 1 for size, result in zip(old, new, strict=True)]
    for name, flag in (("known_expanding_dimensions", True), ("known_nonexpanding_dimensions", False)):
        op.attributes[name] = hlo.attribute([dim for dim, found in enumerate(grows) if found is flag])


def _bitcast(op: ir.Operation) -> list[ir.Value] | None:
    """Linalg's integers have no sign, and the program's arguments and results keep theirs."""
    if not isinstance(op.result.type, ir.RankedTensorType):
        return None
    return [_build("tensor.bitcast", op.result.type, *op.operands)]


def _converting(name: str, conversions: dict[str, Conversion]) -> Pass:
    return Pass(name, lambda module: convert_ops(module, conversions))


_STEPS: list[Pass | str] = [
    *INLINE,
    _converting("expand-sort-and-scatter", {"stablehlo.sort": _sort, "stablehlo.scatter": _scatter}),
    simplify_sizes,
    "cse",
    Pass("stablehlo-to-scf", stablehlo_to_scf),
    _converting(
        "dynamic-ops-to-tensor",
        {
            "stablehlo.dynamic_reshape": _dynamic_reshape,
            "stablehlo.concatenate": _size_vector,
            "stablehlo.get_dimension_size": _dimension_size,
            "stablehlo.dynamic_broadcast_in_dim": _dynamic_broadcast,
        },
    ),
    "stablehlo-legalize-to-linalg",
    "convert-shape-to-std",
    "canonicalize",
    _converting("casts-to-bitcasts", {"builtin.unrealized_conversion_cast": _bitcast}),
    "cse",
]


def to_linalg(lowered: ir.Operation, keeps: Collection[str], observe: Observer | None = None) -> ir.Operation:
    """A copy of the plain `stablehlo` stage in Linalg on tensors. Raises `BridgeError` for an op with no such form."""
    module = lowered.clone(ip=False).operation
    run_passes(module, _STEPS, observe)
    for op in walk(module):
        if dialect_of(op) not in {*_DIALECTS, *keeps} and op.name != "stablehlo.return":
            cause = f"the linalg stage has no form for {op.name}"
            raise BridgeError(cause, fix="use the stablehlo stage").at(source_line(op.location))
    return module
