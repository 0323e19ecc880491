"""PyTorch itself, in eager mode or with Inductor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from scripts.bench.workloads import Call, Model, TinyCall, Workload


def compiled_by(compile: Callable[[Any], Any], workload: Workload) -> Call | None:
    if isinstance(workload, TinyCall):
        tiny, x = compile(lambda x: x.sin() + 1), torch.arange(4.0)
        return lambda: tiny(x).tolist()
    if not isinstance(workload, Model):
        return None
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(workload.name).eval()
    logits = compile(lambda tokens: model(tokens, use_cache=False).logits)
    tokens = torch.arange(workload.tokens)[None] * 37
    return torch.no_grad()(lambda: [logits(tokens)[0, -1].abs().mean().item()])


def prepare(workload: Workload, variant: str) -> Call | None:
    if variant == "eager":
        return compiled_by(lambda same: same, workload) if isinstance(workload, Model) else None
    return compiled_by(torch.compile, workload)
