"""PyTorch itself, in eager mode or with Inductor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from scripts.bench.workloads import Call, Model, NewProcess, TinyCall, Transformer, Workload

_IMPORTS = """
import torch, torch._dynamo
angle = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
print(angle.cos().item(), torch.autograd.grad(angle.cos(), angle)[0].item())
"""


def _first_step(compile: Callable[[Any], Any], workload: Transformer) -> Call:
    import transformers

    compile(torch.cos)(torch.ones(2, requires_grad=True)).sum().backward()
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=workload.layers, n_embd=workload.width, n_head=4, vocab_size=1000, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.arange(workload.tokens)[None] * 13
    loss_of = compile(lambda tokens: model(tokens, use_cache=False).logits.logsumexp(-1).mean())

    def call() -> list[float]:
        loss = loss_of(tokens)
        return [loss.item(), torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters()))).item()]

    return call


def compiled_by(compile: Callable[[Any], Any], workload: Workload) -> Call | None:
    if isinstance(workload, Transformer):
        return _first_step(compile, workload)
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
    if variant == "eager" and isinstance(workload, NewProcess):
        return workload.running(_IMPORTS)
    if variant == "eager":
        return compiled_by(lambda same: same, workload) if isinstance(workload, Model) else None
    return compiled_by(torch.compile, workload)
