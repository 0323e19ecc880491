"""The attributes on `main` that tell a caller what each argument and result is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch_mlir import ir

from bridge import hlo
from bridge.capture.dynamic_shapes.size_rules import SizeRules
from bridge.errors import BridgeError
from bridge.ir.context import source_line
from bridge.ir.walk import main_function, operand_types, terminator

WEIGHT = "bridge.weight"  # On an argument: the weight's name.
SEED = "bridge.seed"  # On an argument: the call's random seed.
WRITES = "bridge.writes"  # On a result: the position of the argument that it is the new value of.
NUMBER = "bridge.number"  # On a result: Python gets it as a number.
COUNT = "bridge.count"  # On a result: the position of a padded result, and the dimension whose true size it is.
STATUS = "bridge.status"  # On a result: the failed check's number, or 0, and the value that it shows.
CHECKS = "bridge.checks"  # On the module: each check's message, error and line.
SHAPE = "bridge.shape"  # On an argument of a dynamic program: an expression for each size.
LAYOUT = "bridge.layout"  # On an argument whose strides matter: its dimensions, from outermost to innermost.
CONDITIONS = "bridge.size_conditions"  # On the module: what those sizes must satisfy.

Roles = Sequence[Mapping[str, Any]]


def body(main: ir.Operation) -> ir.Block:
    """A function's entry block."""
    return main.regions[0].blocks[0]


def roles(main: ir.Operation) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The attributes of each argument and of each result."""
    kind = main.attributes["function_type"].value

    def read(key: str, count: int) -> list[dict[str, Any]]:
        if key not in main.attributes:
            return [{} for _ in range(count)]
        return [{named.name: named.attr for named in entry} for entry in main.attributes[key]]

    return read("arg_attrs", len(kind.inputs)), read("res_attrs", len(kind.results))


def count_returned(module: ir.Operation) -> int:
    """How many of `main`'s results the caller gets. The others are counts, new values of arguments and the status."""
    return sum(not entry.keys() & {COUNT, WRITES, STATUS} for entry in roles(main_function(module))[1])


def counts(module: ir.Operation) -> list[tuple[int, int]]:
    """The `COUNT` of each result that has one. Raises `BridgeError` if one is misplaced."""
    main, first = main_function(module), count_returned(module)
    types = main.attributes["function_type"].value.results
    found: list[tuple[int, int]] = []
    for position, entry in enumerate(roles(main)[1]):
        if COUNT in entry:
            place = (
                tuple(entry[COUNT]) if isinstance(entry[COUNT], ir.DenseI64ArrayAttr | ir.DenseIntElementsAttr) else ()
            )
            is_valid = len(place) == 2 and 0 <= place[0] < first and 0 <= place[1] < types[place[0]].rank
            if not is_valid or position != first + len(found) or str(types[position]) != "tensor<i64>":
                raise BridgeError(f"{COUNT} is misplaced", fix="put it on a tensor<i64> right after the results")
            found.append(place)
    return found


def declare(main: ir.Operation, arguments: Roles, results: Roles) -> None:
    """Make the function's type match its body, with these attributes."""
    kind = ir.FunctionType.get(body(main).arguments.types, operand_types(terminator(body(main))))
    main.attributes["function_type"] = ir.TypeAttr.get(kind)
    for key, entries in (("arg_attrs", arguments), ("res_attrs", results)):
        if any(entries):
            main.attributes[key] = ir.ArrayAttr.get([hlo.attribute(entry) for entry in entries])


def strings(texts: Sequence[str]) -> ir.Attribute:
    """An array attribute of strings."""
    return ir.ArrayAttr.get([ir.StringAttr.get(text) for text in texts])


def _texts(attribute: ir.Attribute) -> list[str]:
    if not isinstance(attribute, ir.ArrayAttr) or not all(isinstance(entry, ir.StringAttr) for entry in attribute):
        raise BridgeError(f"{attribute} is not a list of strings", fix=f"correct or remove {SHAPE} and {CONDITIONS}")
    return [entry.value for entry in attribute]


def size_rules(module: ir.Operation) -> SizeRules | None:
    """What a module says of its dynamic sizes, if it has any. A `?` with no name is free."""
    main = main_function(module)
    types = main.attributes["function_type"].value.inputs
    if all(kind.has_static_shape for kind in types):
        return None
    shapes = []
    for position, (kind, entry) in enumerate(zip(types, roles(main)[0], strict=True)):
        free = [str(size) if size >= 0 else f"size_{position}_{dim}" for dim, size in enumerate(kind.shape)]
        shapes.append(_texts(entry[SHAPE]) if SHAPE in entry else free)
        if len(shapes[-1]) != kind.rank:
            raise BridgeError(f"{SHAPE} does not fit {kind}", fix="give one entry for each dimension")
    return SizeRules(shapes, _texts(module.attributes[CONDITIONS]) if CONDITIONS in module.attributes else [])


def _is_check(entry: ir.Attribute) -> bool:
    given = {named.name: type(named.attr) for named in entry} if isinstance(entry, ir.DictAttr) else {}
    texts = dict.fromkeys(("message", "error"), ir.StringAttr)
    return given in (texts, texts | {"file": ir.StringAttr, "line": ir.IntegerAttr})


def verify(module: ir.Operation) -> None:
    """Refuse attributes that do not fit `main`, since a caller acts on them."""
    main, checks = main_function(module), module.attributes.get(CHECKS, ir.ArrayAttr.get([]))
    if not isinstance(checks, ir.ArrayAttr) or not all(map(_is_check, checks)):
        raise BridgeError(f"{CHECKS} is malformed", fix="give each check a message and an error, as strings")
    kind, (arguments, results) = main.attributes["function_type"].value, roles(main)
    for role, types, entries, wanted in (
        (SEED, kind.inputs, arguments, "tensor<i64>"),
        (STATUS, kind.results, results, "tensor<2xi64>"),
    ):
        if any(role in entry for entry in entries[:-1]) or (
            entries and role in entries[-1] and str(types[-1]) != wanted
        ):
            raise BridgeError(f"{role} is misplaced", fix=f"put it last, on a {wanted}").at(source_line(main.location))
    ordinary = [entry for entry in results if STATUS not in entry]
    written = [WRITES in entry for entry in ordinary]
    targets = [
        (getattr(e[WRITES], "value", None), t) for e, t in zip(ordinary, kind.results, strict=False) if WRITES in e
    ]
    fits = [(position, t) for position, t in enumerate(kind.inputs) if SEED not in arguments[position]]
    if written != sorted(written) or any(target not in fits for target in targets):
        fix = "put such results last, each with the position and the type of an argument"
        raise BridgeError(f"{WRITES} is misplaced", fix=fix).at(source_line(main.location))
    for value_type, entry in zip(kind.inputs, arguments, strict=True):
        order: Any = entry.get(LAYOUT)
        is_list = isinstance(order, ir.DenseI64ArrayAttr | ir.DenseIntElementsAttr)  # A portable artifact gives these.
        is_order = is_list and sorted(order) == [*range(getattr(value_type, "rank", 0))]
        if order is not None and not is_order:
            raise BridgeError(f"{LAYOUT} does not fit {value_type}", fix="list each dimension once, in an array<i64>")
    for value_type in (*kind.inputs, *kind.results):
        if not isinstance(value_type, ir.RankedTensorType):
            raise BridgeError(f"main takes or returns {value_type}", fix="use tensors").at(source_line(main.location))
