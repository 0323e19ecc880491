"""IRDL as text: reading a user's dialects, and writing those that a program uses."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

from torch_mlir import ir
from torch_mlir.dialects import irdl

from bridge.adapters.mlir import declare_classless
from bridge.errors import BridgeError
from bridge.ir.context import diagnostic_error, mlir_context, source_line
from bridge.ir.text import print_module
from bridge.ir.walk import blocks, operations, walk
from bridge.ops.constraints import write_op
from bridge.ops.definition import OpDefinition
from bridge.ops.irdl import Origin, given_dialects, identifier, origin_of
from bridge.ops.opaque import opaque_kind, opaque_types, write_type
from bridge.ops.parsing import clean_text
from bridge.ops.registry import definition_for, definitions_in
from bridge.ops.spelling import ops_with_tuples

_TRIAL_SECONDS = 60
_loaded: dict[str, ir.Module] = {}


def _name(op: ir.Operation) -> str:
    return op.attributes["sym_name"].value


def _try_in_child(text: str, file: str) -> None:
    """A failed load leaves half a dialect in the context, and some abort the process."""
    command = [sys.executable, "-P", "-m", "bridge.adapters.irdl_trial"]
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    try:
        done = subprocess.run(
            command,
            input=json.dumps([*_loaded, text]),
            capture_output=True,
            text=True,
            timeout=_TRIAL_SECONDS,
            env=os.environ | {"PYTHONPATH": path},
        )
    except subprocess.TimeoutExpired:
        raise BridgeError(f"loading the IRDL in {file} does not end", fix="simplify its constraints") from None
    if done.returncode:
        reason = done.stderr.partition("\n")[0][:200] if "Traceback" not in done.stderr[:9] else ""
        cause = f"MLIR cannot load the IRDL in {file}" + (f": {reason}" if reason else "")
        raise BridgeError(cause, fix="use only types that MLIR or the text defines")


def load_irdl(text: str, *, file: str = "<text>") -> list[str]:
    """Define the dialects in an IRDL text, and return the names of their ops.

    A torch op is bound to one by `declare_op(op, name=...)`, or by having its name. `file` names the text in messages.
    Raises `BridgeError`, and defines nothing, if the text is not valid IRDL or a dialect of that name exists.
    """
    with mlir_context() as context:
        try:
            module = ir.Module.parse(clean_text(text, file))
        except ir.MLIRError as error:
            failure = diagnostic_error(error, f"{file} is not valid IRDL", "correct that line")
            failure.where = failure.where and failure.where._replace(file=file)
            raise failure from None
        dialects, text = operations(module.body), str(module)
        if not dialects or any(op.name != "irdl.dialect" for op in dialects):
            raise BridgeError(f"{file} must hold irdl.dialect ops, and nothing else", fix="pass the IRDL's text itself")
        if predicate := next((op for op in walk(module.operation) if op.name == "irdl.c_pred"), None):
            line = source_line(predicate.location)
            cause = f"MLIR cannot load the irdl.c_pred in {file}, which needs a C++ compiler"
            raise BridgeError(cause, fix="use irdl.any there", where=line and line._replace(file=file))
        for name in map(_name, dialects) if text not in _loaded else ():
            if origin_of(name) is not Origin.OWN or context.is_dialect_loaded(name) or name == "bridge":
                fix = "load the IRDL once, before any of its ops is used; MLIR's own dialects need none"
                raise BridgeError(f"there is a dialect named {name} already", fix=fix)
        if text not in _loaded:
            _try_in_child(text, file)
            irdl.load_dialects(_loaded.setdefault(text, module))
            given_dialects.update({_name(op): op for op in dialects})
            for op in dialects:
                declare_classless(_name(op))
        parts = [(op, part) for op in dialects for block in blocks(op) for part in operations(block)]
        return [f"{_name(op)}.{_name(part)}" for op, part in parts if part.name == "irdl.operation"]


def _is_legal(name: str) -> bool:
    return all(identifier(part) == part for part in name.split(".", 1))


def _keyword_enum(attribute: ir.Attribute | str) -> ir.Attribute | None:
    if isinstance(attribute, ir.ArrayAttr | ir.DictAttr):
        return next(filter(None, (_keyword_enum(getattr(entry, "attr", entry)) for entry in attribute)), None)
    return attribute if isinstance(attribute, ir.OpaqueAttr) else None


def _obstacle(op: ir.Operation) -> str | None:
    """What IRDL cannot say of an op of a dialect of ours."""
    types = [value.type for value in op.results if opaque_kind(value.type)]
    for name in (op.name, *(ir.DynamicType(kind).type_name for kind in types)):
        if not _is_legal(name):
            return f"the name {name}, which is not in lower-case words"
    values = [*(value for _, value in op.attributes.items()), *(p for t in types for p in ir.DynamicType(t).params)]
    found = next(filter(None, (_keyword_enum(value.maybe_downcast()) for value in values)), None)
    return found and f"the keyword in {found} on {op.name}"


def _write_definition(definition: OpDefinition) -> None:
    attributes = definition.required_attributes()
    # An op that the program does not use may have such an enum.
    attributes = {name: [] if any(map(_keyword_enum, each)) else each for name, each in attributes.items()}
    write_op(definition.name, definition.operands, definition.results, attributes=attributes)


def irdl_text(hybrid: ir.Operation) -> str:
    """The IRDL of the custom dialects in a module. Raises `BridgeError` for what IRDL cannot hold."""
    used = [(op, found) for op in walk(hybrid) if (found := definition_for(op)) and found.origin is not Origin.MLIR]
    obstacles = [(op, _obstacle(op)) for op, found in used if found.origin is Origin.OWN]
    obstacles += [(op, f"the list of tensors of different types on {op.name}") for op in ops_with_tuples(hybrid)]
    # Only a trait makes a terminator, and an op that has none may not end a block.
    obstacles += [(op, f"the terminator of {op.name}") for op, _ in used if len(op.regions)]
    for op, obstacle in obstacles:
        if obstacle:
            fix = "verify the text with the dialect's own tool, or spell the op otherwise"
            raise BridgeError(f"IRDL cannot hold {obstacle}", fix=fix).at(source_line(op.location))
    names = {op.name.partition(".")[0] for op, _ in used}
    definitions = [each for each in definitions_in(names) if _is_legal(each.name) and each.origin is Origin.OWN]
    definitions = [each for each in definitions if not each.declaration.regions]
    types = {group.opaque.name for each in definitions for group in (*each.operands, *each.results) if group.opaque}
    definitions = [
        each
        for each in definitions
        if all(_is_legal(group.opaque.name) for group in (*each.operands, *each.results) if group.opaque)
    ]
    types = set(filter(_is_legal, types))
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        for name in sorted(names | {name.partition(".")[0] for name in types}):
            if name in given_dialects:
                given_dialects[name].clone()
                continue
            with ir.InsertionPoint(irdl.dialect(name).body):
                for opaque in (opaque_types[each] for each in sorted(types) if each.startswith(f"{name}.")):
                    write_type(opaque)
                for definition in (each for each in definitions if each.name.startswith(f"{name}.")):
                    _write_definition(definition)
    return print_module(module.operation)
