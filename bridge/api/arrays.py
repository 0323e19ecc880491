"""NumPy arrays among a call's arguments, as tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from bridge.adapters.torch import pytree
from bridge.adapters.torch_state import is_unchanged
from bridge.errors import BridgeError

_ARRAYS = {np.ndarray, np.memmap}
"""Other subclasses, such as a masked array, mean more than their elements."""


def has_arrays(leaves: Iterable[Any]) -> bool:
    return not _ARRAYS.isdisjoint(map(type, leaves))


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    """On the array's own memory, if a tensor can describe that."""
    has_odd_strides = any(stride < 0 or stride % max(array.itemsize, 1) for stride in array.strides)
    if has_odd_strides or not (array.flags.writeable and array.flags.aligned and array.dtype.isnative):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_numpy(array)
    except TypeError:
        raise BridgeError(
            f"an argument is an array of {array.dtype}", fix="convert it to numbers with .astype"
        ) from None


def with_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The arguments with a tensor for each array."""
    return call_on_tensors(lambda given, named: (given, named), (args, kwargs), {})


def call_on_tensors(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call `function` with a tensor for each array. What it writes to one of those reaches the array."""
    pairs: dict[int, tuple[np.ndarray, torch.Tensor]] = {}

    def converted(value: Any) -> Any:
        if type(value) in _ARRAYS:
            return (pairs.get(id(value)) or pairs.setdefault(id(value), (value, _as_tensor(value))))[1]
        # The program may change a list that it is given, so one without arrays stays the same object.
        is_nested = not isinstance(value, torch.Tensor) and has_arrays(pytree.tree_leaves(value))
        return pytree.tree_map(converted, value, is_leaf=lambda part: part is not value) if is_nested else value

    with torch.inference_mode(False):  # Its tensors do not count their changes.
        args, kwargs = list(map(converted, args)), {name: converted(value) for name, value in kwargs.items()}
    result = function(*args, **kwargs)
    for array, tensor in pairs.values():
        if not is_unchanged(tensor):
            if not array.flags.writeable:
                raise BridgeError("the program changes an argument that is a read-only array", fix="pass its .copy()")
            array[...] = tensor.detach().numpy()
    return result
