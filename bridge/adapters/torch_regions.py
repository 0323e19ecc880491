"""New higher-order ops, and tracing a call of one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._higher_order_ops.utils import reenter_make_fx, unique_graph_id
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, track_tensor_tree


class RegionOperator(HigherOrderOperator):
    """`torch.ops.higher_order.<name>` for a `RegionOp`, whose `parse` sorts its arguments into groups."""

    def __init__(self, name: str, parse: Callable[[Sequence[Any]], Any]) -> None:
        super().__init__(name)
        self.parse = parse
        self.py_impl(ProxyTorchDispatchMode)(self._trace)
        self.py_impl(FakeTensorMode)(self._fake)
        for key in (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeExplicitAutograd):
            self.py_impl(key)(self._evaluate)

    def __call__(self, *args: Any) -> Any:
        return super().__call__(*args)

    def _evaluate(self, *args: Any) -> tuple[Any, ...]:
        call = self.parse(args)
        return tuple(call.op.evaluate(call))

    def _fake(self, mode: FakeTensorMode, *args: Any) -> tuple[Any, ...]:
        call = self.parse(args)
        with mode, mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext():
            return tuple(result.clone() for result in (call.carries if call.op.has_carries else call.run(0)))

    def _trace(self, mode: ProxyTorchDispatchMode, *args: Any) -> Any:
        call, graphs = self.parse(args), []
        tracer: Any = mode.tracer
        for region in call.regions:
            graphs.append(reenter_make_fx(region)(*call.inputs))
            tracer.root.register_module(unique_graph_id(mode, prefix=f"{call.op.name}_graph")[1], graphs[-1])
        args = call._replace(regions=graphs).args
        proxy = tracer.create_proxy("call_function", self, pytree.tree_map(tracer.unwrap_proxy, args), {})
        return track_tensor_tree(self(*args), proxy, constant=None, tracer=tracer)
