"""Expanding the ops that have no rule into ops that have one, one node at a time."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Container, Hashable
from typing import Any

import cachetools
import torch
from torch import fx

from bridge.adapters.torch import OpOverload, decompositions, is_composite, is_custom, schema, storage_key
from bridge.errors import BridgeError, SourceLine, summary
from bridge.graph.nodes import example
from bridge.graph.passes.functionalize import WithoutMutation, functionalize
from bridge.graph.passes.manager import PatternRewriter, run_graph_passes
from bridge.graph.regions import region_ops
from bridge.graph.tracing import Traced, signature_key, trace
from bridge.ops.definition import bind

aten = torch.ops.aten
_MAX_DEPTH = 24

own_decompositions: dict[OpOverload, Callable[..., Any]] = {}
"""Decompositions that win over PyTorch's. One may return NotImplemented to leave a call to the next."""

_cache: cachetools.LRUCache[Hashable, Traced] = cachetools.LRUCache(4096)


class UnsupportedOpsError(BridgeError):
    """Some ops have no rule. `missing` maps each op that cannot be lowered to the line of its first use."""

    def __init__(self, missing: dict[str, SourceLine | None]) -> None:
        rows = [f"  {name}" + (f"\n    at {where}" if where else "") for name, where in missing.items()]
        super().__init__(
            "\n".join(["these ops have no rule:", *rows]),
            fix="write each in other torch ops with @bridge.register_lowering, or wrap it in a torch.library op",
        )
        self.missing = missing
        self.where = None


class _NoRuleError(Exception):
    """Why one node could not be expanded."""


class _Declined(BaseException):
    """A decomposition returned NotImplemented. That is no failure, after which `trace` would try another tracer."""


def _declining(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        # FX freezes its lists, and some of PyTorch's decompositions change theirs.
        result = function(*(list(arg) if isinstance(arg, list) else arg for arg in args), **kwargs)
        if result is NotImplemented:
            raise _Declined
        return result

    return run


def _candidates(op: OpOverload) -> list[Callable[..., Any]]:
    theirs = [] if schema(op).is_mutable else [op.decompose if is_composite(op) else None, decompositions().get(op)]
    return [function for function in (own_decompositions.get(op), *theirs) if function]


@dataclasses.dataclass(eq=False)
class _Decompose(PatternRewriter):
    name = "decompose"
    primitives: Container[Any]
    missing: dict[str, SourceLine | None]
    expanding: tuple[OpOverload, ...] = ()
    """The ops whose decompositions this graph lies in, outermost first."""

    def matches(self, node: fx.Node) -> bool:
        op = node.target
        if node.op != "call_function" or op in self.primitives or op in region_ops:
            return False
        return not (is_custom(op) or isinstance(op, WithoutMutation))

    def replace(self, node: fx.Node) -> Any:
        target = node.target
        call = node.args, node.kwargs
        try:
            if target in (aten.as_strided.default, torch.ops.prims.as_strided.default):
                call = self._on_whole_storage(node), {}
            expansion = self._expansion(target, *fx.map_arg(call, self._example))
            return expansion.inline(self, *fx.map_arg(call, self.read))
        except BridgeError as error:
            raise error.at(node.meta.get("line")) from error.__cause__
        except _NoRuleError as reason:
            if self.expanding:
                raise _NoRuleError(str(reason) or f"it needs {_name(target)}") from None
            self.missing.setdefault(_name(target) + (f" ({reason})" if str(reason) else ""), node.meta["line"])
            return self.copy(node, self.read)

    def _example(self, node: fx.Node) -> Any:
        """The fake value to trace with. A tensor keeps the strides that capture saw, since views depend on them."""
        original = example(node)
        return original if isinstance(original, torch.Tensor) else example(self.read(node))

    def _on_whole_storage(self, node: fx.Node) -> tuple[Any, ...]:
        """The arguments of `as_strided` for the tensor that owns the memory, with the offset counted from its start."""
        base, size, stride, offset = bind(aten.as_strided.default, node.args, node.kwargs).values()
        start = example(base).storage_offset() if offset is None else offset
        while parents := [parent for parent in _sources(base) if _is_view(example(base), example(parent))]:
            base = parents[0]
        is_owner = isinstance(base.target, OpOverload) and not base.target.is_view
        if offset is not None and not is_owner and not self.expanding:
            raise _NoRuleError("storage_offset depends on where its tensor lies in memory; apply it to a .clone()")
        own_start = example(base).storage_offset()
        if isinstance(start, torch.SymInt) or not isinstance(own_start, int) or (own_start and type(start) is not int):
            raise _NoRuleError("the view's place in memory is dynamic")
        return base, size, stride, start - own_start if own_start else start

    def _expansion(self, op: Any, args: Any, kwargs: Any) -> Traced:
        if not isinstance(op, OpOverload) or len(self.expanding) > _MAX_DEPTH or self.expanding.count(op) > 1:
            raise _NoRuleError
        signature = signature_key(args, kwargs)
        key = signature and (op, own_decompositions.get(op), id(self.primitives), signature)
        if key in _cache:
            return _cache[key]
        reason = _NoRuleError()
        for function in _candidates(op):
            try:
                expansion = self._expand(op, function, args, kwargs)
            except _Declined:
                continue
            except _NoRuleError as error:
                reason = reason if str(reason) else error
                continue
            if key is not None:
                _cache[key] = expansion
            return expansion
        raise reason

    def _expand(self, op: OpOverload, function: Callable[..., Any], args: Any, kwargs: Any) -> Traced:
        try:
            traced = trace(_declining(function), args, kwargs)
        except BridgeError:
            raise
        except Exception as error:
            raise _NoRuleError(f"its decomposition raised {summary(error)}") from error
        graph, changed = functionalize(traced.graph)
        if changed:
            raise _NoRuleError("it changes an argument in place")
        return Traced(self.apply(graph, expanding=(*self.expanding, op)), traced.structure)


def _sources(node: fx.Node) -> list[fx.Node]:
    """What `node` may be a view of. The new value of a changed tensor keeps the old one's fake, but is no view."""
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    return call.all_input_nodes if getattr(call.target, "is_view", False) else []


def _is_view(part: Any, whole: Any) -> bool:
    return isinstance(whole, torch.Tensor) and part.dtype == whole.dtype and storage_key(part) == storage_key(whole)


def _name(target: Any) -> str:
    return str(target) if isinstance(target, OpOverload) else getattr(target, "__name__", str(target))


def forget_expansions() -> None:
    """Empty the cache of expansions. Call it after adding a rule or a decomposition, which outdates them."""
    _cache.clear()


def decompose(graph: fx.Graph, primitives: Container[Any]) -> fx.Graph:
    """A functional graph in `primitives` and custom ops alone. Raises once, with every op that cannot get there."""
    step = _Decompose(primitives, {})
    result = run_graph_passes(graph, [step])
    if step.missing:
        raise UnsupportedOpsError(step.missing)
    return result
