"""Weights in the safetensors format."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from bridge.errors import BridgeError
from bridge.ir.dtypes import describe, short_name, to_numpy
from bridge.runtime.executable import Parameter

_PIECE_BYTES = 1 << 22
_METADATA = "__metadata__"


def _pieces(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in row-major order. A strided one is copied, but only a piece at a time."""
    if tensor.nbytes <= _PIECE_BYTES:
        yield to_numpy(tensor.detach().cpu()).reshape(-1).view("uint8").data
    else:
        rows = max(_PIECE_BYTES * len(tensor) // tensor.nbytes, 1)
        for part in tensor.detach().split(rows):
            yield from _pieces(part.squeeze(0))


def serialize(
    weights: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None
) -> Iterator[bytes | memoryview]:
    """A safetensors file, piece by piece. It has no complex128, so that is float64 with a last dimension of 2.

    The library's own writer needs all tensors contiguous and unshared at once, and cannot write into an archive.
    """
    names = sorted(weights, key=lambda name: -weights[name].itemsize)  # So that each is aligned.
    offsets = itertools.pairwise(itertools.accumulate((weights[name].nbytes for name in names), initial=0))
    header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    for name, span in zip(names, offsets, strict=True):
        shape, dtype = weights[name].shape, weights[name].dtype
        sizes, dtype = ([*shape, 2], dtype.to_real()) if dtype is torch.complex128 else ([*shape], dtype)
        header[name] = {"dtype": short_name(dtype).upper().removesuffix("FN"), "shape": sizes, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield from _pieces(weights[name])


def require_storable(weights: Mapping[str, torch.Tensor], parameters: Sequence[Parameter]) -> None:
    """Raise unless the weights still fit the last of `parameters`. A module's `.double()` changes them in place."""
    for (name, weight), parameter in zip(reversed([*weights.items()]), reversed(parameters), strict=False):
        if (weight.shape, weight.dtype) != (parameter.shape, parameter.dtype):
            now, then = describe(weight.shape, weight.dtype), describe(parameter.shape, parameter.dtype)
            raise BridgeError(f"the weight {name} is {now}, but was exported as {then}", fix="export the program again")
        if name == _METADATA:
            raise BridgeError(f"safetensors cannot hold a weight named {name}", fix="rename it")


def take_weights(stored: dict[str, torch.Tensor], wanted: Mapping[str, Parameter]) -> dict[str, torch.Tensor]:
    """Move each of `wanted` out of a file's tensors. Raises a `LookupError` that describes one which is not there."""
    weights = {}
    for name, parameter in wanted.items():
        # A copy is aligned as XLA wants it, and stays as it is if the file changes.
        weight = stored.pop(name).clone() if name in stored else None
        shape, dtype = parameter.shape, parameter.dtype
        if weight is not None and dtype.is_complex and (weight.shape, weight.dtype) == ((*shape, 2), dtype.to_real()):
            weight = torch.view_as_complex(weight)
        if weight is None or (weight.shape, weight.dtype) != (shape, dtype):
            raise LookupError(f"no weight {name} of type {describe(shape, dtype)}")
        weights[name] = weight
    return weights
