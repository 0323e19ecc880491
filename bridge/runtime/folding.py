"""Computing one op of a program at compile time, on XLA, so that it gives what a run would."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import cachetools
import numpy as np
import torch
from torch_mlir import ir

from bridge.ir.dtypes import NOT_IN_NUMPY, to_numpy, torch_dtype
from bridge.ir.walk import walk
from bridge.runtime.mailbox import CpuExecutable

_MAX_EXECUTABLES = 512


@cachetools.cached(cachetools.LRUCache(_MAX_EXECUTABLES), key=str)
def _compiled(module: ir.Module) -> CpuExecutable:
    return CpuExecutable(module.operation)


def _outlined(op: ir.Operation, inputs: Sequence[ir.Value]) -> ir.Module:
    """A module whose `main` is a copy of `op`, and takes `inputs`."""
    module, types = ir.Module.create(), [value.type for value in inputs]
    kind = ir.TypeAttr.get(ir.FunctionType.get(types, list(op.results.types)))
    attributes = {"sym_name": ir.StringAttr.get("main"), "function_type": kind}
    main = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
    block = main.regions[0].blocks.append(*types, arg_locs=[op.location] * len(types))
    arguments = dict(zip(inputs, block.arguments, strict=True))
    with ir.InsertionPoint(block):
        copy = op.clone().operation
        for inner in (copy, *walk(copy)):
            for position, value in enumerate(inner.operands):
                inner.operands[position] = arguments.get(value, value)
        ir.Operation.create("func.return", operands=list(copy.results))
    return module


def _tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    if array.dtype == object or dtype in NOT_IN_NUMPY:  # PyTorch takes neither from NumPy.
        return torch.tensor(array.tolist(), dtype=dtype).reshape(array.shape)
    return torch.from_numpy(np.array(array, order="C")).to(dtype)


def evaluate(op: ir.Operation, inputs: Mapping[ir.Value, np.ndarray]) -> list[np.ndarray]:
    """Compute now the results of a StableHLO op with static types, given every value that it uses from outside."""
    tensors = [_tensor(array, torch_dtype(value.type.element_type)) for value, array in inputs.items()]
    return [to_numpy(result) for result in _compiled(_outlined(op, list(inputs)))(tensors)]
