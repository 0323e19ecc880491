"""The fused LSTM layer that PyTorch chooses on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.lowering.rules.common import aten, static
from bridge.lowering.table import decomposition


def lstm(tensors: Sequence[Tensor], reverse: bool, has_biases: bool) -> tuple[Tensor, Tensor, Tensor]:
    x, input_weight, state_weight, input_bias, state_bias, hidden, cell = tensors
    (length,) = static(x.shape[:1], "the sequence length of an LSTM")
    inputs = x @ input_weight.T + (input_bias + state_bias if has_biases else 0)
    outputs = {}
    for step in reversed(range(length)) if reverse else range(length):
        admit, keep, candidate, emit = (inputs[step] + hidden @ state_weight.T).chunk(4, -1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        hidden = emit.sigmoid() * cell.tanh()
        outputs[step] = hidden.reshape(x.shape[1], -1)
    return torch.stack([outputs[step] for step in range(length)]), hidden, cell


@decomposition(aten.mkldnn_rnn_layer.default)
def _lstm_layer(*arguments: Any) -> tuple[Tensor, ...]:
    """The last result is the kernel's workspace, which only its own backward op reads."""
    return *lstm(arguments[:7], arguments[7], arguments[12]), arguments[0].new_empty(0, dtype=torch.uint8)
