"""PyTorch's symbolic sizes as values in the IR."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from bridge import hlo
from bridge.adapters.torch import pytree
from bridge.errors import BridgeError
from bridge.graph.nodes import SYMBOLIC, all_nodes
from bridge.lowering.rules.arithmetic import floor_divide, remainder
from bridge.ops.verifier import number_dtype

_OPERATIONS: dict[str, Callable[[hlo.Tensor, hlo.Tensor], hlo.Tensor]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": functools.partial(hlo.binary, "maximum"),
    "Min": functools.partial(hlo.binary, "minimum"),
    "Pow": functools.partial(hlo.binary, "power"),
    "PowByNatural": functools.partial(hlo.binary, "power"),
    "FloorDiv": floor_divide,
    "CleanDiv": floor_divide,
    "Mod": remainder,
    "PythonMod": remainder,
}
KEEP_SHAPES_FIXED = "keep shapes fixed: use torch.where for a boolean mask, and narrow for a slice at a run-time place"


def require_known_shapes(graph: fx.Graph) -> None:
    """XLA allocates before it runs, so no size may depend on a tensor's values."""
    for node in all_nodes(graph):
        for fake in pytree.tree_leaves(node.meta.get("val")):
            if isinstance(fake, torch.Tensor) and any(map(free_unbacked_symbols, fake.shape)):
                cause = f"the shape of the result of {node.target} depends on the data"
                raise BridgeError(cause, fix=KEEP_SHAPES_FIXED).at(node.meta.get("line"))


class Sizes:
    """The symbolic numbers that are in scope in one region."""

    def __init__(self, outer: Sizes | None = None) -> None:
        self._known: dict[tuple[int, Any], Callable[[], hlo.Size]] = dict(outer._known) if outer else {}

    def learn(self, fake: Any, value: Any) -> None:
        """Note that `value` is what `fake` stood for."""
        if isinstance(fake, torch.SymInt):
            self._known.setdefault((id(fake.node.shape_env), fake.node.expr), lambda: value)
        elif isinstance(fake, torch.Tensor) and isinstance(value, hlo.Tensor):
            for dim, size in enumerate(fake.shape):
                if isinstance(size, torch.SymInt):
                    key = id(size.node.shape_env), size.node.expr
                    self._known.setdefault(key, functools.partial(lambda dim: value.shape[dim], dim))

    def size(self, size: int | torch.SymInt) -> hlo.Size:
        return size if isinstance(size, int) else self._evaluate(id(size.node.shape_env), size.node.expr)

    def _evaluate(self, scope: int, expression: Any) -> hlo.Size:
        if expression.is_Integer:
            return int(expression)
        if (scope, expression) in self._known:
            return self._known[scope, expression]()
        operation = _OPERATIONS.get(type(expression).__name__)
        if operation is None:
            raise BridgeError(
                "the shape of this result depends on the data" if expression.is_Symbol else f"a size is {expression}",
                fix=KEEP_SHAPES_FIXED,
            )
        return functools.reduce(
            operation, (hlo.as_tensor(self._evaluate(scope, a), torch.int64) for a in expression.args)
        )

    def spec(self, fake: Any) -> Any:
        """The `hlo.Spec` of a fake value, or a list of them."""
        if isinstance(fake, torch.Tensor):
            return hlo.Spec(tuple(map(self.size, fake.shape)), fake.dtype)
        if isinstance(fake, list | tuple):
            return [self.spec(part) for part in fake]
        dtype = number_dtype(fake)
        return hlo.Spec((), dtype) if dtype else None


def known_number(fake: Any) -> Any:
    """The Python value of a symbolic number that turned out constant; None for anything else."""
    if not isinstance(fake, SYMBOLIC):
        return fake if isinstance(fake, bool | int | float) else None
    if fake.node.expr.free_symbols:
        return None
    return fake.node.pytype(fake.node.expr)
