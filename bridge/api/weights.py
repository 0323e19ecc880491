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
from bridge.ir.text import print_module
from bridge.ir.walk import main_function
from bridge.lowering import signature
from bridge.runtime.executable import parameters_of
from bridge.saving import tensors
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


def inline_arguments(module: ir.Operation, names: Sequence[str], inputs: Sequence[torch.Tensor]) -> None:
    """Turn all of `main`'s arguments but the seed into constants."""
    main = main_function(module)
    arguments, results = signature.roles(main)
    values = {f"{name} (argument {k})": tensor for k, (name, tensor) in enumerate(zip(names, inputs, strict=True))}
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
    write_atomically(path, tensors.serialize(weights, [torch.complex128], _OURS))


def write_with_weights(
    path: Path, module: ir.Operation, weights: Mapping[str, torch.Tensor], *, locations: bool, elide: int | None
) -> None:
    """Write a module's text to `path`, and its weights to a safetensors file beside it, which the text names."""
    beside = path.with_suffix(".safetensors")
    if beside == path or (path.exists() and not path.is_file()):
        raise BridgeError(f"the weights cannot go beside {path}", fix="name a .mlir file, or put the weights inline")
    module = module.clone(ip=False).operation
    module.attributes[FILE] = ir.StringAttr.get(beside.name)
    text = print_module(module, locations=locations, elide=elide)
    write_weights(beside, weights)
    write_atomically(path, text)


def read_weights(module: ir.Operation, folder: Path) -> dict[str, torch.Tensor]:
    """The weights in the file that a module names, in the order of `main`'s arguments. Nothing if it names none."""
    if FILE not in module.attributes:
        return {}
    path = folder / Path(str(getattr(module.attributes[FILE], "value", ""))).name
    del module.attributes[FILE]
    fix = "keep the file that was exported with the IR beside it, or export the program again"
    if not path.is_file():
        raise BridgeError(f"the program's weights are in {path}, which is missing", fix=fix)
    pairs = list(zip(parameters_of(module), signature.roles(main_function(module))[0], strict=False))
    if (is_weight := [parameter.is_weight for parameter, _ in pairs]) != sorted(is_weight):
        raise BridgeError("main has an input after a weight", fix="put the weights after the inputs")
    wanted = {str(getattr(roles[signature.WEIGHT], "value", "")): p for p, roles in pairs if p.is_weight}
    try:
        return tensors.take_weights(safetensors.torch.load_file(path), wanted)
    except (OSError, safetensors.SafetensorError) as error:
        raise BridgeError(f"{path} is truncated or not a safetensors file ({summary(error)})", fix=fix) from None
    except LookupError as error:
        raise BridgeError(f"{path} has {error}", fix=fix) from None
