"""Writing a program to one file, and reading it back."""

from __future__ import annotations

import dataclasses
import importlib.metadata
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch_mlir import ir

from bridge.capture.convention import Convention, ir_name
from bridge.errors import BridgeError, summary
from bridge.ir.passes import run_passes
from bridge.ir.text import print_module
from bridge.ir.walk import main_function, walk
from bridge.lowering import signature
from bridge.lowering.callbacks import is_callback
from bridge.lowering.pipeline import Pipeline
from bridge.lowering.routes import with_classical_lowered
from bridge.ops.dialects import dialects_of, import_installed, is_registered
from bridge.ops.effects import EFFECTS
from bridge.ops.parsing import parse_module
from bridge.ops.registry import definition_named
from bridge.runtime.executable import parameters_of, portable_artifact
from bridge.saving import archive, calls, portable, tensors
from bridge.saving.verification import verify_program

_PAIRED = (torch.complex64, torch.complex128)


@dataclasses.dataclass(frozen=True)
class Saved:
    module: ir.Operation
    convention: Convention
    weights: Mapping[str, torch.Tensor]


def _custom_call(module: ir.Operation) -> str | None:
    found = (op for op in walk(module) if op.name == "stablehlo.custom_call" and not is_callback(op))
    return next((op.attributes["call_target_name"].value for op in found), None)


def write_program(path: str, program: Saved) -> None:
    """`program.module` is at the `optimized` stage."""
    module = with_classical_lowered(program.module)
    if target := _custom_call(module):
        cause = f"the program needs the custom call {target}, and a saved program cannot name native code"
        raise BridgeError(cause, fix="give that op a rule in torch ops with @bridge.register_lowering")
    run_passes(module, ["strip-debuginfo"])  # The file should not tell where its source was.
    dialects = [dialect.name for dialect in dialects_of(module)]
    if not any(definition_named(op.name) and op.name not in EFFECTS for op in walk(module)):
        module = Pipeline().lowered(module, native=False)
        _forget_lines_of_checks(module)
        members: dict[str, Any] = {archive.PORTABLE: [portable_artifact(module)]}
    else:
        if signature.size_rules(module):
            _require_lowerable(module)
        members = {archive.HYBRID: [print_module(module).encode()]}
    manifest = {
        "producer": f"hlo-bridge {importlib.metadata.version('hlo-bridge')}",
        "dialects": dialects,
        "signature": calls.describe_convention(program.convention, signature.count_returned(module)),
        "weights": list(program.weights),
    }
    archive.write_archive(path, manifest, members | {archive.WEIGHTS: tensors.serialize(program.weights, _PAIRED)})


def _require_lowerable(module: ir.Operation) -> None:
    """Without its source, a dynamic program gets its sizes only after it is lowered."""
    try:
        Pipeline(allow_custom_calls=True).lowered(module, native=False)
    except BridgeError as error:
        cause = f"this program cannot be saved with dynamic sizes: {error.cause}"
        raise BridgeError(cause, fix="export it with fixed sizes") from None


def _forget_lines_of_checks(module: ir.Operation) -> None:
    """Also the guard for a file's table of checks, since an error message reads the file that a check names."""
    if signature.CHECKS in module.attributes:
        kept = [
            ir.DictAttr.get({key: ir.StringAttr(ir.DictAttr(check)[key]) for key in ("message", "error")})
            for check in ir.ArrayAttr(module.attributes[signature.CHECKS])
        ]
        module.attributes[signature.CHECKS] = ir.ArrayAttr.get(kept)


def _names(manifest: Mapping[str, object], key: str, path: str) -> list[str]:
    names = manifest.get(key)
    if not isinstance(names, list) or len({name for name in names if isinstance(name, str)}) != len(names):
        raise archive.damaged(path, f"its manifest has no list of {key}")
    return names


def _verified_module(members: Mapping[str, bytes], path: str) -> ir.Operation:
    if archive.PORTABLE in members:
        text = portable.text_of(members[archive.PORTABLE], path)
    else:
        try:
            text = members[archive.HYBRID].decode()
        except UnicodeDecodeError:
            raise archive.damaged(path, "its IR is not UTF-8 text") from None
    module = parse_module(text, f"the IR in {path}")
    run_passes(module, ["strip-debuginfo"])
    verify_program(module)
    try:
        _forget_lines_of_checks(module)
    except (KeyError, ValueError):
        raise archive.damaged(path, "its table of checks is malformed") from None
    return module


def read_program(path: str) -> Saved:
    manifest, members = archive.read_archive(path)
    dialects, weight_names = _names(manifest, "dialects", path), _names(manifest, "weights", path)
    import_installed(dialects)
    if missing := [name for name in dialects if not is_registered(name)]:
        cause = f"{path} needs the dialect {', '.join(missing)}, which is not installed"
        raise BridgeError(cause, fix="install the package that has it, or import it before loading")
    module = _verified_module(members, path)
    try:
        convention = calls.read_convention(manifest.get("signature"), signature.count_returned(module))
    except calls.MalformedError as error:
        raise archive.damaged(path, str(error)) from None
    names = [*convention.tensors, *weight_names]
    if len(names) != len(parameters_of(module)):
        raise archive.damaged(path, "its signature does not match the program's")
    for argument, name in zip(signature.body(main_function(module)).arguments, names, strict=False):
        argument.set_location(ir.Location.name(ir_name(name)))
    wanted = dict(zip(weight_names, parameters_of(module)[len(convention.tensors) :], strict=True))
    try:
        return Saved(module, convention, tensors.take_weights(safetensors.torch.load(members[archive.WEIGHTS]), wanted))
    except (safetensors.SafetensorError, LookupError, ValueError, RuntimeError) as error:
        raise archive.damaged(path, f"{archive.WEIGHTS} cannot be read ({summary(error)})") from None
