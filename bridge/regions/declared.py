"""Ops of a user's dialect that have regions. A Python function says what such an op computes from them."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.adapters.torch import OpOverload, pytree
from bridge.capture.context import is_capturing
from bridge.capture.control_flow.closure_conversion import capture_region_op, rehearse
from bridge.capture.modes.numbers import Number
from bridge.errors import BridgeError
from bridge.graph.regions import RegionCall, RegionOp, register_region_op
from bridge.ir.dtypes import describe
from bridge.ir.walk import inline_region, terminator
from bridge.lowering.control_flow import fill, ir_values
from bridge.lowering.custom_ops import expand_by_torch
from bridge.lowering.implementations import register_expansion
from bridge.lowering.table import rule
from bridge.ops import lists
from bridge.ops.declaration import Declaration
from bridge.ops.definition import OpDefinition
from bridge.ops.irdl import Origin, identifier, origin_of, require_name
from bridge.ops.registry import declare, definition_of, overload
from bridge.ops.typed_attributes import Attribute
from bridge.ops.verifier import tensor_of

_expanding: contextvars.ContextVar[ir.Operation] = contextvars.ContextVar("expanding")
_library = torch.library.Library("bridge", "FRAGMENT")
_library.define("run_region(int position, Tensor[] arguments, Tensor[] like) -> Tensor[]")
torch.library.register_fake("bridge::run_region", lambda k, xs, like: list(map(torch.empty_like, like)), lib=_library)


@dataclasses.dataclass(frozen=True)
class _Use:
    """One call. Its carries are the op's operands, its results, and each region's arguments and results."""

    op: OpOverload
    constants: str
    counts: tuple[int, ...]
    arguments: Any = dataclasses.field(compare=False)
    """By name, with the position of its carry for each tensor."""

    def part(self, position: int) -> slice:
        return slice(sum(self.counts[:position]), sum(self.counts[: position + 1]))

    def replaced(self, carries: Sequence[Any], position: int, values: Sequence[Any]) -> tuple[Any, ...]:
        return (*carries[: self.part(position).start], *values, *carries[self.part(position).stop :])

    def on(self, carries: Sequence[Any]) -> dict[str, Any]:
        return pytree.tree_map_only(slice, lambda place: carries[place.start], self.arguments)


_uses: list[_Use] = []


def _lower(call: RegionCall) -> list[Any]:
    use, carries = _uses[call.operands[0]], call.carries
    definition = definition_of(use.op)
    if len(carries) != sum(use.counts):  # Functionalization has added one.
        raise BridgeError(f"a region of {definition.name} changes an outer tensor in place", fix="return the new value")
    op = definition.build(use.on(carries), [slot.type for slot in carries[use.part(1)]])
    end = definition.declaration.terminator or ""
    for k, region in enumerate(itertools.compress(op.regions, definition.declaration.regions), 1):

        def body(*arguments: ir.Value, k: int = k) -> list[ir.Value]:
            given = use.replaced(carries, 2 * k, list(map(hlo.Tensor, arguments)))
            values = ir_values(call.run(k, *given)[use.part(2 * k + 1)])
            return lists.packed(values) if origin_of(end) is Origin.OWN else values

        fill(region, [slot.type for slot in carries[use.part(2 * k)]], end, body)
    return list(use.replaced(carries, 1, list(map(hlo.Tensor, lists.result_values(op)))))


_DECLARED = register_region_op(
    RegionOp(
        "declared",
        evaluate=lambda call: call.run(0, *call.carries),
        lower=_lower,
        reverse=lambda it: it.pullback(it.scope, it.call.graphs[0], it.call.inputs, it.cotangents),
        operands=1,
        has_carries=True,
    )
)
"""Its first region computes the whole op. The others are the op's own, and serve only to build its IR."""


def _one_or_tuple(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _tensors(values: Any, role: str) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(values)
    if not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        raise BridgeError(f"{role} must be tensors", fix="pass and return tensors alone")
    return leaves


def _record(op: OpOverload, function: Callable[..., Any], regions: dict[str, Any], arguments: dict[str, Any]) -> Any:
    seen: dict[str, list[list[torch.Tensor]]] = {}

    def noted(name: str, *given: Any) -> Any:
        now = [_tensors(given, f"the arguments of {name}"), pytree.tree_leaves(results := regions[name](*given))]
        types = [[describe(x.shape, x.dtype) for x in each[0]] for each in (seen.setdefault(name, now), now)]
        if types[0] != types[1]:
            raise BridgeError(
                f"the region {name} is run on {types[0]} and on {types[1]}", fix="keep to one set of types"
            )
        return results

    fakes = rehearse(lambda: function(**arguments, **{name: functools.partial(noted, name) for name in regions}))
    if unused := [name for name in regions if name not in seen]:
        cause = f"{function.__name__} never runs its region {unused[0]} here, so the types of that are unknown"
        raise BridgeError(cause, fix="leave the op out where it has nothing to do")
    operands: list[torch.Tensor] = []

    def place(value: Any) -> Any:
        if type(value) is Number:  # An attribute needs its value.
            return value.__class__(value)
        if isinstance(value, torch.Tensor):
            operands.append(value)
        return slice(len(operands) - 1, None) if isinstance(value, torch.Tensor) else value

    places = pytree.tree_map(place, arguments)
    slots = [_tensors(fakes, "the results"), *(group for name in regions for group in seen[name])]
    use = _Use(op, repr(places), tuple(map(len, [operands, *slots])), places)
    _uses.extend([] if use in _uses else [use])

    def whole(*carries: Any) -> Any:
        return use.replaced(carries, 1, pytree.tree_leaves(function(**use.on(carries), **regions)))

    def own(k: int, region: Callable[..., Any], *carries: Any) -> Any:
        return use.replaced(carries, 2 * k + 1, pytree.tree_leaves(region(*carries[use.part(2 * k)])))

    bodies: list[Any] = [whole, *(functools.partial(own, k, region) for k, region in enumerate(regions.values(), 1))]
    zeros = [torch.zeros(fake.shape, dtype=fake.dtype) for group in slots for fake in group]
    results = capture_region_op(_DECLARED, [_uses.index(use)], bodies, (*operands, *zeros))
    return pytree.tree_unflatten(list(results[use.part(1)]), pytree.tree_structure(fakes))


@rule(torch.ops.bridge.run_region.default)
def _inline(out: Any, position: int, arguments: Sequence[hlo.Tensor], like: Any) -> list[hlo.Tensor]:
    op = _expanding.get()
    if list(op.regions[position].blocks[0].arguments.types) != [x.type for x in arguments]:
        raise BridgeError(f"region {position} of {op.name} has other arguments than its function passes")
    yielded = inline_region(op, position, [x.value for x in arguments])
    return [hlo.Tensor(value) for each in yielded for value in lists.unpacked([each])]


def _expand(function: Callable[..., Any], definition: OpDefinition, op: ir.Operation) -> list[Any]:
    """What the op's function computes, with a copy of a region for each time that it runs one."""
    declared = definition.declaration
    ends = [[terminator(block) for block in region] for region in op.regions]
    if [[end.name for end in each] for each in ends] != [[declared.terminator] * bool(x) for x in declared.regions]:
        raise BridgeError(
            f"the regions of {op.name} are not as declared, each one block that ends in {declared.terminator}"
        )
    types = [[tensor_of(value.type) for end in each for value in lists.operand_values(end)] for each in ends]

    def run(position: int, *arguments: torch.Tensor) -> Any:
        like = [torch.zeros(shape, dtype=dtype) for shape, dtype in types[position]]  # type: ignore[arg-type]
        return _one_or_tuple(torch.ops.bridge.run_region(position, list(arguments), like))

    regions = {name: functools.partial(run, k) for k, name in enumerate(declared.regions) if name}
    names = [name for name in inspect.signature(function).parameters if name not in regions]
    token = _expanding.set(op)
    try:
        return expand_by_torch(
            lambda *args, **kwargs: function(**dict(zip(names, args, strict=False)), **kwargs, **regions),
            definition,
            op,
        )
    finally:
        _expanding.reset(token)


def region_op(
    name: str,
    *,
    regions: Sequence[str | None],
    terminator: str,
    attributes: Mapping[str, Attribute | str] | None = None,
    constants: Mapping[str, str] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorator: make a function in torch ops the MLIR op `name`, whose regions are the parameters listed in `regions`.

    Callers pass Python functions for those. Each takes tensors, may close over others, and returns a tensor or a tuple,
    which the op `terminator` yields. The other parameters are annotated as for `torch.library.custom_op`. The function
    is the op's meaning: in eager, for gradients, and on a target that does not keep it. `attributes` and `constants`
    are as for `declare_op`. None in `regions` stands for one that stays empty.
    """
    require_name(name, "an op")
    filled = list(filter(None, regions))

    def define(function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function, eval_str=True)
        if not filled or not set(filled) <= signature.parameters.keys():
            raise BridgeError(f"regions must list parameters of {function.__name__}", fix='write regions=["body"]')

        def prototype(*args: Any, **kwargs: Any) -> Any:
            raise BridgeError(f"{name} cannot run without its regions", fix=f"call {function.__name__}")

        others = [parameter for parameter in signature.parameters.values() if parameter.name not in regions]
        prototype.__signature__ = signature.replace(parameters=others)  # type: ignore[attr-defined]
        try:
            qualified = "::".join(map(identifier, name.split(".", 1)))
            op = overload(torch.library.custom_op(qualified, prototype, mutates_args=()))
        except ValueError as error:
            fix = "annotate its parameters and its result as for torch.library.custom_op"
            raise BridgeError(f"{function.__name__} has no schema: {str(error).partition('. ')[0]}", fix=fix) from None
        typed = {argument: Attribute.of(kind) for argument, kind in (attributes or {}).items()}
        spelling = {"attributes": typed, "constants": dict(constants or {}), "terminator": terminator}
        declare(op, Declaration(name=name, regions=tuple(regions), **spelling))  # type: ignore[arg-type]
        register_expansion(op, functools.partial(_expand, function))

        def flat(region: Callable[..., Any], *given: Any) -> Any:
            return _one_or_tuple(_tensors(region(*given), f"the results of a region of {name}"))

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            (bound := signature.bind(*args, **kwargs)).apply_defaults()
            arguments = dict(bound.arguments)
            given = {region: functools.partial(flat, arguments.pop(region)) for region in filled}
            return _record(op, function, given, arguments) if is_capturing() else function(**arguments, **given)

        return call

    return define
