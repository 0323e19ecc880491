"""How torch.export marks the start and the end of `vmap`, autocast and the grad modes."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

import torch
from torch import fx
from torch._functorch import predispatch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from bridge.support.patching import replacing_attribute

VMAP_MARKS = (predispatch._vmap_increment_nesting, predispatch._vmap_decrement_nesting)
DIFFERENTIATING_MARKS = (predispatch._unwrap_for_grad, predispatch._jvp_increment_nesting)
"""What `torch.func.grad`, `jvp` and their kin call."""


def mode_switch(target: object) -> str | None:
    """What a node of an exported graph does, if it starts or ends vmap, autocast or a grad mode."""
    from torch._higher_order_ops.wrap import wrap_with_autocast

    switches = (
        (predispatch.lazy_load_decompositions, "nothing"),
        (predispatch._vmap_increment_nesting, "enter vmap"),
        (predispatch._vmap_decrement_nesting, "exit vmap"),
        (torch.amp._enter_autocast, "enter autocast"),
        (torch.amp._exit_autocast, "exit autocast"),
        (wrap_with_autocast, "with autocast"),
        (torch._C._set_grad_enabled, "grad"),
    )
    return next((name for function, name in switches if target is function), None)


def leaving_grad_switches() -> contextlib.AbstractContextManager[Any]:
    """A context in which export does not outline what runs under `no_grad`. It fails on a region inside a region."""
    name = "replace_set_grad_with_hop_pass"
    return replacing_attribute(importlib.import_module(f"torch._export.passes.{name}"), name, lambda *same: same)


class UnrecordedVmap(torch.overrides.TorchFunctionMode):
    """torch.export notes the steps of `vmap` in a function mode, which stays on when its tracing is off."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or getattr(func, "__module__", "") != predispatch.__name__:
            return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            return func(*args, **(kwargs or {}))


def annotate_vmap_markers() -> None:
    """Give the markers of `vmap` in the regions traced so far the example value that export's verifier demands."""
    regions = (module for module in get_proxy_mode().tracer.root.modules() if isinstance(module, fx.GraphModule))  # type: ignore[union-attr]
    for node in (node for region in regions for node in region.graph.nodes if node.target in VMAP_MARKS):
        node.meta.setdefault("val", None)
