"""Expanding the ops that have no rule into ops that have one, one node at a time."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Container, Hashable
from typing import Any

from torch import fx

from bridge.adapters.torch import OpOverload, decompositions, is_composite, is_custom, schema
from bridge.capture.functionalize import WithoutMutation, functionalize
from bridge.capture.graphs import Rewriter, example, subgraph
from bridge.capture.tracing import Traced, signature_key, trace
from bridge.errors import BridgeError, SourceLine, summary

_MOST_CACHED = 4096
_DEEPEST = 24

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
        result = function(*args, **kwargs)
        if result is NotImplemented:
            raise _DeclinedError
        return result

    return run


def _candidates(op: OpOverload) -> list[Callable[..., Any]]:
    found = [own_decompositions.get(op), op.decompose if is_composite(op) else None, decompositions().get(op)]
    return [] if schema(op).is_mutable else [function for function in found if function]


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
        if node.op != "call_function" or is_kept:
            return super().rewrite(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.read)
        try:
            return self._expansion(target, *example((args, kwargs))).inline(self, args, kwargs)
        except _NoRuleError as reason:
            if self.expanding:
                raise _NoRuleError(str(reason) or f"it needs {_name(target)}") from None
            self.search.missing.setdefault(_name(target) + (f" ({reason})" if str(reason) else ""), node.meta["line"])
            return super().rewrite(node)

    def _expansion(self, op: Any, args: Any, kwargs: Any) -> Traced:
        if not isinstance(op, OpOverload) or len(self.expanding) > _DEEPEST or self.expanding.count(op) > 1:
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
                if len(_cache) > _MOST_CACHED:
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
