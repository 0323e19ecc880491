"""Expanding the ops that have no rule into ops that have one, one node at a time."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import operator
from collections.abc import Callable, Container, Hashable, Iterator
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import OpOverload, decompositions, is_composite, is_custom, schema, storage_key
from bridge.errors import BridgeError, SourceLine, summary
from bridge.graph.nodes import Rewriter, example, subgraph
from bridge.graph.passes.functionalize import WithoutMutation, functionalize
from bridge.graph.regions import region_ops
from bridge.graph.tracing import Traced, signature_key, trace
from bridge.ops.definition import bind

aten = torch.ops.aten
_MAX_CACHED = 4096
_MAX_DEPTH = 24

own_decompositions: dict[OpOverload, Callable[..., Any]] = {}
"""Decompositions that win over PyTorch's. One may return NotImplemented to leave a call to the next."""

_cache: collections.OrderedDict[Hashable, Traced] = collections.OrderedDict()


class UnsupportedOpsError(BridgeError):
    """`missing` maps each op that cannot be lowered to the line that first uses it."""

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


class _DeclinedError(Exception):
    pass


def _declining(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        # FX freezes its lists, and some of PyTorch's decompositions change theirs.
        result = function(*(list(arg) if isinstance(arg, list) else arg for arg in args), **kwargs)
        if result is NotImplemented:
            raise _DeclinedError
        return result

    return run


def _candidates(op: OpOverload) -> list[Callable[..., Any]]:
    theirs = [] if schema(op).is_mutable else [op.decompose if is_composite(op) else None, decompositions().get(op)]
    return [function for function in (own_decompositions.get(op), *theirs) if function]


@dataclasses.dataclass
class _Search:
    primitives: Container[Any]
    missing: dict[str, SourceLine | None] = dataclasses.field(default_factory=dict)


class _Decomposer(Rewriter):
    def __init__(self, search: _Search, expanding: tuple[OpOverload, ...]) -> None:
        super().__init__()
        self.search = search
        self.expanding = expanding

    def _rewritten(self, graph: fx.Graph, expanding: tuple[OpOverload, ...]) -> fx.Graph:
        inner = _Decomposer(self.search, expanding)
        return inner.finish(inner.run(graph))

    def rewrite(self, node: fx.Node) -> Any:
        if (inner := subgraph(node)) is not None:
            return self.copy(node, self.read, attribute=self._rewritten(inner, self.expanding))
        target = node.target
        is_kept = target in self.search.primitives or is_custom(target) or isinstance(target, WithoutMutation)
        if node.op != "call_function" or is_kept or target in region_ops:
            return super().rewrite(node)
        call = node.args, node.kwargs
        try:
            if target in (aten.as_strided.default, torch.ops.prims.as_strided.default):
                call = self._on_whole_storage(node), {}
            with _blaming(node):
                expansion = self._expansion(target, *fx.map_arg(call, self._example))
            return expansion.inline(self, *fx.map_arg(call, self.read))
        except _NoRuleError as reason:
            if self.expanding:
                raise _NoRuleError(str(reason) or f"it needs {_name(target)}") from None
            self.search.missing.setdefault(_name(target) + (f" ({reason})" if str(reason) else ""), node.meta["line"])
            return super().rewrite(node)

    def _example(self, node: fx.Node) -> Any:
        """A tensor keeps the strides that capture saw, whatever its decomposition gives: views depend on them."""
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
        key = signature and (op, own_decompositions.get(op), id(self.search.primitives), signature)
        if key in _cache:
            _cache.move_to_end(key)
            return _cache[key]
        reason = _NoRuleError()
        for function in _candidates(op):
            try:
                expansion = self._expand(op, function, args, kwargs)
            except _DeclinedError:
                continue
            except _NoRuleError as error:
                reason = reason if str(reason) else error
                continue
            if key is not None:
                _cache[key] = expansion
                if len(_cache) > _MAX_CACHED:
                    _cache.popitem(last=False)
            return expansion
        raise reason

    def _expand(self, op: OpOverload, function: Callable[..., Any], args: Any, kwargs: Any) -> Traced:
        try:
            traced = trace(_declining(function), args, kwargs)
        except (_DeclinedError, BridgeError):
            raise
        except Exception as error:
            raise _NoRuleError(f"its decomposition raised {summary(error)}") from error
        graph, changed = functionalize(traced.graph)
        if changed:
            raise _NoRuleError("it changes an argument in place")
        return Traced(self._rewritten(graph, (*self.expanding, op)), traced.structure)


def _sources(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes[0].all_input_nodes if node.target is operator.getitem else node.all_input_nodes


def _is_view(part: Any, whole: Any) -> bool:
    return isinstance(whole, torch.Tensor) and part.dtype == whole.dtype and storage_key(part) == storage_key(whole)


@contextlib.contextmanager
def _blaming(node: fx.Node) -> Iterator[None]:
    try:
        yield
    except BridgeError as error:
        error.at(node.meta.get("line"))
        raise


def _name(target: Any) -> str:
    return str(target) if isinstance(target, OpOverload) else getattr(target, "__name__", str(target))


def forget_expansions() -> None:
    """Call when a rule or a decomposition is added, since cached expansions may hold the op."""
    _cache.clear()


def decompose(graph: fx.Graph, primitives: Container[Any]) -> fx.Graph:
    """A functional graph in `primitives` and custom ops alone. Raises once, with every op that cannot get there."""
    search = _Search(primitives)
    decomposer = _Decomposer(search, ())
    result = decomposer.finish(decomposer.run(graph))
    if search.missing:
        raise UnsupportedOpsError(search.missing)
    return result
