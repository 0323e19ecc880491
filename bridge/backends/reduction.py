"""From the compiler's primitive set to the smaller one that a table implements: one spelling for each operation,
and no type promotion left to do."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import fx

from bridge import regions  # noqa: F401  Importing it fills the table of region ops.
from bridge.adapters.torch import OpOverload, is_custom, schema
from bridge.errors import SourceLine
from bridge.graph.nodes import example
from bridge.graph.passes.decompose import decompose
from bridge.graph.passes.functionalize import functionalize
from bridge.graph.passes.manager import PatternRewriter, run_graph_passes
from bridge.graph.regions import region_ops
from bridge.graph.tracing import Traced, trace
from bridge.graph.transforms import MODULE_OPERANDS
from bridge.lowering import pipeline  # noqa: F401  Importing it fills the table of rules.
from bridge.lowering.implementations import Route, implementation_of
from bridge.lowering.sizes import known_number
from bridge.lowering.table import is_primitive, rules
from bridge.ops.definition import bind, unbind

aten, prims = torch.ops.aten, torch.ops.prims


class Spec(NamedTuple):
    """The `shape` and `dtype` that a primitive's result must have."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def spec_of(fake: Any) -> Any:
    if isinstance(fake, torch.Tensor):
        return Spec(tuple(map(int, fake.shape)), fake.dtype)
    return [spec_of(part) for part in fake] if isinstance(fake, list | tuple) else None


def _ops(names: str, namespace: Any = aten) -> list[OpOverload]:
    spelled = (name.partition(".") for name in names.split())
    return [getattr(getattr(namespace, packet), overload or "default") for packet, _, overload in spelled]


DRAWS = frozenset(_ops("rand rand_like randn randn_like randint.low"))
ON_HOST = frozenset(
    _ops("""item _local_scalar_dense _assert_scalar _assert_async _assert_async.msg _assert_tensor_metadata
    sym_constrain_range sym_constrain_range_for_size sym_size.int sym_numel""")
)
"""Ops that read or check a number. Like draws, regions and Python's arithmetic, they are the interpreter's."""

_COMPARISONS = frozenset(_ops(" ".join(f"{name}.Tensor" for name in ("eq", "ne", "lt", "le", "gt", "ge"))))
_KEEP_TYPES = frozenset(_ops("abs isnan complex clone _conj_physical"))
_SAID_BY_OUT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit")
_Equivalent = Callable[..., Any]
_equivalents: dict[OpOverload, _Equivalent] = {}


@dataclasses.dataclass(eq=False)
class _Reducer(PatternRewriter):
    name = "reduce-for-table"
    implemented: Container[Any]
    stops: Container[Any]
    """The ops at which decomposition stops."""
    used: dict[Any, SourceLine | None]

    def matches(self, node: fx.Node) -> bool:
        return node.op == "call_function" and node.target not in region_ops

    def replace(self, node: fx.Node) -> Any:
        op, fake = node.target, node.meta.get("val")
        if not is_custom(op) and (number := known_number(fake)) is not None:
            return number
        if op in DRAWS or op in ON_HOST or (op in rules and type(op) is not OpOverload):
            return self.copy(node, self.read)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.read)
        if op is torch.ops.bridge.counting.default:
            return self.call(aten.lt.Tensor, spec_of(fake), *args)
        if op is MODULE_OPERANDS:
            return None
        if _is_ours(op):
            return self.copy(node, self.read)
        found = implementation_of(op, native=False) if is_custom(op) else None  # type: ignore[arg-type]
        if found and found.route is Route.TORCH and op not in self.implemented:
            traced = trace(found.function, *example((node.args, node.kwargs)))
            graph = self.apply(decompose(functionalize(traced.graph)[0], self.stops))
            return Traced(graph, traced.structure).inline(self, args, kwargs)
        if not isinstance(op, OpOverload):
            self.used.setdefault(getattr(op, "op", op), node.meta.get("line"))
            return self.copy(node, self.read)
        return self.call(op, spec_of(fake), *args, **kwargs)

    def call(self, op: OpOverload, out: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = bind(op, args, kwargs)
        if op in _equivalents and op not in self.implemented:
            return _equivalents[op](self, out, *arguments.values())
        if op in rules and torch.Tag.pointwise in op.tags and op not in _KEEP_TYPES and op not in _equivalents:
            return self._pointwise(op, out, arguments)
        if op in _REDUCTIONS:
            x, dims = arguments["self"], arguments["dim"]
            rank = example(x).ndim
            arguments |= {"self": self.cast(x, out.dtype), "dim": [d % rank for d in dims or range(rank) if rank]}
        elif op in (aten.cumsum.default, aten.cumprod.default):
            arguments["self"] = self.cast(arguments["self"], out.dtype)
        elif op is aten.cat.default:  # PyTorch lets a tensor of shape (0,) join any others.
            arguments["tensors"] = [self.cast(x, out.dtype) for x in args[0] if example(x).ndim == len(out.shape)]
        elif op in (aten.reshape.default, aten.expand.default):
            arguments[list(arguments)[1]] = list(out.shape)
        return self._emit(op, out, arguments)

    def _emit(self, op: OpOverload, out: Any, arguments: dict[str, Any], dropped: tuple[str, ...] = ()) -> fx.Node:
        self.used.setdefault(op, self.origin.get("line"))
        args, kwargs = unbind(op, arguments)
        if not is_custom(op):
            kwargs = {key: value for key, value in kwargs.items() if key not in (*_SAID_BY_OUT, *dropped)}
        return self.add("call_function", op, args, kwargs, val=_meta(out))

    def _pointwise(self, op: OpOverload, out: Spec, arguments: dict[str, Any]) -> Any:
        names = [a.name for a in schema(op).arguments if str(a.type) == "Tensor" and a.name != "condition"]
        dtype = out.dtype
        if op in _COMPARISONS:
            dtype = torch.result_type(*(_promoting_like(example(arguments[name])) for name in names))
        elif dtype in (torch.float16, torch.bfloat16) and op is not aten.nextafter.default:
            dtype = torch.float32  # As PyTorch's kernels do, so that a number keeps its precision.
        arguments |= {name: self.cast(arguments[name], dtype) for name in names}
        if isinstance(alpha := arguments.get("alpha", 1), fx.Node) or alpha != 1:
            other = arguments["other"]
            arguments["other"] = self.call(aten.mul.Tensor, spec_of(example(other)), other, alpha)
        computed = out if op in _COMPARISONS else Spec(out.shape, dtype)
        return self.cast(self._emit(op, computed, arguments, ("alpha",)), out.dtype)

    def cast(self, x: Any, dtype: torch.dtype) -> Any:
        """A tensor or a number as a tensor of `dtype`."""
        fake = example(x)
        if not isinstance(x, fx.Node):
            exact = {float: torch.float64, complex: torch.complex128}.get(type(x))
            constant = torch.tensor(x, dtype=exact, device="cpu").to(dtype)
            return self.add("get_attr", "constant", attribute=constant, val=constant)
        if not isinstance(fake, torch.Tensor):
            return self.call(aten.full.default, Spec((), dtype), [], x)
        return x if fake.dtype is dtype else self.call(aten._to_copy.default, Spec(spec_of(fake).shape, dtype), x)

    def reshape(self, x: fx.Node, shape: Any) -> Any:
        old = spec_of(example(x))
        return x if old.shape == tuple(shape) else self.call(aten.reshape.default, Spec(shape, old.dtype), x, shape)

    def spread(self, x: Any, out: Spec) -> Any:
        x = self.cast(x, out.dtype)
        return x if spec_of(example(x)) == out else self.call(aten.expand.default, out, x, out.shape)


def _meta(out: Any) -> Any:
    if isinstance(out, Spec):
        return torch.empty(out.shape, dtype=out.dtype, device="meta")
    return out and [_meta(part) for part in out]


def _promoting_like(fake: Any) -> Any:
    """Something real that promotes as `fake` does."""
    if isinstance(fake, torch.Tensor):
        return torch.empty([0] * min(fake.ndim, 1), dtype=fake.dtype, device="meta")
    return fake.node.pytype(0) if hasattr(fake, "node") else fake


def _matrix_product(r: _Reducer, out: Spec, a: fx.Node, b: fx.Node) -> Any:
    """`a` has any rank, and `b` is a matrix or a vector."""
    *batch, inner = spec_of(example(a)).shape
    rows, columns = math.prod(batch), math.prod(spec_of(example(b)).shape[1:])
    operands = r.reshape(a, (rows, inner)), r.reshape(b, (inner, columns))
    return r.reshape(r.call(aten.mm.default, Spec((rows, columns), out.dtype), *operands), out.shape)


def _linear(r: _Reducer, out: Spec, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> Any:
    shape = spec_of(example(weight)).shape
    if len(shape) == 2:
        weight = r.call(aten.permute.default, Spec(shape[::-1], out.dtype), weight, [1, 0])
    product = _matrix_product(r, out, x, weight)
    return product if bias is None else r.call(aten.add.Tensor, out, product, bias)


def _mean(r: _Reducer, out: Spec, x: fx.Node, dims: Any = None, keepdim: bool = False, *_: Any) -> Any:
    wide = Spec(out.shape, torch.promote_types(out.dtype, torch.float32))
    count = example(x).numel() // max(math.prod(out.shape), 1)
    return r.call(aten.div.Tensor, out, r.call(aten.sum.dim_IntList, wide, x, dims, keepdim), count)


def _any(r: _Reducer, out: Spec, x: fx.Node, dims: Any = None, keepdim: bool = False) -> Any:
    truths = Spec(out.shape, torch.bool)
    if dims == [] or not example(x).numel():
        return r.cast(r.spread(x if dims == [] else False, truths), out.dtype)
    return r.cast(r.call(aten.amax.default, truths, x, [dims] if isinstance(dims, int) else dims, keepdim), out.dtype)


def _clamp(r: _Reducer, out: Spec, x: Any, low: Any, high: Any) -> Any:
    x = r.spread(x, out)
    x = x if low is None else r.call(aten.maximum.default, out, x, low)
    return x if high is None else r.call(aten.minimum.default, out, x, high)


def _sigmoid(r: _Reducer, out: Spec, x: fx.Node) -> Any:
    wide = Spec(out.shape, torch.promote_types(out.dtype, torch.float32))
    decay = r.call(aten.exp.default, wide, r.call(aten.neg.default, wide, x))
    return r.call(aten.div.Tensor, out, 1, r.call(aten.add.Tensor, wide, decay, 1))


def _broadcast_in_dim(r: _Reducer, out: Spec, x: fx.Node, shape: Any, dims: list[int]) -> Any:
    sizes = dict(zip(dims, spec_of(example(x)).shape, strict=True))
    return r.spread(r.reshape(x, tuple(sizes.get(dim, 1) for dim in range(len(shape)))), out)


def _renamed_to(op: OpOverload) -> _Equivalent:
    return lambda r, out, *args: r.call(op, out, *args)


def _enter(ops: list[OpOverload], equivalent: _Equivalent) -> None:
    _equivalents.update(dict.fromkeys(ops, equivalent))


_REDUCTIONS = frozenset(_ops("sum.dim_IntList amax amin"))
_enter(_ops("alias clone contiguous detach lift_fresh lift_fresh_copy"), lambda r, out, x, *_: x)
_enter(_ops("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims"), lambda r, o, x, *_: r.reshape(x, o.shape))
_enter(_ops("view_of collapse_view split_dim squeeze", prims), lambda r, out, x, *_: r.reshape(x, out.shape))
_enter(_ops("transpose", prims), _renamed_to(aten.permute.default))
_enter(_ops("conj", prims) + _ops("_conj"), _renamed_to(aten._conj_physical.default))
_enter(_ops("broadcast_in_dim", prims), _broadcast_in_dim)
_enter(_ops("convert_element_type", prims), lambda r, out, x, *_: r.cast(x, out.dtype))
_enter(_ops("iota", prims), lambda r, o, n, a, step, *_: r.call(aten.arange.start_step, o, a, a + n * step, step))
_enter(_ops("copy fill.Tensor fill.Scalar full_like"), lambda r, out, old, new, *_: r.spread(new, out))
_enter(_ops("scalar_tensor"), lambda r, out, value, *_: r.cast(value, out.dtype))
_enter(
    _ops("zeros empty.memory_format empty_strided empty_permuted empty_like _efficientzerotensor"),
    lambda r, out, *_: r.spread(0, out),
)
_enter(_ops("sum"), lambda r, out, x, *_: r.call(aten.sum.dim_IntList, out, x, None))
_enter(_ops("max"), _renamed_to(aten.amax.default))
_enter(_ops("min"), _renamed_to(aten.amin.default))
_enter(_ops("any any.dim any.dims"), _any)
_enter(_ops("mean"), lambda r, out, x, *_: _mean(r, out, x))
_enter(_ops("mean.dim"), _mean)
_enter(_ops("mv dot"), _matrix_product)
_enter(_ops("linear"), _linear)
_enter(_ops("clamp clamp.Tensor"), _clamp)
_enter(_ops("relu"), lambda r, out, x: r.call(aten.maximum.default, out, x, 0))
_enter(_ops("reciprocal"), lambda r, out, x: r.call(aten.div.Tensor, out, 1, x))
_enter(_ops("rsqrt"), lambda r, out, x: r.call(aten.div.Tensor, out, 1, r.call(aten.sqrt.default, out, x)))
_enter(_ops("sigmoid"), _sigmoid)
_enter(_ops("isnan"), lambda r, out, x: r.call(aten.ne.Tensor, out, x, x))
_enter(_ops("logical_not"), lambda r, out, x: r.call(aten.eq.Tensor, out, x, False))
_enter(_ops("pow.Scalar pow.Tensor_Scalar"), _renamed_to(aten.pow.Tensor_Tensor))
_enter(_ops("remainder.Scalar_Tensor"), _renamed_to(aten.remainder.Tensor))
_enter(_ops("div.Scalar_mode"), lambda r, out, a, b, mode: r.call(aten.div.Tensor_mode, out, a, b, mode))
_enter(_ops("floor_divide floor_divide.Scalar"), lambda r, out, a, b: r.call(aten.div.Tensor_mode, out, a, b, "floor"))
for _name in ("and", "or", "xor"):
    _enter(_ops(f"logical_{_name} bitwise_{_name}.Scalar"), _renamed_to(getattr(aten, f"bitwise_{_name}").Tensor))
for _name in ("add", "sub", "mul", "div", "fmod", "remainder", "eq", "ne", "lt", "le", "gt", "ge"):
    _enter(_ops(f"{_name}.Scalar"), _renamed_to(getattr(aten, _name).Tensor))
for _name in ("bitwise_left_shift", "bitwise_right_shift"):
    _enter(_ops(f"{_name}.Tensor_Scalar"), _renamed_to(getattr(aten, _name).Tensor))


def is_respelled(op: OpOverload) -> bool:
    return op in _equivalents


def _is_ours(op: Any) -> bool:
    return is_custom(op) and op.namespace == "bridge"


def primitive_set() -> list[OpOverload]:
    """List every op that a backend's table can be asked for, custom ops apart. One model needs few of them."""
    ops, others = filter(is_primitive, rules), {*_equivalents, *DRAWS, *ON_HOST}
    return sorted((op for op in ops if isinstance(op, OpOverload) and op not in others and not is_custom(op)), key=str)


def reduce_for_table(
    graph: fx.Graph, implemented: Container[Any], stops: Container[Any]
) -> tuple[fx.Graph, dict[Any, SourceLine | None]]:
    """A decomposed graph as a table runs it, and the ops that this takes, each with its first line."""
    used: dict[Any, SourceLine | None] = {}
    return run_graph_passes(graph, [_Reducer(implemented, stops, used)]), used
