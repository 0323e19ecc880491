"""An op's constraints: writing ours in IRDL, and checking that a torch op fits a user's or MLIR's."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import irdl
from torch_mlir.dialects.irdl import Variadicity

from bridge.errors import BridgeError
from bridge.ops.irdl import extending, given_definition, identifier
from bridge.ops.opaque import OpaqueType

_terminators: set[str] = set()


class Group(NamedTuple):
    """The operands for one argument, or some of the results."""

    name: str
    count: Variadicity
    opaque: OpaqueType | None = None


def _constraint(group: Group) -> ir.Value:
    if group.count == Variadicity.variadic and group.opaque is None:
        return irdl.any()  # Tensors, or one tuple of them.
    return irdl.base(base_name=f"!{group.opaque.name}" if group.opaque else "!builtin.tensor")


def _by_reference(group: Group) -> ir.Value:
    """In a file, a type is not in the context before the ops that use it."""
    if group.opaque is None:
        return _constraint(group)
    return irdl.base(base_ref=ir.SymbolRefAttr.get(group.opaque.name.split(".", 1)))


def write_op(
    name: str,
    operands: Sequence[Group],
    results: Sequence[Group],
    regions: int = 0,
    attributes: Mapping[str, Sequence[ir.Attribute | str]] | None = None,
) -> None:
    """Build an op's IRDL at the insertion point.

    With `attributes`, it is for another tool. Each then has its values, or the names of its builtin kinds. Without,
    attributes and result types are left to our own verifier, whose messages are clearer.
    """

    def allowed(choices: Sequence[ir.Attribute | str]) -> ir.Value:
        each = [irdl.base(base_name=f"#builtin.{x}") if isinstance(x, str) else irdl.is_(x) for x in choices]
        return irdl.any() if not each else each[0] if len(each) == 1 else irdl.any_of(each)

    constraints = (_constraint, lambda group: irdl.any()) if attributes is None else (_by_reference,) * 2
    with ir.InsertionPoint(irdl.operation_(name.partition(".")[2]).body):
        for write, groups, constrain in zip(
            (irdl.operands_, irdl.results_), (operands, results), constraints, strict=True
        ):
            # The numbers keep IRDL's names distinct, whatever the schema calls things.
            names = [f"{identifier(group.name)}_{position}" for position, group in enumerate(groups)]
            write(list(map(constrain, groups)), names, [group.count for group in groups])
        if attributes:
            irdl.attributes_(list(map(allowed, attributes.values())), list(attributes))
        if regions:
            irdl.regions_([irdl.region([]) for _ in range(regions)], [f"region{k}" for k in range(regions)])


def load_terminator(name: str, *, is_ours: bool) -> None:
    """Let an op that was defined in IRDL end a region. One of ours is defined first."""
    if name not in _terminators:
        if is_ours:
            with extending(name.partition(".")[0]):
                write_op(name, [Group("values", Variadicity.variadic)], [])
        ir.IsTerminatorTrait.attach(name)
        _terminators.add(name)


def _counts(listing: ir.Operation | None) -> list[Variadicity]:
    text = str(listing.attributes["variadicity"]).partition("[")[2] if listing else ""
    return [Variadicity[word.strip(" ]>")] for word in text.split(",") if word.strip(" ]>")]


def _fits(ours: Sequence[Variadicity], theirs: Sequence[Variadicity]) -> bool:
    varying = [count for count in theirs if count != Variadicity.single]
    if len(ours) == len(theirs) and all(mine <= other for mine, other in zip(ours, theirs, strict=True)):
        return True
    if len(varying) != 1:
        return False
    spare = ours.count(Variadicity.single) - len(theirs) + 1
    is_fixed = all(count == Variadicity.single for count in ours)
    return spare >= 0 and (varying[0] == Variadicity.variadic or (is_fixed and spare <= 1))


def require_fit(
    name: str, source: object, operands: Sequence[Group], results: Sequence[Group], regions: int, attributes: set[str]
) -> bool:
    """Raise `BridgeError` unless the op `name` of a user's IRDL has room for the torch op `source`.

    Returns whether it needs `operandSegmentSizes`. Types are checked when a program uses it.
    """
    if (parts := given_definition(name, "irdl.operation")) is None:
        raise BridgeError(f"the IRDL has no op {name} for {source}", fix="give declare_op the name of one of its ops")

    def refuse(what: str, ours: object, theirs: object) -> None:
        cause = f"{source} does not fit {name}: it has {what} {ours}, but the IRDL has {theirs}"
        raise BridgeError(cause, fix="change the schema, or use declare_op's attributes and constants")

    for role, groups in (("operands", operands), ("results", results)):
        ours, theirs = [group.count for group in groups], _counts(parts.get(f"irdl.{role}"))
        if not _fits(ours, theirs):
            refuse(f"the {role}", *(f"({', '.join(count.name for count in each)})" for each in (ours, theirs)))
    if regions != (count := len(parts["irdl.regions"].operands) if "irdl.regions" in parts else 0):
        refuse("a number of regions,", regions, count)
    listed = parts["irdl.attributes"].attributes["attributeValueNames"] if "irdl.attributes" in parts else ()
    if not (required := {entry.value for entry in listed}) <= attributes:
        refuse("the attributes", sorted(attributes), sorted(required))
    return sum(count != Variadicity.single for count in _counts(parts.get("irdl.operands"))) > 1


def inherent_defaults(name: str, source: object, attributes: set[str]) -> dict[str, ir.Attribute]:
    """The attributes that an op of MLIR's has if none is given. Raises `BridgeError` unless it knows all of these."""
    if not ir.Context.current.is_registered_operation(name):
        raise BridgeError(f"MLIR has that dialect, but no op {name} for {source}", fix="check the name's spelling")
    given = {key: ir.UnitAttr.get() for key in attributes if "." not in key}
    text = ir.Operation.create(name, attributes=given, ip=False).get_asm(print_generic_op_form=True)
    if unknown := re.search(r"(?:\}>|\(\)) \{(.*)\} :", text):  # An op's own are printed as its properties.
        cause = f"{source} does not fit {name}, which has no attribute {unknown[1]}"
        raise BridgeError(cause, fix="give it the dialect's name, with ext.Attribute(type, name=...)")
    return dict(ir.Operation.create(name, ip=False).attributes.items())
