"""Writing a program to one file, and reading it back."""

from __future__ import annotations

import dataclasses
import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any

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
from bridge.lowering.pipeline import Form, Pipeline
from bridge.lowering.routes import with_classical_lowered
from bridge.ops.dialects import dialects_of, import_installed, is_registered
from bridge.ops.effects import EFFECTS
from bridge.ops.parsing import check_nesting, parse_module
from bridge.ops.registry import definition_for
from bridge.runtime.executable import Parameter, parameters_of, portable_artifact
from bridge.saving import archive, encoding, portable, tensors
from bridge.saving.conventions import describe_convention, read_convention
from bridge.saving.values import MalformedError
from bridge.saving.verification import verify_program

_MAIN = "main"  # The entry that `load` returns.
_FORWARD, _BACKWARD = "forward", "backward"


@dataclasses.dataclass(frozen=True)
class Saved:
    """A module, with what it takes to call it."""

    module: ir.Operation
    convention: Convention
    weights: Mapping[str, torch.Tensor]
    gradient: SavedGradient | None = None


@dataclasses.dataclass(frozen=True)
class Wiring:
    """How a forward and a backward program make a gradient. All but `warnings` are positions."""

    wanted: list[int]
    """The arguments of the program that may ask for a gradient."""
    active: list[int]
    """The forward results whose cotangents the backward program takes, after the saved tensors."""
    saved_inputs: list[int]
    """The arguments that are saved. The forward results beyond the program's own follow them."""
    reads: list[int]
    """The saved tensors that the backward program takes."""
    gives: list[int]
    """The arguments whose gradients it returns."""
    warnings: list[str]


@dataclasses.dataclass(frozen=True)
class SavedGradient:
    forward: Saved
    backward: Saved
    wiring: Wiring


@dataclasses.dataclass(frozen=True)
class SavedBundle:
    entries: Mapping[str, Saved]
    names: Mapping[str, Mapping[str, str]]
    """For each entry, what its weights are called among all the `weights`."""
    weights: Mapping[str, torch.Tensor]


def _custom_call(module: ir.Operation) -> str | None:
    found = (op for op in walk(module) if op.name == "stablehlo.custom_call" and not is_callback(op))
    return next((op.attributes["call_target_name"].value for op in found), None)


def _portable(program: Saved) -> ir.Operation:
    """The module as it is stored, but not yet encoded."""
    module = with_classical_lowered(program.module)
    if target := _custom_call(module):
        cause = f"the program needs the custom call {target}, and a saved program cannot name native code"
        raise BridgeError(cause, fix="give that op a rule in torch ops with @bridge.register_lowering")
    run_passes(module, ["strip-debuginfo"])  # The file should not tell where its source was.
    if not any(definition_for(op) and op.name not in EFFECTS for op in walk(module)):
        module = Pipeline().lowered(module, native=False, form=Form(routines=True))
    elif signature.size_rules(module):
        _require_lowerable(module)
    verify_program(module)
    _forget_lines_of_checks(module)
    tensors.require_storable(program.weights, parameters_of(module))
    return module


def write_program(path: str, program: Saved) -> None:
    """Save a program whose modules are at the `optimized` stage. What `read_program` would refuse is refused now."""
    programs, gradient = {_MAIN: program}, program.gradient
    programs |= {_FORWARD: gradient.forward, _BACKWARD: gradient.backward} if gradient else {}
    _write(path, programs, program.weights, {_BACKWARD: dataclasses.asdict(gradient.wiring)} if gradient else {}, [])


def write_bundle(path: str, bundle: SavedBundle) -> None:
    """`write_program` for several that share their weights."""
    stored = {name: {"stored": list(names.values())} for name, names in bundle.names.items()}
    _write(path, bundle.entries, bundle.weights, stored, [archive.BUNDLE])


def _write(
    path: str,
    programs: Mapping[str, Saved],
    weights: Mapping[str, torch.Tensor],
    more: Mapping[str, dict[str, Any]],
    requires: list[str],
) -> None:
    dialects, ops, entries = dict[str, None](), dict[str, Any](), dict[str, Any]()
    members: dict[str, Any] = {}
    for name, part in programs.items():
        module, member = _portable(part), archive.PORTABLE if name == _MAIN and not requires else f"{name}.stablehlo"
        dialects |= dict.fromkeys(dialect.name for dialect in dialects_of(module))
        described = describe_convention(part.convention, signature.count_returned(module))
        entries[name] = {"program": member, "signature": described, "weights": list(part.weights), **more.get(name, {})}
        ops |= encoding.encode(module)
        members[member] = [_artifact(module)]
    producer = f"hlo-bridge {importlib.metadata.version('hlo-bridge')}"
    manifest = {"producer": producer, "requires": requires, "dialects": list(dialects), "ops": ops, "entries": entries}
    archive.write_archive(path, manifest, members | {archive.WEIGHTS: tensors.serialize(weights)})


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
    convention = dataclasses.replace(convention, counts=signature.counts(module))
    names = [*convention.tensors, *weight_names]
    if len(names) != len(parameters_of(module)) or len(set(weight_names)) != len(weight_names):
        raise MalformedError("its signature does not match the program's")
    for argument, own in zip(signature.body(main_function(module)).arguments, names, strict=False):
        argument.set_location(ir.Location.name(ir_name(own)))
    return Saved(module, convention, dict.fromkeys(weight_names, torch.empty(0)))


def _wanted(saved: Saved, names: Sequence[str]) -> list[tuple[str, Parameter]]:
    parameters = parameters_of(saved.module)[len(saved.convention.tensors) :]
    if len(names) != len(parameters):
        raise MalformedError("its weights do not match the program's")
    return list(zip(names, parameters, strict=True))


def _read_weights(file: archive.Archive, wanted: Sequence[tuple[str, Parameter]]) -> dict[str, torch.Tensor]:
    if len({(name, p.shape, p.dtype) for name, p in wanted}) != len(dict(wanted)):
        raise MalformedError("its entries disagree on the type of a weight")
    try:
        return tensors.take_weights(safetensors.torch.load(file.read(archive.WEIGHTS)), dict(wanted))
    except BridgeError:
        raise
    except (safetensors.SafetensorError, LookupError, ValueError, RuntimeError) as error:
        raise MalformedError(f"{archive.WEIGHTS} cannot be read ({summary(error)})") from None


def _read_bundle(file: archive.Archive) -> SavedBundle:
    listed = file.manifest.get("entries")
    if not isinstance(listed, dict) or not listed:
        raise MalformedError("its manifest has no entries")
    entries = {name: _read_entry(file, name) for name in listed}
    stored = {name: archive.names_in(listed[name], "stored", file.path) for name in listed}
    weights = _read_weights(file, [pair for name in listed for pair in _wanted(entries[name], stored[name])])
    names = {name: dict(zip(entries[name].weights, stored[name], strict=False)) for name in listed}
    for name, saved in entries.items():
        entries[name] = dataclasses.replace(saved, weights={own: weights[key] for own, key in names[name].items()})
    return SavedBundle(entries, names, weights)


def _read_gradient(file: archive.Archive, main: Saved) -> SavedGradient:
    # They are called with the weights of the main entry.
    forward, backward = (dataclasses.replace(_read_entry(file, name), weights={}) for name in (_FORWARD, _BACKWARD))
    entry, arguments = file.manifest["entries"][_BACKWARD], parameters_of(main.module)

    def positions(key: str, limit: int) -> list[int]:
        found = entry.get(key)
        if not isinstance(found, list) or not all(type(k) is int and 0 <= k < limit for k in found):
            raise MalformedError(f"its backward program has no valid {key}")
        return found

    own = count_outputs(main.module)
    wanted, saved_inputs, gives = (positions(key, len(arguments)) for key in ("wanted", "saved_inputs", "gives"))
    reads = positions("reads", len(saved_inputs) + count_outputs(forward.module) - own)
    wiring = Wiring(
        wanted, positions("active", own), saved_inputs, reads, gives, archive.names_in(entry, "warnings", file.path)
    )
    counts = len(parameters_of(forward.module)), len(parameters_of(backward.module)), count_outputs(backward.module)
    has_fractions = all(arguments[k].dtype.is_floating_point or arguments[k].dtype.is_complex for k in wanted)
    if counts != (len(arguments), len(reads) + len(set(wiring.active)), len(gives)) or not has_fractions:
        raise MalformedError("its forward and backward programs do not match the program")
    return SavedGradient(forward, backward, wiring)


def count_outputs(module: ir.Operation) -> int:
    """How many results `main` has, with the new values of the arguments that it changes, and without a status."""
    return sum(signature.STATUS not in roles for roles in signature.roles(main_function(module))[1])


def read_program(path: str) -> Saved | SavedBundle:
    """Read and verify a saved program of any format version."""
    with archive.open_archive(path) as file:
        dialects = archive.names_in(file.manifest, "dialects", path)
        import_installed(dialects)
        if missing := [name for name in dialects if not is_registered(name)]:
            cause = f"{path} needs the dialect {', '.join(missing)}, which is not installed"
            raise BridgeError(cause, fix="install the package that has it, or import it before loading")
        try:
            if archive.BUNDLE in file.manifest.get("requires", ()):
                return _read_bundle(file)
            main = _read_entry(file, _MAIN)
            main = dataclasses.replace(main, weights=_read_weights(file, _wanted(main, list(main.weights))))
            has_gradient = file.manifest["entries"].keys() >= {_FORWARD, _BACKWARD}
            return dataclasses.replace(main, gradient=_read_gradient(file, main)) if has_gradient else main
        except MalformedError as error:
            raise archive.damaged(path, str(error)) from None
