"""Running Dynamo's graph for capture, so that each op has the user's own source line."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from bridge.backends.placement import capturing_on_host
from bridge.capture.modes.recording import recording
from bridge.dynamo.nodes import higher_order_name, region_of
from bridge.errors import SourceLine
from bridge.graph.nodes import line_of
from bridge.graph.regions import region_ops

_CALL = compile("lambda function, args, kwargs: function(*args, **kwargs)", "", "eval").co_consts[0]


@functools.lru_cache(4096)
def _caller_at(where: SourceLine | None) -> Callable[..., Any]:
    """Capture and tracebacks take the line from the running frames, so this makes a frame on that line."""
    file, line = where or (__file__, 1)
    return types.FunctionType(_CALL.replace(co_filename=file, co_firstlineno=line, co_name="forward"), {})


class _Replay(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, graph: fx.Graph | None = None) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call"):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        name = higher_order_name(node)
        if name == "tag_activation_checkpoint":  # It saves memory, and changes no value.
            return replay(args[0], args[1:])
        if name == "autograd_function_apply":  # Only those that need no gradient come here.
            with torch.no_grad():
                return replay(args[0], args[2:])[0]
        if str(node.target) == "prims.fma.default":  # Inductor's own op, which Dynamo writes for addcmul_.
            return _caller_at(line_of(node))(lambda a, b, c: a * b + c, args, kwargs)
        if node.target in region_ops:
            args = tuple(_region(x) if region_of(given) else x for given, x in zip(node.args, args, strict=True))
        return _caller_at(line_of(node))(getattr(self, node.op), (node.target, args, kwargs), {})


def _region(module: fx.GraphModule) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        with capturing_on_host(()), recording():
            return replay(module, inputs)

    return run


def replay(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    return _Replay(module).run(*inputs)


def replay_for(module: fx.GraphModule, inputs: Mapping[fx.Node, Any], wanted: Sequence[fx.Node]) -> list[Any]:
    """The values of any nodes, from those of the placeholders that are used."""
    interpreter = _Replay(module)
    interpreter.env = dict(inputs)
    for node in module.graph.nodes:
        if node.op not in ("placeholder", "output"):
            interpreter.env[node] = interpreter.run_node(node)
    return [interpreter.env[node] for node in wanted]
