"""Each op on padded tensors, written in torch ops on their data. An op with no rule here is decomposed first."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.adapters.torch import OpOverload, is_custom, pytree
from bridge.lowering.rules.common import axes, require
from bridge.ops.definition import unbind
from bridge.padding.tensors import Extent, Padded, along, as_count, extreme, fitted, taken

aten = torch.ops.aten
Arguments = dict[str, Any]
Rule = Callable[[OpOverload, Any, Arguments], Any]
padding_rules: dict[Any, Rule] = {}
"""`rule(op, out, arguments)` gets each tensor as a `Padded`, and may return NotImplemented. Its results are then cut
or padded to their bounds."""


def rule(names: str) -> Callable[[Rule], Rule]:
    """Decorator: enter a rule for these overloads, such as `sum.dim_IntList` or `prims.iota`."""

    def enter(function: Rule) -> Rule:
        for name in names.split():
            namespace = torch.ops.prims if name.startswith("prims.") else aten
            packet, _, overload = name.removeprefix("prims.").partition(".")
            padding_rules[getattr(getattr(namespace, packet), overload or "default")] = function
        return function

    return enter


def rule_for(op: Any) -> Rule | None:
    is_pointwise = isinstance(op, OpOverload) and torch.Tag.pointwise in op.tags and not is_custom(op)
    return padding_rules.get(op, pointwise if is_pointwise else None)


def _is_padded(value: Any) -> bool:
    return isinstance(value, Padded)


def operands(arguments: Any) -> list[Padded]:
    return list(filter(_is_padded, pytree.tree_leaves(arguments, _is_padded)))


def with_operands(arguments: Any, change: Callable[[Padded], Any]) -> Any:
    return pytree.tree_map(lambda x: change(x) if _is_padded(x) else x, arguments, is_leaf=_is_padded)


def call(op: OpOverload, arguments: Arguments, **replaced: Any) -> Any:
    """The op on the data as it is."""
    args, kwargs = unbind(op, with_operands(arguments | replaced, lambda x: x.data))
    return op(*args, **kwargs)


def first(arguments: Arguments) -> Padded:
    return operands(arguments)[0]


@rule("""_to_copy alias contiguous copy detach lift_fresh lift_fresh_copy fill.Scalar fill.Tensor full_like ones_like
zeros_like empty_like to.dtype to.device to.dtype_layout masked_fill.Scalar masked_fill.Tensor floor_divide
floor_divide.Scalar complex _conj prims.conj prims.view_of prims.convert_element_type rand_like randn_like gelu
where.ScalarOther where.ScalarSelf where.Scalar __and__.Tensor __or__.Tensor""")
def pointwise(op: OpOverload, out: Any, arguments: Arguments) -> Any:
    like = operands(out)[0]
    divides = not like.data.is_floating_point and any(word in op.name() for word in ("div", "remainder", "fmod", "pow"))
    fit = with_operands(arguments, lambda x: x.broadcastable_to(like))
    return call(op, with_operands(fit, lambda x: x.masked(1)) if divides else fit)


@rule("permute transpose.int t numpy_T mT prims.transpose tril triu view_as_real view_as_complex movedim.int")
def _anywhere(op: OpOverload, out: Any, arguments: Arguments) -> Any:
    """No element depends on the padding."""
    is_known = not any(isinstance(x, torch.SymInt) for x in arguments.values())
    return call(op, arguments) if is_known else NotImplemented


def _dims(arguments: Arguments, rank: int) -> list[int]:
    return axes(arguments.get("dim", arguments.get("dims")), rank)


@rule("""split.Tensor split_with_sizes chunk unbind.int stack topk repeat_interleave.self_int logsumexp var.correction
linalg_vector_norm select_scatter isin.Tensor_Tensor""")
def _beside(op: OpOverload, out: Any, arguments: Arguments) -> Any:
    """An op along some dimensions, if those are not padded."""
    tensors, dim = operands(arguments), arguments.get("dim")
    if op is aten.stack.default:
        is_free = all(x.bounds == tensors[0].bounds for x in tensors)
    elif op is aten.isin.Tensor_Tensor:
        is_free = not tensors[1].dims
    else:
        is_free = not tensors[0].is_padded(axes(dim, len(tensors[0].extents)))
    return _anywhere(op, out, arguments) if is_free else NotImplemented


@rule("""convolution conv1d conv2d conv3d max_pool2d max_pool2d_with_indices max_pool3d_with_indices avg_pool2d
    avg_pool3d adaptive_avg_pool2d group_norm layer_norm rms_norm""")
def _for_each_row(op: OpOverload, out: Any, arguments: Arguments) -> Any:
    x, *others = operands(arguments)
    rows = len(x.extents) - len(arguments["normalized_shape"]) if "normalized_shape" in arguments else 1
    is_free = all(dim < rows for dim in x.dims) and not any(other.dims for other in others)
    is_batch = len(x.extents) == len(others[0].extents) if "conv" in op.name() else True
    return call(op, arguments) if is_free and is_batch else NotImplemented


@rule("""full zeros ones empty.memory_format new_zeros new_ones new_full new_empty rand randn randint.low""")
def _filled(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    return call(op, arguments, size=out.bounds)


@rule("empty_strided empty_permuted")
def _uninitialised(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    return torch.zeros(out.bounds, dtype=out.data)


@rule("arange arange.start arange.start_step prims.iota")
def _range(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    exact = torch.float64 if out.data.is_floating_point else torch.int64
    return (torch.arange(out.bounds[0], dtype=exact) * arguments.get("step", 1) + arguments.get("start", 0)).to(
        out.data
    )


@rule("expand expand_as")
def _expand(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    return first(arguments).broadcastable_to(out).data.expand(out.bounds)


@rule("prims.broadcast_in_dim")
def _broadcast(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    x, dims = first(arguments), arguments["broadcast_dimensions"]
    data = x.broadcastable_to(Padded(None, tuple(out.extents[dim] for dim in dims))).data
    return call(op, arguments, a=data, shape=out.bounds)


def _layout(x: Padded) -> list[Any]:
    """The padded dimensions, and the number of elements in the fixed ones between them."""
    found: list[Any] = [1]
    for extent in x.extents:
        found[-1:] = [found[-1] * extent.bound] if extent.count is None else [found[-1], (extent.name, extent.bound), 1]
    return found


def reshaped(x: Padded, extents: Sequence[Extent]) -> Tensor:
    """The real elements of `x`, in order, in a tensor with these extents."""
    out = Padded(None, tuple(extents))
    if _layout(x) == _layout(out):
        return x.data.reshape(out.bounds)
    rank = torch.zeros((), dtype=torch.int64)
    for dim, extent in enumerate(extents):
        rank = rank * extent.size + along(torch.arange(extent.bound), dim, len(extents))
    place, stride = torch.zeros_like(rank), 1
    for extent in reversed(x.extents):
        size = extent.count.clamp(min=1) if extent.count is not None else max(extent.bound, 1)
        place, rank, stride = place + rank % size * stride, rank // size, stride * extent.bound
    return taken(x.data.flatten(), 0, place.flatten()).view(out.bounds)


@rule("""view _unsafe_view reshape view_as reshape_as flatten.using_ints unflatten.int unsqueeze squeeze squeeze.dim
squeeze.dims prims.collapse_view prims.split_dim prims.squeeze""")
def _reshape(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    x = first(arguments)
    if op.name().startswith("aten::squeeze"):
        for dim in set(_dims(arguments, len(x.extents))).intersection(x.dims):
            require(
                x.extents[dim].count != 1,
                "squeeze would drop a dimension whose size depends on the data: name the others",
            )
    return reshaped(x, out.extents)


def _start(start: Any, extent: Extent) -> Tensor:
    position = torch.as_tensor(as_count(start or 0))
    return (
        torch.where(position < 0, position + extent.size, position).clamp(min=0).minimum(torch.as_tensor(extent.size))
    )


@rule("slice.Tensor narrow")
def _slice(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    x, dim, start, step = first(arguments), arguments["dim"], arguments["start"] or 0, arguments.get("step", 1)
    if op is aten.narrow.default:
        fits = _start(start, x.extents[dim]) + out.extents[dim].size <= x.extents[dim].size
        require(
            fits & (torch.as_tensor(as_count(start)).abs() <= x.extents[dim].size), "narrow: the range does not fit"
        )
    if type(start) is int and type(step) is int and (start >= 0 or not x.is_padded([dim])):
        return aten.slice(x.data, dim, start, None, step)
    return taken(x.data, dim, _start(start, x.extents[dim]) + torch.arange(out.extents[dim].bound) * as_count(step))


@rule("slice_scatter")
def _slice_scatter(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    (x, part), dim, step = operands(arguments), arguments["dim"] % len(out.extents), as_count(arguments["step"])
    offsets = torch.arange(x.extents[dim].bound) - _start(arguments["start"], x.extents[dim])
    is_inside = (offsets >= 0) & (offsets % step == 0) & (offsets // step < part.extents[dim].size)
    new = fitted(taken(part.data, dim, offsets // step), x.bounds)
    return torch.where(along(is_inside, dim, len(x.extents)), new.to(out.data), x.data)


def checked(index: Tensor, extent: Extent, *, wraps: bool = True) -> Tensor:
    """Indices from the front, after a check against the true size."""
    if extent.count is None:
        return index
    is_inside = (index >= (-extent.count if wraps else 0)) & (index < extent.count)
    torch.ops.bridge.check(is_inside.all(), None, "an index is out of bounds", "IndexError")
    return torch.where(index < 0, index + extent.count, index).clamp(0, max(extent.bound - 1, 0))


@rule("select.int")
def _select(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    x, dim = first(arguments), arguments["dim"]
    if not x.is_padded([dim]):
        return call(op, arguments)
    return taken(x.data, dim, checked(torch.as_tensor(as_count(arguments["index"])), x.extents[dim])[None]).squeeze(dim)


@rule("cat")
def _concatenate(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    dim, rank = arguments["dim"] % len(out.extents), len(out.extents)
    parts = [x for x in operands(arguments) if len(x.extents) == rank]
    data = [fitted(x.data, [*out.bounds[:dim], x.bounds[dim], *out.bounds[dim + 1 :]]).to(out.data) for x in parts]
    if not any(x.is_padded([dim]) for x in parts[:-1]):
        return torch.cat(data, dim)
    result, positions = fitted(data[0], out.bounds), torch.arange(out.bounds[dim])
    for earlier, part in zip(parts, data[1:], strict=False):
        positions = positions - earlier.extents[dim].size
        result = torch.where(
            along(positions >= 0, dim, rank), part if part.shape[dim] == 1 else taken(part, dim, positions), result
        )
    return result


@rule("flip")
def _flip(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    x = first(arguments)
    data = x.data
    for dim in arguments["dims"]:
        data = taken(data, dim, x.extents[dim].size - 1 - torch.arange(x.bounds[dim]))
    return data


@rule("constant_pad_nd")
def _pad(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    x = first(arguments)
    data, rank = x.data, len(x.extents)
    for dim, low in zip(range(rank - 1, -1, -1), arguments["pad"][::2], strict=False):
        positions = torch.arange(out.bounds[dim]) - as_count(low)
        is_inside = along((positions >= 0) & (positions < x.extents[dim].size), dim, rank)
        data = torch.where(is_inside, taken(data, dim, positions), data.new_full((), arguments["value"]))
    return data


def _reduce(fill: Callable[[torch.dtype], Any], needs_one: bool, op: OpOverload, out: Any, arguments: Arguments) -> Any:
    x = first(arguments)
    dims = _dims(arguments, len(x.extents))
    if op in (aten.argmax.default, aten.argmin.default) and arguments["dim"] is None and x.dims != [0]:
        return NotImplemented
    for dim in set(dims).intersection(x.dims) if needs_one else ():
        require(x.extents[dim].count > 0, f"{op} has no elements to reduce")
    return call(op, arguments, self=x.masked(fill(x.data.dtype), dims))


_least, _largest = (functools.partial(extreme, largest=flag) for flag in (False, True))
rule("sum sum.dim_IntList any any.dim any.dims cumsum cummax cummin")(functools.partial(_reduce, lambda _: 0, False))
rule("prod prod.dim_int all all.dim all.dims cumprod")(functools.partial(_reduce, lambda _: 1, False))
rule("amax max max.dim argmax")(functools.partial(_reduce, _least, True))
rule("amin min min.dim argmin")(functools.partial(_reduce, _largest, True))
rule("softmax.int _softmax log_softmax.int _log_softmax")(functools.partial(_reduce, _least, False))


@rule("mean mean.dim")
def _mean(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    x = first(arguments)
    dims = _dims(arguments, len(x.extents))
    wide = torch.promote_types(out.data, torch.float32)
    total = x.masked(0, dims).sum(dims, bool(arguments.get("keepdim")), dtype=wide)
    return (total / math.prod(x.extents[dim].size for dim in dims)).to(out.data)


def sorted_along(x: Padded, dim: int, descending: bool = False) -> tuple[Tensor, Tensor]:
    """A stable sort, after which the padding is still last."""
    dtype = x.data.dtype
    fill = torch.nan if dtype.is_floating_point and not descending else extreme(dtype, largest=not descending)
    return tuple(x.masked(fill, [dim]).sort(dim=dim, descending=descending, stable=True))  # type: ignore[return-value]


rule("sort sort.stable")(lambda op, out, given: sorted_along(first(given), given["dim"], given["descending"]))


@rule("matmul mm bmm mv dot linear")
def _product(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    a, b, *bias = operands(arguments)
    inner = -1 if op is aten.linear.default or len(b.extents) == 1 else -2
    left, right = a.masked(0, [-1]), b.masked(0, [inner]).movedim(inner, -1)
    right = fitted(right, [*right.shape[:-1], left.shape[-1]]).movedim(-1, inner)
    if op is aten.linear.default:
        return op(left, right, *(fitted(x.data, right.shape[: x.data.ndim]) for x in bias))
    if min(left.ndim, right.ndim) > 2:
        batch = Padded(None, out.extents[:-2])
        left, right = (
            fitted(
                data,
                [
                    *Padded(data.new_empty(x.bounds[:-2]), x.extents[:-2]).broadcastable_to(batch).bounds,
                    *data.shape[-2:],
                ],
            )
            for x, data in ((a, left), (b, right))
        )
    return op(left, right)


@rule("scaled_dot_product_attention")
def _attention(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    query, key, value, *given = operands(arguments)
    if arguments["dropout_p"] or any(x.is_padded([-1]) for x in (query, key, value)):
        return NotImplemented
    scores = Padded(None, (*out.extents[:-1], key.extents[-2]))
    seen = scores.valid([-1]).expand(scores.bounds[-1:])[None]
    if arguments["is_causal"]:
        seen = seen & torch.ones(scores.bounds[-2:], dtype=torch.bool).tril()
    for mask in (x.broadcastable_to(scores).data for x in given):
        seen = mask & seen if mask.dtype is torch.bool else torch.where(seen, mask, -torch.inf)
    replaced = {"key": key.masked(0, [-2]), "value": value.masked(0, [-2]), "attn_mask": seen, "is_causal": False}
    return call(op, arguments, **replaced)
