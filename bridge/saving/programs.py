"""Writing a program to one file, and reading it back."""

from __future__ import annotations

import dataclasses
import importlib.metadata
from collections.abc import Mapping

import safetensors.torch
import torch
from torch_mlir import ir

from bridge.capture.convention import Convention, ir_name
from bridge.errors import BridgeError, summary
from bridge.ir.context import diagnostic_error
from bridge.ir.passes import run_passes
from bridge.ir.walk import main_function, walk
from bridge.lowering import signature
from bridge.lowering.callbacks import is_callback
from bridge.lowering.pipeline import Pipeline
from bridge.lowering.routes import with_classical_lowered
from bridge.ops.dialects import dialects_of, import_installed, is_registered
from bridge.ops.effects import EFFECTS
from bridge.ops.parsing import check_nesting, parse_module
from bridge.ops.registry import definition_named
from bridge.runtime.executable import parameters_of, portable_artifact
from bridge.saving import archive, encoding, portable, tensors
from bridge.saving.conventions import describe_convention, read_convention
from bridge.saving.values import MalformedError
from bridge.saving.verification import verify_program

_MAIN = "main"  # The entry that `load` returns.


@dataclasses.dataclass(frozen=True)
class Saved:
    """A module, with what it takes to call it."""

    module: ir.Operation
    convention: Convention
    weights: Mapping[str, torch.Tensor]


def _custom_call(module: ir.Operation) -> str | None:
    found = (op for op in walk(module) if op.name == "stablehlo.custom_call" and not is_callback(op))
    return next((op.attributes["call_target_name"].value for op in found), None)


def write_program(path: str, program: Saved) -> None:
    """Save a program whose module is at the `optimized` stage. Whatever `read_program` would refuse is refused now."""
    module = with_classical_lowered(program.module)
    if target := _custom_call(module):
        cause = f"the program needs the custom call {target}, and a saved program cannot name native code"
        raise BridgeError(cause, fix="give that op a rule in torch ops with @bridge.register_lowering")
    run_passes(module, ["strip-debuginfo"])  # The file should not tell where its source was.
    dialects = [dialect.name for dialect in dialects_of(module)]
    if not any(definition_named(op.name) and op.name not in EFFECTS for op in walk(module)):
        module = Pipeline().lowered(module, native=False)
    elif signature.size_rules(module):
        _require_lowerable(module)
    verify_program(module)
    _forget_lines_of_checks(module)
    tensors.require_storable(program.weights, parameters_of(module))
    described = describe_convention(program.convention, signature.count_returned(module))
    manifest = {
        "producer": f"hlo-bridge {importlib.metadata.version('hlo-bridge')}",
        "requires": [],
        "dialects": dialects,
        "ops": encoding.encode(module),
        "entries": {_MAIN: {"program": archive.PORTABLE, "signature": described, "weights": list(program.weights)}},
    }
    members = {archive.PORTABLE: [_artifact(module)], archive.WEIGHTS: tensors.serialize(program.weights)}
    archive.write_archive(path, manifest, members)


def _artifact(encoded: ir.Operation) -> bytes:
    try:
        encoded.verify()
        check_nesting(encoded.get_asm(large_elements_limit=0, assume_verified=True), "the saved IR")
        return portable_artifact(encoded)
    except (ir.MLIRError, ValueError) as error:
        cause = f"the program has an op, a type or an attribute with no portable form ({summary(error)})"
        raise BridgeError(cause, fix="export it again, without eliding and without the pass that adds it") from None


def _require_lowerable(module: ir.Operation) -> None:
    """Raise unless a dynamic module lowers as it is. A loaded one gets its sizes only after it is lowered."""
    try:
        Pipeline(allow_custom_calls=True).lowered(module, native=False)
    except BridgeError as error:
        cause = f"this program cannot be saved with dynamic sizes: {error.cause}"
        raise BridgeError(cause, fix="export it with fixed sizes") from None


def _forget_lines_of_checks(module: ir.Operation) -> None:
    """Drop the source lines from the table of checks. An error's message would read the file that a check names."""
    if signature.CHECKS in module.attributes:
        kept = [
            ir.DictAttr.get({key: ir.StringAttr(ir.DictAttr(check)[key]) for key in ("message", "error")})
            for check in ir.ArrayAttr(module.attributes[signature.CHECKS])
        ]
        module.attributes[signature.CHECKS] = ir.ArrayAttr.get(kept)


def _read_module(file: archive.Archive, member: str) -> ir.Operation:
    data, schemas = file.read(member), file.manifest.get("ops")
    if not isinstance(schemas, dict):
        raise MalformedError("its manifest has no table of ops")
    try:
        text = data.decode() if member == archive.HYBRID else portable.text_of(data, file.path)
    except UnicodeDecodeError:
        raise MalformedError("its IR is not UTF-8 text") from None
    module = parse_module(text, f"the IR in {file.path}")
    encoding.decode(module, schemas)
    try:
        module.verify()
    except ir.MLIRError as error:
        raise MalformedError(diagnostic_error(error, "its IR is not valid").cause) from None
    run_passes(module, ["strip-debuginfo"])
    verify_program(module)
    _forget_lines_of_checks(module)
    return module


def _read_entry(file: archive.Archive, name: str) -> Saved:
    entries = file.manifest.get("entries")
    if not isinstance(entries, dict) or not isinstance(entry := entries.get(name), dict):
        raise MalformedError(f"its manifest has no entry {name}")
    weight_names = archive.names_in(entry, "weights", file.path)
    module = _read_module(file, entry.get("program", ""))
    convention = read_convention(entry.get("signature"), signature.count_returned(module))
    names = [*convention.tensors, *weight_names]
    if len(names) != len(parameters_of(module)):
        raise MalformedError("its signature does not match the program's")
    for argument, own in zip(signature.body(main_function(module)).arguments, names, strict=False):
        argument.set_location(ir.Location.name(ir_name(own)))
    wanted = dict(zip(weight_names, parameters_of(module)[len(convention.tensors) :], strict=True))
    try:
        stored = safetensors.torch.load(file.read(archive.WEIGHTS))
        return Saved(module, convention, tensors.take_weights(stored, wanted))
    except BridgeError:
        raise
    except (safetensors.SafetensorError, LookupError, ValueError, RuntimeError) as error:
        raise MalformedError(f"{archive.WEIGHTS} cannot be read ({summary(error)})") from None


def read_program(path: str) -> Saved:
    """Read and verify a saved program of any format version."""
    with archive.open_archive(path) as file:
        dialects = archive.names_in(file.manifest, "dialects", path)
        import_installed(dialects)
        if missing := [name for name in dialects if not is_registered(name)]:
            cause = f"{path} needs the dialect {', '.join(missing)}, which is not installed"
            raise BridgeError(cause, fix="install the package that has it, or import it before loading")
        try:
            return _read_entry(file, _MAIN)
        except MalformedError as error:
            raise archive.damaged(path, str(error)) from None
