"""Running a graph op by op, with a backend's table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import OpOverload
from bridge.backends.interface import Backend
from bridge.backends.reduction import DRAWS, ON_HOST, Spec, spec_of
from bridge.errors import BridgeError, bridge_error_like, summary
from bridge.graph.nodes import bound_inputs, example, interpret, outputs, subgraph
from bridge.graph.regions import RegionCall, region_ops
from bridge.ir.dtypes import describe
from bridge.ops.effects import new_seed

aten = torch.ops.aten


def _freeing(graph: fx.Graph, values: dict[fx.Node, Any]) -> Iterator[fx.Node]:
    """Yields the nodes to run, and drops each value from `values` once its last user has run."""
    readers = {node: len(node.users) for node in graph.nodes}
    for node in (node for node in graph.nodes if node.op not in ("placeholder", "output")):
        yield node
        for source in node.all_input_nodes:
            readers[source] -= 1
            if not readers[source]:
                del values[source]


class Interpreter:
    """Runs one call. Regions, checks, numbers and random draws are handled here, so no table needs them."""

    def __init__(self, backend: Backend, seed: torch.Tensor | None) -> None:
        self._backend = backend
        self._state = None if seed is None else int(seed)

    def run(self, graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
        """The results of `graph`, as the backend's arrays."""
        values = bound_inputs(graph, inputs)
        interpret(_freeing(graph, values), values, lambda node: self._visit(node, values))
        return list(fx.map_arg(outputs(graph), values.__getitem__))

    def _visit(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if node.op == "get_attr":
            return subgraph(node) or self._backend.to_array(example(node).detach().clone())
        try:
            return self._step(node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
        except BridgeError as error:
            raise error.at(node.meta.get("line")) from error.__cause__
        except Exception as error:
            cause = f"{node.target} failed on the backend {self._backend.name}: {summary(error)}"
            failure = bridge_error_like(type(error) if type(error).__module__ == "builtins" else RuntimeError)
            fix = "if the program runs in eager PyTorch on these inputs, correct the primitive"
            raise failure(cause, fix=fix).at(node.meta.get("line")) from error

    def _step(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op: Any = node.target
        backend, out = self._backend, spec_of(node.meta.get("val"))
        if op in region_ops:
            return self._region_op(region_ops[op].parse(args))
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        if op in DRAWS:
            return backend.to_array(self._draw(op, out, args))
        if op is torch.ops.bridge.random_state.default:
            return backend.to_array(torch.tensor(self._random_state(), device="cpu"))
        if op is torch.ops.bridge.set_random_state.default:
            self._state = int(backend.to_tensor(args[0]))
            return None
        if op is aten._assert_tensor_metadata.default:
            return None  # Capture has checked it.
        if op in ON_HOST or op.namespace == "bridge":
            pairs = zip(args, example(node.args), strict=True)
            result = op(*(backend.to_tensor(x) if isinstance(f, torch.Tensor) else x for x, f in pairs), **kwargs)
            return backend.to_array(result) if isinstance(result, torch.Tensor) else result
        result = (backend.primitives or {})[op](out, *args, **kwargs)
        self._check(op, out, result)
        return result

    def _region_op(self, call: RegionCall) -> list[Any]:
        """The op's record reads its operands and the results of its tests, so those come to the host."""
        regions = [lambda *inputs, graph=graph: self.run(graph, inputs) for graph in call.regions]
        tests = [lambda *inputs, test=test: self._on_host(test(*inputs)) for test in regions[: call.op.tests]]
        call = call._replace(operands=self._on_host(call.operands), regions=[*tests, *regions[len(tests) :]])
        return list(call.op.evaluate(call))

    def _on_host(self, values: Sequence[Any]) -> list[Any]:
        return [value if isinstance(value, int | float) else self._backend.to_tensor(value) for value in values]

    def _random_state(self) -> int:
        if self._state is None:
            self._state = int(new_seed())
        return self._state

    def _draw(self, op: OpOverload, out: Spec, args: Any) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self._random_state())
        self._state = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
        blank = torch.empty(out.shape, dtype=out.dtype, device="cpu")
        if op is aten.randint.low:
            return blank.random_(args[0], args[1], generator=generator)
        is_uniform = op in (aten.rand.default, aten.rand_like.default)
        return blank.uniform_(generator=generator) if is_uniform else blank.normal_(generator=generator)

    def _check(self, op: OpOverload, out: Any, result: Any) -> None:
        """Raise if a primitive gave a wrong shape, which the next op would broadcast unseen."""
        if isinstance(out, list):
            for pair in zip(out, result, strict=True):
                self._check(op, *pair)
        elif out is not None and (result is None or tuple(getattr(result, "shape", out.shape)) != out.shape):
            given = "nothing" if result is None else f"the shape {list(result.shape)}"
            cause = f"{op} of the backend {self._backend.name} gives {given}, but the op gives {describe(*out)}"
            raise BridgeError(cause, fix="return an array of out.shape and out.dtype")
