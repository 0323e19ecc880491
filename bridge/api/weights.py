"""A program's weights outside Python: as constants in its IR, or in a safetensors file beside it."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import safetensors
import torch
from torch_mlir import ir

from bridge import hlo
from bridge.errors import BridgeError, summary
from bridge.ir.walk import main_function
from bridge.lowering import signature
from bridge.runtime.executable import parameters_of
from bridge.saving import tensors
from bridge.support.files import replacing

FILE = "bridge.weights_file"  # On the module: the file's name, in the folder of the IR.
STAMP = "bridge.weights_id"  # On the module, and in the file's metadata: a digest of the weights as they were written.
_PRODUCER = "hlo-bridge"
_HEAD_BYTES = 1 << 20  # A module's attributes are at the start of its text.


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
            return (file.metadata() or {}).get("producer") == _PRODUCER
    except (OSError, safetensors.SafetensorError):
        return False


def _names_file(text: Path, weights: Path) -> bool:
    """Whether `text` holds IR whose weights are in the file `weights`."""
    with contextlib.suppress(OSError), open(text, "rb") as file:
        head = file.read(_HEAD_BYTES)
        if head.startswith(b"ML\xefR"):  # Bytecode has its strings last.
            return os.fsencode(weights.name) + b"\0" in head + file.read()
        return f"{FILE} = {ir.StringAttr.get(weights.name)}".encode() in head
    return False


def weights_files(path: Path) -> tuple[Path, Path]:
    """Where the weights of the IR in `path` go: the usual name, and the one for when other IR has taken that."""
    return path.with_suffix(".safetensors"), path.with_suffix(f"{path.suffix or '.mlir'}.safetensors")


def _choose_file(path: Path) -> Path:
    if (path.exists() and not path.is_file()) or path.suffix == ".safetensors":
        raise BridgeError(f"the weights cannot go beside {path}", fix="name a .mlir file, or put the weights inline")
    usual, own = weights_files(path)
    siblings = {path.with_suffix(""), *path.parent.glob(f"{glob.escape(path.stem)}.*")} - {path}
    rivals = (other for other in siblings if other.is_file() and weights_files(other)[0] == usual)
    chosen = own if any(_names_file(other, usual) for other in rivals) else usual
    if chosen.exists() and not _is_ours(chosen):
        cause = f"the weights would replace {chosen}, which hlo-bridge did not write"
        raise BridgeError(cause, fix="give the IR another name, or remove that file")
    return chosen


def write_with_weights(
    path: Path, module: ir.Operation, weights: Mapping[str, torch.Tensor], serialize: Callable[[ir.Operation], bytes]
) -> None:
    """Write a module to `path`, and its weights to a safetensors file beside it, with one stamp on both."""
    tensors.require_storable(weights, parameters_of(module))
    beside, digest = _choose_file(path), hashlib.sha256()
    for piece in tensors.serialize(weights):
        digest.update(piece)
    stamp, module = digest.hexdigest()[:32], module.clone(ip=False).operation
    module.attributes[FILE], module.attributes[STAMP] = ir.StringAttr.get(beside.name), ir.StringAttr.get(stamp)
    # Neither file is replaced until both are written.
    with replacing(path) as text:
        text.write(serialize(module))
        text.flush()
        with replacing(beside) as file:
            file.writelines(tensors.serialize(weights, {"producer": _PRODUCER, STAMP: stamp}))


def _pop_text(module: ir.Operation, name: str) -> str | None:
    if name not in module.attributes:
        return None
    text = str(getattr(module.attributes[name], "value", ""))
    del module.attributes[name]
    return text


def read_weights(module: ir.Operation, folder: Path) -> dict[str, torch.Tensor]:
    """The weights in the file that a module names, in the order of `main`'s arguments. Nothing if it names none."""
    name, stamp = _pop_text(module, FILE), _pop_text(module, STAMP)
    if name is None:
        return {}
    path = folder / Path(name).name
    fix = "keep the file that was exported with the IR beside it, or export the program again"
    if not path.is_file():
        raise BridgeError(f"the program's weights are in {path}, which is missing", fix=fix)
    pairs = list(zip(parameters_of(module), signature.roles(main_function(module))[0], strict=False))
    if (is_weight := [parameter.is_weight for parameter, _ in pairs]) != sorted(is_weight):
        raise BridgeError("main has an input after a weight", fix="put the weights after the inputs")
    wanted = {str(getattr(roles[signature.WEIGHT], "value", "")): p for p, roles in pairs if p.is_weight}
    try:
        with safetensors.safe_open(path, "pt") as file:
            if stamp and (file.metadata() or {}).get(STAMP, stamp) != stamp:
                fix = f"export the program again, or remove {STAMP} from the IR to run it with these weights"
                raise BridgeError(f"{path} and the IR come from different exports", fix=fix)
            return tensors.take_weights({key: file.get_tensor(key) for key in wanted.keys() & file.keys()}, wanted)
    except (OSError, safetensors.SafetensorError) as error:
        raise BridgeError(f"{path} is truncated or not a safetensors file ({summary(error)})", fix=fix) from None
    except LookupError as error:
        raise BridgeError(f"{path} has {error}", fix=fix) from None
