"""Functions, loops, branches and local storage in a kernel."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch_mlir import ir
from torch_mlir.dialects import func, scf

from bridge.kernels.values import Operand, Pointer, Value, Variable, as_value, constant, emit, pointer_type, value_type

_CACHE_LINE = 64
_MAX_STACK_BYTES = 8 << 10  # A user's thread may have a small stack.


@dataclasses.dataclass
class _Unit:
    """The module being built, the functions that it has so far, and the entry blocks of the unfinished ones."""

    module: ir.Module
    functions: dict[object, tuple[str, ir.Type | None]] = dataclasses.field(default_factory=dict)
    entries: list[ir.Block] = dataclasses.field(default_factory=list)
    owned: list[list[Value]] = dataclasses.field(default_factory=list)
    """For each of those, the memory to free when it returns."""


_units: list[_Unit] = []  # Guarded by the compiler's lock.


@contextlib.contextmanager
def building(module: ir.Module) -> Iterator[None]:
    _units.append(_Unit(module))
    try:
        yield
    finally:
        _units.pop()


def define(name: str, inputs: Sequence[ir.Type], body: Callable[..., Any], *, public: bool = False) -> ir.Type | None:
    """Add a function whose code is `body(*arguments)`, and return the type of its result."""
    unit = _units[-1]
    with ir.InsertionPoint(unit.module.body):
        created = func.FuncOp(name, (list(inputs), []), visibility=None if public else "private")
    if not public:
        created.attributes["llvm.linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
    unit.entries.append(created.add_entry_block())
    unit.owned.append([])
    try:
        with ir.InsertionPoint(unit.entries[-1]):
            result = body(*unit.entries[-1].arguments)
            results = [] if result is None else [result.ir]
            for address in unit.owned[-1]:
                call_c("free", None, address)
            func.ReturnOp(results)
    finally:
        del unit.entries[-1], unit.owned[-1]
    created.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, [r.type for r in results]))
    return results[0].type if results else None


def define_once(key: object, name: str, inputs: Sequence[ir.Type], body: Callable[..., Any]) -> tuple[str, Any]:
    functions = _units[-1].functions
    if key not in functions:
        name = name.strip("_<>")
        taken = sum(other.partition(".")[0] == name for other, _ in functions.values())
        unique = f"{name}.{taken}"
        functions[key] = unique, None
        functions[key] = unique, define(unique, inputs, body)
    return functions[key]


def _call(name: str, result: ir.Type | None, operands: Sequence[ir.Value]) -> Any:
    returned = emit("func.call", result, *operands, callee=ir.FlatSymbolRefAttr.get(name))
    return Value(returned) if result else None


def function(body: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator: generate `body` once and call it, where a plain Python function is inlined at each use.

    Values, pointers and Python ints are passed at run time. Any other argument must be hashable, and selects a variant.
    """

    @functools.wraps(body)
    def call(*args: Any) -> Any:
        given = [as_value(arg) if isinstance(arg, Value) or type(arg) is int else arg for arg in args]
        passed = [arg for arg in given if isinstance(arg, Value | Pointer)]

        def generate(*parameters: ir.Value) -> Any:
            remaining = iter(parameters)
            return body(*(_rebound(arg, remaining) for arg in given))

        kinds = [
            arg.type if isinstance(arg, Value) else arg.dtype if isinstance(arg, Pointer) else arg for arg in given
        ]
        name, result = define_once((body, *kinds), body.__name__, [arg.ir.type for arg in passed], generate)
        return _call(name, result, [arg.ir for arg in passed])

    return call


def _rebound(argument: Any, parameters: Iterator[ir.Value]) -> Any:
    if isinstance(argument, Pointer):
        return Pointer(next(parameters), argument.dtype)
    return Value(next(parameters)) if isinstance(argument, Value) else argument


def declare(name: str, inputs: Sequence[ir.Type], result: ir.Type | None) -> None:
    unit = _units[-1]
    if name not in unit.functions:
        unit.functions[name] = name, result
        with ir.InsertionPoint(unit.module.body):
            func.FuncOp(name, (list(inputs), [result] if result else []), visibility="private")


def call_c(name: str, result: torch.dtype | None, *args: Value | Pointer) -> Any:
    """Call a C function of the process, such as `memcpy`."""
    operands, kind = [arg.ir for arg in args], value_type(result) if result else None
    declare(name, [operand.type for operand in operands], kind)
    return _call(name, kind, operands)


def call_on_vectors(name: str, *args: Value) -> Value:
    """`call_c`, for a function that returns a vector like its first argument."""
    declare(name, [arg.type for arg in args], args[0].type)
    return _call(name, args[0].type, [arg.ir for arg in args])


def call_address(address: Value, result: torch.dtype | None, *args: Value | Pointer) -> Any:
    """`call_c`, for a function that is known by its address."""
    operands, kind = [arg.ir for arg in args], value_type(result) if result else None
    signature = ir.FunctionType.get([operand.type for operand in operands], [kind] if kind else [])
    callee = emit("builtin.unrealized_conversion_cast", signature, Pointer.at(address, torch.int64).ir)
    returned = emit("func.call_indirect", kind, callee, *operands)
    return Value(returned) if result else None


def address_of(name: str, inputs: int, results: int) -> Pointer:
    """The address of a function that takes and returns so many pointers."""
    kind = ir.FunctionType.get([pointer_type()] * inputs, [pointer_type()] * results)
    reference = emit("func.constant", kind, value=ir.FlatSymbolRefAttr.get(name))
    return Pointer(emit("builtin.unrealized_conversion_cast", pointer_type(), reference), torch.int64)


def _reserve(kind: ir.Type, count: int, **attributes: ir.Attribute) -> ir.Value:
    # Only what the entry block allocates can live in registers, and a loop must not grow the stack.
    with ir.InsertionPoint.at_block_begin(_units[-1].entries[-1]):
        return emit("llvm.alloca", pointer_type(), constant(count).ir, elem_type=ir.TypeAttr.get(kind), **attributes)


def allocate(count: int, dtype: torch.dtype) -> Pointer:
    """Uninitialised elements, which last until the function returns. They are on the stack unless they are many."""
    if count * dtype.itemsize > _MAX_STACK_BYTES:
        size = -(-count * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE
        with ir.InsertionPoint.at_block_begin(_units[-1].entries[-1]):
            address = call_c("aligned_alloc", torch.int64, constant(_CACHE_LINE), constant(size))
            _units[-1].owned[-1].append(address)
            return Pointer.at(address, dtype)
    alignment = ir.IntegerAttr.get(value_type(torch.int64), _CACHE_LINE)
    return Pointer(_reserve(value_type(dtype), count, alignment=alignment), dtype)


def variable(initial: Operand) -> Variable:
    """Make a `Variable` that starts at `initial`, and has its type."""
    value = as_value(initial)
    created = Variable(_reserve(value.type, 1), value.type)
    created.set(value)
    return created


@contextlib.contextmanager
def loop(first: Value | int, stop: Value | int | None = None, step: Value | int = 1) -> Iterator[Value]:
    """`with loop(n) as i:` is `for i in range(n):`. The step must be positive."""
    bounds = (0, first, step) if stop is None else (first, stop, step)
    op = scf.ForOp(*(as_value(bound).ir for bound in bounds))
    with ir.InsertionPoint(op.body):
        yield Value(op.induction_variable)
        scf.YieldOp([])


@contextlib.contextmanager
def repeat_while(test: Callable[[], Value]) -> Iterator[None]:
    """`with repeat_while(test):` is `while test():`. The test gives a scalar bool."""
    op = scf.WhileOp([], [])
    with ir.InsertionPoint(op.before.blocks.append()):
        scf.ConditionOp(test().ir, [])
    with ir.InsertionPoint(op.after.blocks.append()):
        yield
        scf.YieldOp([])


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    """`with when(condition):` is `if condition:`, for a scalar bool."""
    op = ir.Operation.create("scf.if", operands=[condition.ir], regions=2)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        yield
        scf.YieldOp([])


@contextlib.contextmanager
def otherwise() -> Iterator[None]:
    """The `else` of the `when` just before."""
    siblings = ir.InsertionPoint.current.block.operations
    with ir.InsertionPoint(siblings[len(siblings) - 1].regions[1].blocks.append()):
        yield
        scf.YieldOp([])
