"""The private parts of Dynamo and Inductor: finding a backend, and asking why a graph exists."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch._dynamo
import torch._dynamo.utils
import torch._functorch.config
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._dynamo.symbolic_convert import InstructionTranslator

set_grad_enabled = torch._C._set_grad_enabled
RESUMED = "torch_dynamo_resume_in_"


def backend_names() -> list[str]:
    return torch._dynamo.list_backends(exclude_tags=())


def lookup_backend(name: Any) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


def frame_being_compiled() -> types.CodeType | None:
    try:
        return InstructionTranslator.current_tx().f_code
    except AttributeError:  # The backend was called by hand.
        return None


def recompile_reason() -> str | None:
    """The guard that failed, if the frame being compiled has been compiled before."""
    context = torch._dynamo.utils.get_metrics_context()
    return context._metrics.get("recompile_reason") if context.in_progress() else None


def graph_breaks() -> list[Any]:
    """Every break so far, with its `reason` and `user_stack`; also those that left no graph."""
    return list(torch._dynamo.utils.graph_break_reasons)


def inductor_showing_graphs(
    module: torch.fx.GraphModule, inputs: Any, settings: Mapping[str, Any], show: Callable[[Any], object]
) -> Any:
    """Compile as the `inductor` backend does, and `show` it each graph that it gets after decomposition."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def inner(decomposed: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        show(decomposed)
        return compile_fx_inner(decomposed, *args, **kwargs)

    options = torch._TorchCompileInductorWrapper(settings.get("mode"), settings.get("options"), None).config
    with torch._functorch.config.patch(enable_autograd_cache=False):  # A hit would skip the decomposition.
        return compile_fx(module, inputs, inner_compile=inner, config_patches=options)


def has_memory(tensor: object) -> bool:
    """False for the wrappers of `vmap` and its kin, and for what is no tensor."""
    return (
        isinstance(tensor, torch.Tensor) and torch._C._has_storage(tensor) and not is_functorch_wrapped_tensor(tensor)
    )
