"""Finding and replacing ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from torch_mlir import ir

from bridge.errors import BridgeError


def walk(root: ir.Operation) -> list[ir.Operation]:
    """Every op under `root` in program order, each after the ops in its own regions.

    It is a snapshot: the op in hand and those before it may be erased along the way.
    """
    found: list[ir.Operation] = []

    def collect(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.walk(collect)
    return found[:-1]


def operations(block: ir.Block) -> list[ir.Operation]:
    """List the ops directly in `block`. They may be erased while the list is gone over."""
    return [view.operation for view in block.operations]


def blocks(op: ir.Operation) -> Iterator[ir.Block]:
    """The blocks directly inside `op`."""
    for region in op.regions:
        yield from region.blocks


def terminator(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation


def operand_types(op: ir.Operation) -> list[ir.Type]:
    return [value.type for value in op.operands]


def producer(value: ir.Value) -> ir.Operation | None:
    """The op that has `value` as a result; None for a block's argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def users(value: ir.Value) -> list[ir.Operation]:
    """List the ops that use `value`, one for each use."""
    return [use.owner.operation for use in value.uses]


def replace(op: ir.Operation, values: Iterable[ir.Value]) -> None:
    """Give the uses of `op`'s results to `values`, and erase it."""
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def set_operands(op: ir.Operation, operands: Sequence[ir.Value], name: str | None = None) -> None:
    """Replace a terminator by one with other operands, and perhaps another name."""
    ir.Operation.create(name or op.name, operands=list(operands), loc=op.location, ip=ir.InsertionPoint(op))
    op.erase()


def dialect_of(op: ir.Operation) -> str:
    return op.name.partition(".")[0]


def dialects_in(module: ir.Operation) -> set[str]:
    return set(map(dialect_of, walk(module)))


def main_function(module: ir.Operation) -> ir.Operation:
    """Return a module's entry point. Raises `BridgeError` if it defines no `main`."""
    for op in operations(module.regions[0].blocks[0]):
        if op.name == "func.func" and op.attributes["sym_name"].value == "main" and len(op.regions[0].blocks):
            return op
    raise BridgeError("the module has no function named main", fix="name the entry point `func.func @main`")


def enclosing_module(op: ir.Operation) -> ir.Operation:
    """Return the outermost op around `op`."""
    while op.parent is not None:
        op = op.parent.operation
    return op


def decomposition_of(composite: ir.Operation) -> ir.Operation:
    """Return the function that a `stablehlo.composite` names as its decomposition."""
    return ir.SymbolTable(enclosing_module(composite))[composite.attributes["decomposition"].value].operation


def retype(module: ir.Operation, convert: Callable[[ir.Type], ir.Type]) -> None:
    """Give every value in a module the type that `convert` makes of its own."""
    for op in walk(module):
        for value in (*op.results, *(argument for block in blocks(op) for argument in block.arguments)):
            value.set_type(convert(value.type))
        if op.name == "func.func":
            old = op.attributes["function_type"].value
            new = ir.FunctionType.get([*map(convert, old.inputs)], [*map(convert, old.results)])
            op.attributes["function_type"] = ir.TypeAttr.get(new)


def inline_region(op: ir.Operation, position: int, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    """Build a copy of one of an op's regions at the insertion point, and return the values that it ends with."""
    holder = op.clone(ip=False).operation
    copy = holder.regions[position].blocks[0]
    for old, new in zip(copy.arguments, arguments, strict=True):
        old.replace_all_uses_with(new)
    *ops, end = operations(copy)
    results = list(end.operands)
    for inner in ops:
        ir.InsertionPoint.current.insert(inner.detach_from_parent().operation)
    holder.erase()
    return results
