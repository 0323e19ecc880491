"""Count the ops that each exporter gives for a transformer block, and time the exports."""

from __future__ import annotations

import re
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import bridge

DYNAMIC = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}]
RUNS = 5


class Block(nn.Module):
    """A decoder's block, with norms first, causal attention and GELU."""

    def __init__(self, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.first_norm, self.second_norm = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        parts = self.qkv(self.first_norm(x)).chunk(3, -1)
        q, k, v = (part.view(batch, length, self.heads, width // self.heads).transpose(1, 2) for part in parts)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(self.second_norm(x))


def _ours(stage: str, **form: Any) -> Callable[[nn.Module, torch.Tensor, Any], str]:
    return lambda model, x, shapes: bridge.export(model, (x,), dynamic_shapes=shapes).mlir(
        stage, inline_weights=True, **form
    )


def _torch_mlir(output_type: str) -> Callable[[nn.Module, torch.Tensor, Any], str]:
    from torch_mlir import fx

    return lambda model, x, shapes: str(fx.export_and_import(model, x, dynamic_shapes=shapes, output_type=output_type))


def _cell(export: Callable[[nn.Module, torch.Tensor, Any], str], shapes: Any) -> str:
    times = []
    for run in range(RUNS + 1):
        model, x = Block().eval(), torch.randn(3 + run, 11 + run, 64)  # New sizes, so that no trace is cached.
        start = time.perf_counter()
        text = export(model, x, shapes)
        times.append(time.perf_counter() - start)
    count = len(re.findall(r'^\s*(?:%[^=]+ = )?"?(?:\w+\.)+\w+', text, re.MULTILINE))
    return f"{count} | {statistics.median(times[1:]):.2f}"


def main() -> None:
    """Print the table of docs/interop.md."""
    warnings.simplefilter("ignore", FutureWarning)  # torch-mlir uses what PyTorch has deprecated.
    rows = {
        "`stablehlo`": _ours("stablehlo"),
        "`stablehlo`, `workarounds=False`": _ours("stablehlo", workarounds=False),
        "torch-mlir, StableHLO": _torch_mlir("stablehlo"),
        "`linalg`": _ours("linalg"),
        "torch-mlir, Linalg": _torch_mlir("linalg-on-tensors"),
    }
    print("| | ops, fixed sizes | export, s | ops, dynamic sizes | export, s |\n|---|--:|--:|--:|--:|")
    for name, export in rows.items():
        print(f"| {name} | {_cell(export, None)} | {_cell(export, DYNAMIC)} |", flush=True)


if __name__ == "__main__":
    main()
