"""Time classical programs on the `cpu` target beside eager PyTorch, and check that their results agree."""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

import bridge

Pair = tuple[Callable[[], Any], Callable[[], Any]]
"""The same work in eager and compiled."""
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds(work: Callable[[], Any], budget: float = 0.2) -> float:
    """The median time of warm calls."""
    for _ in range(3):
        work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _inference(function: Callable[..., Any], *inputs: torch.Tensor) -> Pair:
    compiled = bridge.compile(function)
    return torch.no_grad()(lambda: function(*inputs)), torch.no_grad()(lambda: compiled(*inputs))


def _resnet() -> Pair:
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "num_labels": 1000}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(layer_type="basic", **sizes)).eval()  # type: ignore[arg-type]
    return _inference(lambda x: model(x).logits, torch.randn(1, 3, 224, 224))


def _training(model: nn.Module, x: torch.Tensor, *, is_whole: bool = False) -> Pair:
    """Forward, backward and SGD. Unless it `is_whole`, only the model is compiled."""
    labels = torch.randint(10, (len(x),))

    def stepper(model: nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        def step(x: torch.Tensor) -> torch.Tensor:
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(x), labels)).backward()
            optimizer.step()
            return loss

        return step

    twin = copy.deepcopy(model)
    eager, ours = stepper(model), bridge.compile(stepper(twin)) if is_whole else stepper(bridge.compile(twin))
    return lambda: eager(x), lambda: ours(x)


def _cnn(**how: bool) -> Pair:
    layers = [m for a, b in ((3, 32), (32, 64)) for m in (nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))]
    return _training(nn.Sequential(*layers, nn.Flatten(), nn.Linear(4096, 10)), torch.randn(32, 3, 32, 32), **how)


def _mlp(**how: bool) -> Pair:
    layers = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    return _training(nn.Sequential(*layers), torch.randn(128, 784), **how)


def _decode() -> Pair:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)

    def decoder(compile: Callable[[Any], Any]) -> Callable[[], torch.Tensor]:
        cache, token = transformers.StaticCache(config=model.config, max_cache_len=256), torch.tensor([[42]])
        with torch.no_grad():
            model(token, past_key_values=cache)
        step = compile(lambda token: model(token, past_key_values=cache).logits.float().softmax(-1))
        return torch.no_grad()(lambda: step(token))

    return decoder(lambda step: step), decoder(bridge.compile)


def _cache_write() -> Pair:
    def write(cache: torch.Tensor, position: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
        cache.index_copy_(1, position, row)
        return position + 1

    return _inference(write, torch.zeros(32, 4096, 128), torch.tensor([7]), torch.randn(32, 1, 128))


def _square() -> torch.Tensor:
    return torch.randn(128, 128) + 20 * torch.eye(128)


WORK: dict[str, Callable[[], Pair]] = {
    "ResNet-18, one image": _resnet,
    "a small CNN's training step": _cnn,
    "the same as one program": lambda: _cnn(is_whole=True),
    "an MLP's training step": _mlp,
    "that as one program": lambda: _mlp(is_whole=True),
    "a decode step of SmolLM2-135M in bfloat16": _decode,
    "`eigvalsh`, 128 x 128": lambda: _inference(torch.linalg.eigvalsh, _square()),
    "`svdvals`, 128 x 128": lambda: _inference(torch.linalg.svdvals, _square()),
    "`solve`, 128 x 128": lambda: _inference(torch.linalg.solve, _square(), torch.randn(128, 8)),
    "`topk(50)` of 8 x 49,152": lambda: _inference(lambda x: x.topk(50), torch.randn(8, 49152)),
    "`sort` of 64 x 10,000": lambda: _inference(lambda x: x.sort(stable=True), torch.randn(64, 10000)),
    "depthwise 7 x 7 on 2 x 96 x 56 x 56": lambda: _inference(
        nn.Conv2d(96, 96, 7, padding=3, groups=96), torch.randn(2, 96, 56, 56)
    ),
    "writing one position of 64 MiB": _cache_write,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the rows whose names hold one of these")
    words = parser.parse_args().words or [""]
    transformers.logging.disable_progress_bar()
    print("| work | eager, ms | `cpu`, ms | speed |\n|---|--:|--:|--:|")
    for name, build in WORK.items():
        if any(word in name for word in words):
            torch.manual_seed(0)
            eager, ours = build()
            tolerance = 2e-2 if "bfloat16" in name else 1e-3  # Deep networks add in different orders.
            torch.testing.assert_close(ours(), eager(), atol=tolerance, rtol=tolerance)
            rounds = [(seconds(eager), seconds(ours)) for _ in range(5)]  # In turns, since a machine's speed drifts.
            theirs, own = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {theirs * 1e3:.3g} | {own * 1e3:.3g} | {theirs / own:.2f} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
