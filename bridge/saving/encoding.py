"""Writing a hybrid module in StableHLO alone, and reading it back, so that it can be a portable artifact.

The encoded module is data, and does not run. Each op of another dialect is a `stablehlo.custom_call`, its regions are
the branches of a `stablehlo.case` just before that, and each type that StableHLO lacks has a numbered stand-in.
docs/saved-programs.md specifies the encoding, which must not change within a format version.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.adapters.torch import OpOverload, custom_ops, pytree, schema
from bridge.errors import BridgeError, summary
from bridge.ir.walk import blocks, operations, producer, replace, retype, terminator, users, walk
from bridge.ops.definition import bind
from bridge.ops.dialects import import_installed
from bridge.ops.lists import result_types
from bridge.ops.opaque import Opaque, opaque_kind, opaque_types, type_parameters, wrap
from bridge.ops.registry import definition_for, definition_of
from bridge.saving.values import MalformedError, from_json, to_json

_TORCH, _MLIR, _ARGUMENTS = "hlo_bridge.torch.", "hlo_bridge.mlir.", "hlo_bridge.block_arguments"
_ATTRIBUTE, _TYPES = "hlo_bridge.attribute.", "hlo_bridge.types"
_ARRAYS = {"i32": ir.DenseI32ArrayAttr, "i64": ir.DenseI64ArrayAttr}  # An artifact would turn them into tensors.
_SCALARS = ir.IntegerType | ir.IndexType | ir.FloatType | ir.ComplexType
_TYPE_TEXT = re.compile(r"[\w<>?]{1,200}")


def _custom_call(target: str, operands: Sequence[ir.Value], results: Sequence[ir.Type], config: Any) -> ir.Operation:
    attributes = {"call_target_name": target, "backend_config": json.dumps(config), "has_side_effect": True}
    given = {name: hlo.attribute(value) for name, value in attributes.items()}
    return ir.Operation.create("stablehlo.custom_call", list(results), list(operands), given)


def _stand_in(number: int) -> ir.Type:
    return ir.Type.parse(f"tuple<!stablehlo.token, tensor<{number}xi1>>")


def _encode_regions(op: ir.Operation) -> None:
    holder = hlo.create_op("case", [], [hlo.constant(0, torch.int32)], len(op.regions))
    for region, branch in zip(op.regions, holder.regions, strict=True):
        if len(region.blocks) > 1:
            raise BridgeError(f"{op.name} has a region of several blocks", fix="use scf ops for control flow")
        for block in list(region.blocks):
            with ir.InsertionPoint.at_block_begin(block):
                arguments = _custom_call(_ARGUMENTS, [], block.arguments.types, {}).results
            for position in reversed(range(len(arguments))):
                block.arguments[position].replace_all_uses_with(arguments[position])
                block.erase_argument(position)
            block.append_to(branch)
        with ir.InsertionPoint(branch.blocks[0] if len(branch.blocks) else branch.blocks.append()):
            hlo.create_op("return", [], [])


def _encode_op(op: ir.Operation) -> ir.Operation:
    attributes, config = dict(op.attributes.items()), dict[str, Any]()
    if definition := definition_for(op):
        arguments = definition.read(op)
        wrapped = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, hlo.Tensor | Opaque)]
        holes = {id(leaf): {"operand": position} for position, leaf in enumerate(wrapped)}
        config["arguments"] = {name: to_json(value, holes) for name, value in arguments.items()}
        target, operands = _TORCH + definition.op.name(), [leaf.value for leaf in wrapped]
        attributes = {name: value for name, value in attributes.items() if "." in name}
    else:
        target, operands = _MLIR + op.name, list(op.operands)
    if len(op.regions):
        config["regions"] = len(op.regions)
        _encode_regions(op)
    for name, value in list(attributes.items()):
        element = next((element for element, kind in _ARRAYS.items() if isinstance(value, kind)), None)
        if element or isinstance(value, ir.UnitAttr):
            config.setdefault("attributes", {})[name] = element and {element: list(value)}
            del attributes[name]
    call = _custom_call(target, operands, op.results.types, config)
    for name, value in attributes.items():
        call.attributes[_ATTRIBUTE + name] = value
    return call


def _describe_parameter(value: Any) -> Any:
    return value if type(value) is int else str(value) if isinstance(value, ir.Type) else {"value": to_json(value, {})}


def _describe_type(kind: ir.Type) -> Any:
    if opaque := opaque_kind(kind):
        return {"name": opaque.name, "parameters": list(map(_describe_parameter, type_parameters(kind)))}
    return str(kind)


def encode(module: ir.Operation) -> dict[str, str]:
    """Rewrite a module in place into StableHLO alone. Returns the schema of each torch op in it, by the op's name."""
    schemas = {}
    for op in walk(module):
        if not op.name.startswith(("stablehlo.", "func.")):
            if definition := definition_for(op):
                schemas[definition.op.name()] = definition.signature
            with ir.InsertionPoint(op):
                replace(op, _encode_op(op).results)
    for op in walk(module):
        if op.name == "stablehlo.tuple" and not users(op.result):  # It held a list, which `decode` packs again.
            op.erase()
    stand_ins: dict[ir.Type, ir.Type] = {}

    def convert(kind: ir.Type) -> ir.Type:
        if kind not in stand_ins and (isinstance(kind, _SCALARS) or opaque_kind(kind)):
            stand_ins[kind] = _stand_in(len(stand_ins))
        return stand_ins.get(kind, kind)

    retype(module, convert)
    if stand_ins:
        module.attributes[_TYPES] = ir.StringAttr.get(json.dumps([*map(_describe_type, stand_ins)]))
    return dict(sorted(schemas.items()))


def _read_type(described: Any) -> ir.Type:
    if isinstance(described, str):
        if not _TYPE_TEXT.fullmatch(described):
            raise MalformedError(f"{described!r:.80} is not a type")
        return ir.Type.parse(described)
    if described["name"] not in opaque_types:
        cause = f"the program needs the type !{described['name']}, which is not registered"
        raise BridgeError(cause, fix="import the code that defines it (--import FILE on the command line)")
    return opaque_types[described["name"]].get(*map(_read_parameter, described["parameters"]))


def _read_parameter(described: Any) -> Any:
    if isinstance(described, dict) and "value" in described:
        return from_json(described["value"], {})
    return described if type(described) is int else _read_type(described)


def _find_ops(schemas: Mapping[str, str]) -> dict[str, OpOverload]:
    import_installed({name.partition("::")[0] for name in schemas})
    found = {op.name(): op for op in custom_ops() if op.name() in schemas}
    if missing := sorted(schemas.keys() - found.keys()):
        raise BridgeError(
            f"the program uses ops that are not registered: {', '.join(missing)}",
            fix="import the code that defines them (--import FILE on the command line)",
        )
    return found


def _build_torch_op(op: OpOverload, saved_schema: str, call: ir.Operation, arguments: Any) -> ir.Operation:
    """An op may have gained arguments since it was saved, if they have defaults."""
    declared = schema(op).arguments
    required = {argument.name for argument in declared if not argument.has_default_value()}
    if not required <= arguments.keys() <= {argument.name for argument in declared}:
        cause = f"the program was saved with the op {saved_schema}, which is now {schema(op)}"
        raise BridgeError(cause, fix="import the op as it was, or save the program again")
    operands = {"operand": [*map(wrap, call.operands)]}
    given = {name: from_json(value, operands) for name, value in arguments.items()}
    return definition_of(op).build(bind(op, (), given), result_types(call))


def _target(op: ir.Operation) -> str:
    return op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else ""


def _decode_regions(holder: ir.Operation, op: ir.Operation) -> None:
    if holder.name != "stablehlo.case" or holder.block != op.block or len(holder.results):
        raise MalformedError(f"the regions of {op.name} are missing")
    for block, region in zip(list(blocks(holder)), op.regions, strict=True):
        terminator(block).erase()
        if len(block.operations):
            if _target(first := operations(block)[0]) != _ARGUMENTS:
                raise MalformedError(f"a region of {op.name} has no arguments")
            replace(first, [block.add_argument(kind, op.location) for kind in first.results.types])
            block.append_to(region)
    index = producer(holder.operands[0])
    holder.erase()
    if index is not None and index.name == "stablehlo.constant" and not users(index.result):
        index.erase()


def _decode_attributes(call: ir.Operation, described: Mapping[str, Any]) -> dict[str, ir.Attribute]:
    named = call.attributes.items()
    found = {name.removeprefix(_ATTRIBUTE): value for name, value in named if name.startswith(_ATTRIBUTE)}
    for name, value in described.items():
        ((element, items),) = (value or {None: None}).items()
        found[name] = _ARRAYS[element].get(items) if element else ir.UnitAttr.get()
    return found


def _decode_op(
    call: ir.Operation, previous: ir.Operation, torch_ops: Mapping[str, OpOverload], schemas: Mapping[str, str]
) -> ir.Operation:
    config, name = json.loads(call.attributes["backend_config"].value), _target(call).split(".", 2)[2]
    if _target(call).startswith(_TORCH):
        op = _build_torch_op(torch_ops[name], schemas[name], call, config["arguments"])
    elif call.context.is_registered_operation(name):
        count = len(previous.regions) if config.get("regions") else 0
        op = ir.Operation.create(name, call.results.types, [*call.operands], regions=count)
    else:
        raise MalformedError(f"{name:.80} is no op of MLIR's")
    for key, value in _decode_attributes(call, config.get("attributes", {})).items():
        op.attributes[key] = value
    if config.get("regions"):
        _decode_regions(previous, op)
    return op


def decode(module: ir.Operation, schemas: Mapping[str, str]) -> None:
    """The inverse of `encode`. The result is not verified.

    Raises `BridgeError` for an op or a type that is not registered, and `MalformedError` for what `encode` never wrote.
    """
    torch_ops, ops = _find_ops(schemas), walk(module)
    try:
        if _TYPES in module.attributes:
            table = json.loads(module.attributes[_TYPES].value)
            types = {_stand_in(number): _read_type(described) for number, described in enumerate(table)}
            retype(module, lambda kind: types.get(kind, kind))
            del module.attributes[_TYPES]
        for previous, call in zip([module, *ops], ops, strict=False):
            if _target(call).startswith((_TORCH, _MLIR)):
                with ir.InsertionPoint(call):
                    replace(call, _decode_op(call, previous, torch_ops, schemas).results)
    except (BridgeError, MalformedError):
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError, OverflowError, ir.MLIRError) as error:
        raise MalformedError(f"an op or a type in its IR is malformed ({summary(error)})") from None
