"""Computing one op of a program at compile time, on XLA, so that it gives what a run would."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch_mlir import ir

from bridge.ir.dtypes import to_numpy, torch_dtype
from bridge.ir.walk import operand_types
from bridge.runtime.executable import Executable

_MOST_KEPT = 512
_by_text: dict[str, Executable] = {}


def _alone(op: ir.Operation) -> ir.Module:
    module, types = ir.Module.create(), operand_types(op)
    kind = ir.TypeAttr.get(ir.FunctionType.get(types, list(op.results.types)))
    attributes = {"sym_name": ir.StringAttr.get("main"), "function_type": kind}
    main = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
    block = main.regions[0].blocks.append(*types, arg_locs=[op.location] * len(types))
    with ir.InsertionPoint(block):
        copy = op.clone().operation
        for position, argument in enumerate(block.arguments):
            copy.operands[position] = argument
        ir.Operation.create("func.return", operands=list(copy.results))
    return module


def evaluate(op: ir.Operation, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The results of a StableHLO op with static types, whose regions use no value from outside it."""
    module = _alone(op)
    text = str(module)
    if text not in _by_text:
        if len(_by_text) >= _MOST_KEPT:
            _by_text.clear()
        _by_text[text] = Executable(module.operation)
    tensors = [_tensor(x, torch_dtype(kind.element_type)) for x, kind in zip(operands, operand_types(op), strict=True)]
    return [to_numpy(result) for result in _by_text[text](tensors)]


def _tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    # PyTorch takes no NumPy bfloat16.
    return torch.from_numpy(np.array(array, np.float32 if dtype is torch.bfloat16 else None, order="C")).to(dtype)
