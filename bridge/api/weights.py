"""A program's weights outside Python: as constants in its IR, or in a safetensors file beside it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch_mlir import ir

from bridge import hlo
from bridge.errors import BridgeError, summary
from bridge.ir.walk import main_function
from bridge.lowering import signature
from bridge.ops.verifier import tensor_of
from bridge.support.files import write_atomically

FILE = "bridge.weights_file"  # On the module: the file's name, in the folder of the IR.
_OURS = {"producer": "hlo-bridge"}


def inline_weights(module: ir.Operation, weights: Mapping[str, torch.Tensor]) -> None:
    """Turn the weights among `main`'s arguments into constants."""
    main = main_function(module)
    block, (arguments, results) = signature.body(main), signature.roles(main)
    written = {roles[signature.WRITES].value for roles in results if signature.WRITES in roles}
    for position in reversed(range(len(arguments))):
        if signature.WEIGHT not in arguments[position]:
            continue
        name = arguments.pop(position)[signature.WEIGHT].value
        if name not in weights:
            raise BridgeError(f"the program has no value for its weight {name}", fix="export it from Python again")
        if position in written:
            cause = f"the program changes {name}, so that cannot be a constant"
            raise BridgeError(cause, fix="put the weights in a file, or export the model after .eval()")
        with ir.InsertionPoint.at_block_begin(block), main.location:
            block.arguments[position].replace_all_uses_with(hlo.constant(weights[name]).value)
        block.erase_argument(position)
    if "arg_attrs" in main.attributes:
        del main.attributes["arg_attrs"]
    signature.declare(main, arguments, results)


def inline_arguments(module: ir.Operation, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> None:
    """Turn all of `main`'s arguments but the seed into constants."""
    main = main_function(module)
    arguments, results = signature.roles(main)
    values = {f"{name} (argument {k})": tensor for k, (name, tensor) in enumerate(zip(names, tensors, strict=True))}
    arguments[: len(values)] = [{signature.WEIGHT: name} for name in values]
    signature.declare(main, arguments, results)
    inline_weights(module, values)


def _is_ours(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() == _OURS
    except (OSError, safetensors.SafetensorError):
        return False


def write_weights(path: Path, weights: Mapping[str, torch.Tensor]) -> None:
    if path.exists() and not _is_ours(path):
        cause = f"the weights would replace {path}, which hlo-bridge did not write"
        raise BridgeError(cause, fix="give the IR another name, or remove that file")
    # The format has no complex128, and refuses tensors that share memory.
    copies = {
        name: w.detach().resolve_conj().clone(memory_format=torch.contiguous_format) for name, w in weights.items()
    }
    stored = {name: torch.view_as_real(w) if w.dtype is torch.complex128 else w for name, w in copies.items()}
    write_atomically(path, safetensors.torch.save(stored, _OURS))


def read_weights(module: ir.Operation, folder: Path) -> dict[str, torch.Tensor]:
    """The weights in the file that a module names, in the order of `main`'s arguments. Nothing if it names none."""
    if FILE not in module.attributes:
        return {}
    path = folder / Path(str(getattr(module.attributes[FILE], "value", ""))).name
    del module.attributes[FILE]
    fix = "keep the file that was exported with the IR beside it, or export the program again"
    if not path.is_file():
        raise BridgeError(f"the program's weights are in {path}, which is missing", fix=fix)
    try:
        stored = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise BridgeError(f"{path} is truncated or not a safetensors file ({summary(error)})", fix=fix) from None
    main = main_function(module)
    weights = {}
    for argument, roles in zip(signature.body(main).arguments, signature.roles(main)[0], strict=True):
        if signature.WEIGHT in roles:
            name, (shape, dtype) = str(getattr(roles[signature.WEIGHT], "value", "")), tensor_of(argument.type)
            is_paired = dtype is torch.complex128
            wanted = ([*shape, 2], torch.float64) if is_paired else (shape, dtype)
            if name not in stored or (list(stored[name].shape), stored[name].dtype) != wanted:
                raise BridgeError(f"{path} has no weight {name} of type {argument.type}", fix=fix)
            copy = stored[name].clone()  # The file may be replaced while the program lives.
            weights[name] = torch.view_as_complex(copy) if is_paired else copy
        elif weights and signature.SEED not in roles:
            raise BridgeError("main has an input after a weight", fix="put the weights after the inputs")
    return weights
