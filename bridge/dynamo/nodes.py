"""Reading Dynamo's graphs, whose nodes call torch's Python functions and methods."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable
from typing import Any

from torch import fx

from bridge.errors import FallbackWarning, user_line
from bridge.graph.nodes import line_of

_warned: dict[str, dict[Any, Any]] = {}


def fake_of(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, fx.Node) else node


def region_of(node: Any) -> fx.GraphModule | None:
    if not isinstance(node, fx.Node) or node.op != "get_attr":
        return None
    held = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return held if isinstance(held, fx.GraphModule) else None


def higher_order_name(node: fx.Node) -> str | None:
    target: Any = node.target
    return target.name() if getattr(target, "namespace", None) == "higher_order" else None


def op_name(node: fx.Node) -> str:
    is_op = hasattr(node.target, "overloadpacket")
    return str(node.target) if is_op else getattr(node.target, "__name__", str(node.target))


def warn_of_fallback(message: str, nodes: Iterable[fx.Node]) -> None:
    """Once for each line, by Python's usual filter."""
    file, line = next(filter(None, map(line_of, nodes)), None) or user_line() or (__file__, 0)
    warnings.warn_explicit(message, FallbackWarning, file, line, registry=_warned.setdefault(file, {}))
