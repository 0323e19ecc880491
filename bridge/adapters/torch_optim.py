"""The private parts of `torch.optim` that a captured training step needs."""

from __future__ import annotations

import inspect
import sys
from types import ModuleType

import torch

COUNT_READER, STACKER = "_get_value", "_stack_if_compiling"
"""The functions by which an optimizer reads its count of steps, and gathers numbers that it computes from that."""


def optimizer_modules_with(name: str) -> list[ModuleType]:
    """The modules of `torch.optim` that have imported this name."""
    modules = (module for key, module in list(sys.modules.items()) if key.startswith("torch.optim."))
    return [module for module in modules if name in vars(module)]


def initialize_state(optimizer: torch.optim.Optimizer) -> None:
    """Give the parameters the state that the first step would start by making, if it is one of PyTorch's optimizers."""
    initialize = getattr(optimizer, "_init_group", None)
    if not getattr(initialize, "__module__", "").startswith("torch.optim."):
        return
    for group in optimizer.param_groups:
        new = [p for p in group["params"] if p.requires_grad and not optimizer.state.get(p)]
        if isinstance(optimizer, torch.optim.SGD):
            # It starts from the first gradient, which is what a step from zero gives unless that is dampened.
            for p in new if group["momentum"] and not group["dampening"] else ():
                optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)
            continue
        twins = {p: torch.zeros_like(p) for p in new}
        for twin in twins.values():
            twin.grad = torch.zeros_like(twin)
        lists = len(inspect.signature(initialize).parameters) - 1  # type: ignore[arg-type]
        initialize({**group, "params": list(twins.values())}, *([] for _ in range(lists)))  # type: ignore[misc]
        optimizer.state.update({p: optimizer.state.pop(twin) for p, twin in twins.items() if twin in optimizer.state})
