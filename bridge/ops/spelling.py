"""Between the IR and the text that another dialect's tools read, where IRDL alone cannot follow.

There a list of tensors of different types is plain operands, where the IR has one tuple. And an enum's keyword has no
parser in a dialect of ours.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from bridge import hlo
from bridge.errors import BridgeError
from bridge.ir.context import before
from bridge.ir.text import STRING, print_module
from bridge.ir.walk import blocks, replace, retype, users, walk
from bridge.ops import lists
from bridge.ops.definition import OpDefinition
from bridge.ops.irdl import Origin, origin_of
from bridge.ops.opaque import opaque_kind
from bridge.ops.registry import definition_for
from bridge.ops.typed_attributes import parse_attribute

_UNCHECKED = "bridge_unchecked."
_VERBATIM = "\0"
_TOKEN = re.compile(
    rf"//[^\n]*|(?P<string>{STRING})(?P<call>\s*\()?|#(?P<dialect>[A-Za-z_]\w*)(\.[\w.]+)?<(?:[^<>\"\n]|{STRING}|<[^<>\n]*>)*>"
)


def _has_tuple(op: ir.Operation) -> bool:
    return any(isinstance(value.type, ir.TupleType) for value in (*op.operands, *op.results))


def ops_with_tuples(module: ir.Operation) -> list[ir.Operation]:
    """The ops that hold a list in a tuple, but must not in their text."""
    exact = [(op, found) for op in walk(module) if (found := definition_for(op)) and found.is_exact]
    ends = [block.operations[len(block.operations) - 1].operation for op, _ in exact for block in blocks(op)]
    return list(filter(_has_tuple, [*(op for op, _ in exact), *ends]))


def _move_regions(source: ir.Operation, target: ir.Operation) -> None:
    if len(source.regions) != len(target.regions):
        raise BridgeError(f"{target.name} has {len(target.regions)} regions, not {len(source.regions)}")
    for old, new in zip(source.regions, target.regions, strict=True):
        for block in list(old.blocks):
            block.append_to(new)


def _flatten(op: ir.Operation) -> None:
    attributes = dict(op.attributes.items())
    if "operandSegmentSizes" in attributes and (definition := definition_for(op)):
        attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get(list(map(len, definition.groups(op))))
    with before(op):
        flat = ir.Operation.create(
            op.name, lists.result_types(op), lists.operand_values(op), attributes, regions=len(op.regions)
        )
    _move_regions(op, flat)
    lists.replace_results(op, hlo.results_of(flat))


def spelled_exactly(module: ir.Operation) -> ir.Operation:
    """The module, or a copy in which no op of another tool's dialect has a tuple. MLIR may not verify that."""
    if not ops_with_tuples(module):
        return module
    module = module.clone(ip=False).operation
    for op in ops_with_tuples(module):
        _flatten(op)
    for op in reversed(walk(module)):
        if op.name in ("stablehlo.tuple", "stablehlo.get_tuple_element") and not users(op.result):
            op.erase()
    return module


def print_exact(module: ir.Operation, **options: Any) -> str:
    """`print_module`, with each op as its dialect's own tools spell it."""
    exact = spelled_exactly(module)
    return print_module(exact, is_verified=exact is not module, **options)


def _restored(attribute: ir.Attribute) -> ir.Attribute:
    if isinstance(attribute, ir.ArrayAttr):
        return ir.ArrayAttr.get(list(map(_restored, attribute)))
    if isinstance(attribute, ir.DictAttr):
        return ir.DictAttr.get({entry.name: _restored(entry.attr) for entry in attribute})
    is_verbatim = isinstance(attribute, ir.StringAttr) and attribute.value.startswith(_VERBATIM + "#")
    return parse_attribute(attribute.value.removeprefix(_VERBATIM)) if is_verbatim else attribute


def _restored_type(kind: ir.Type) -> ir.Type:
    if (opaque := opaque_kind(kind)) is None:
        return kind
    return ir.DynamicType.get(opaque.name, [_restored(p.maybe_downcast()) for p in ir.DynamicType(kind).params])


def _rebuild(op: ir.Operation, definition: OpDefinition | None) -> None:
    attributes = dict(op.attributes.items())
    with before(op):
        if definition is None:
            new = ir.Operation.create(op.name.removeprefix(_UNCHECKED), [], lists.packed(list(op.operands)), attributes)
        else:
            new = definition.create(definition.groups(op), list(op.results.types), attributes)
        _move_regions(op, new)
        replace(op, new.results if len(new.results) == len(op.results) else lists.result_values(new))


def parse_exact(text: str, file: str, definitions: Sequence[OpDefinition]) -> ir.Operation:
    """Parse and verify text in which these are the custom ops. Raises `MLIRError` as MLIR's parser does."""
    own = {each.name: each for each in definitions if each.origin is Origin.OWN}
    if not any(each.is_exact for each in definitions) and not re.search(r"![\w.]+<[^\n]*#", text):
        return ir.Operation.parse(text, source_name=file).operation
    ends = {end for each in definitions if (end := each.declaration.terminator) and origin_of(end) is Origin.OWN}

    def unchecked(token: re.Match[str]) -> str:
        if token["call"] and token["string"][1:-1] in (*own, *ends):
            return f'"{_UNCHECKED}{token[0][1:]}'
        is_verbatim = token["dialect"] and origin_of(token["dialect"]) is Origin.OWN
        return str(ir.StringAttr.get(_VERBATIM + token[0])) if is_verbatim else token[0]

    ir.Context.current.allow_unregistered_dialects = True
    try:
        module = ir.Operation.parse(_TOKEN.sub(unchecked, text), source_name=file).operation
    finally:
        ir.Context.current.allow_unregistered_dialects = False
    retype(module, _restored_type)
    for op in walk(module):
        for name, value in op.attributes.items() if op.name != "stablehlo.constant" else ():
            op.attributes[name] = _restored(value)
        if op.name.startswith(_UNCHECKED):
            _rebuild(op, own.get(op.name.removeprefix(_UNCHECKED)))
    module.verify()
    return module
