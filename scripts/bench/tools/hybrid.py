"""The classical half of the classifier, for every tool that trains in PyTorch."""

from __future__ import annotations

from collections.abc import Callable

import torch

from scripts.bench.workloads import Call, Classifier

Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def training_step(
    workload: Classifier, layer: Layer, compile: Callable[..., Callable[..., torch.Tensor]] = lambda f: f
) -> Call:
    data = {name: torch.from_numpy(array) for name, array in workload.data().items()}
    x, labels = data.pop("x"), data.pop("labels")
    weights = [tensor.requires_grad_() for tensor in data.values()]

    def loss_of(x: torch.Tensor, labels: torch.Tensor, *given: torch.Tensor) -> torch.Tensor:
        first, angles, last, first_bias, last_bias = given
        z = layer(torch.nn.functional.linear(x, first, first_bias).tanh(), angles)
        return torch.nn.functional.cross_entropy(torch.nn.functional.linear(z, last, last_bias), labels)

    compiled = compile(loss_of)

    def call() -> list[float]:
        loss = compiled(x, labels, *weights)
        return [loss.item(), torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights)]).norm().item()]

    return call
