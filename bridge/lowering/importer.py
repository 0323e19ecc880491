"""The walk over an FX graph that builds the hybrid IR."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.dialects import func

from bridge import hlo
from bridge.adapters.torch import OpOverload, is_custom, pytree
from bridge.capture.captured import Captured
from bridge.capture.convention import ir_name
from bridge.errors import BridgeError, summary
from bridge.graph.nodes import bound_inputs, example, placeholders, run_graph
from bridge.graph.passes.decompose import decompose
from bridge.graph.passes.functionalize import WithoutMutation, mutating_op
from bridge.graph.passes.manager import run_graph_passes
from bridge.graph.passes.outline import Outline
from bridge.graph.regions import region_ops
from bridge.ir.context import located, location
from bridge.ir.walk import operations
from bridge.lowering import signature
from bridge.lowering.sizes import Sizes, known_number, require_known_shapes
from bridge.lowering.table import rules
from bridge.ops.definition import bind, unbind
from bridge.ops.lists import result_values
from bridge.ops.opaque import Opaque, wrap
from bridge.ops.registry import build_op, definition_of
from bridge.ops.verifier import number_dtype

aten = torch.ops.aten
_SAME_VALUE = {aten.alias.default, aten.detach.default, aten.contiguous.default}


@dataclasses.dataclass(frozen=True)
class Subgraph:
    """What a rule gets for a branch or a loop body. Calling it builds the graph at the insertion point."""

    graph: fx.Graph
    sizes: Sizes

    def __call__(self, *inputs: Any) -> list[Any]:
        return import_graph(self.graph, inputs, self.sizes)


def as_ir_value(value: Any) -> Any:
    """A Python number as the 0-d tensor that stands for it; anything else as it is."""
    return hlo.Scalar(hlo.constant(value).value) if isinstance(value, bool | int | float | complex) else value


def _typed_like(fake: Any, value: Any) -> Any:
    """`value` as an `hlo.Scalar` where `fake` is a number, and as an `hlo.Tensor` where it is a tensor."""
    if isinstance(value, list | tuple):
        return tuple(_typed_like(*pair) for pair in zip(fake, value, strict=True))  # So that each item is visited.
    if not isinstance(value, hlo.Tensor):
        return value
    return hlo.Tensor(value.value) if isinstance(fake, torch.Tensor) else hlo.Scalar(value.value)


def _custom_op(target: OpOverload | WithoutMutation, out: Any, args: Any, kwargs: Any) -> Any:
    op = mutating_op(target)
    definition = definition_of(op)
    specs, nesting = pytree.tree_flatten(out)
    types = [definition.result_type(k, spec) for k, spec in enumerate(filter(None, specs))]
    results = map(wrap, result_values(definition.build(bind(op, args, kwargs), types)))
    return pytree.tree_unflatten([spec and next(results) for spec in specs], nesting)


def _opaque_operand(target: Any, opaque: Opaque) -> Opaque:
    if target is aten.clone.default:
        return build_op(opaque.kind.copy, [opaque.type], opaque)[0]
    if target in _SAME_VALUE:
        return opaque
    noun = opaque.kind.noun
    raise BridgeError(f"{target} is applied to a {noun}, whose contents are private", fix=f"use the {noun}'s own ops")


def check_results(source: str, specs: Any, results: Any) -> None:
    """Raise unless a rule's results have the types that capture promised. `source` names the rule."""
    wanted = [getattr(spec, "type", spec) for spec in pytree.tree_leaves(specs) if spec is not None]
    given = [getattr(result, "type", result) for result in pytree.tree_leaves(results) if result is not None]
    if wanted != given:
        listed = [", ".join(map(str, types)) or "nothing" for types in (given, wanted)]
        cause = f"{source} gives {listed[0]}, but the op gives {listed[1]}"
        raise BridgeError(cause, fix="make the rule and the op's fake kernel agree")


def _lower(node: fx.Node, args: Any, kwargs: Any, sizes: Sizes) -> Any:
    target, fake = node.target, node.meta.get("val")
    if not isinstance(target, OpOverload | WithoutMutation) and (number := known_number(fake)) is not None:
        return number
    if op := region_ops.get(target):
        results = op.lower(op.parse(args))
        for name, value in (node.meta.get("attributes") or {}).items():
            built = [made for made in operations(ir.InsertionPoint.current.block) if made.name in op.ir_ops]
            built[-1].attributes[name] = hlo.attribute(value)
        return results
    if target not in rules:
        assert is_custom(target) or isinstance(target, WithoutMutation)
        return _custom_op(target, sizes.spec(fake), args, kwargs)  # type: ignore[arg-type]
    if not isinstance(target, OpOverload):
        return rules[target](sizes.spec(fake), *args, **kwargs)
    for leaf in pytree.tree_leaves((args, kwargs)):
        if isinstance(leaf, Opaque):
            return _opaque_operand(target, leaf)
    out = sizes.spec(fake)
    args, kwargs = unbind(target, bind(target, args, kwargs))
    try:
        result = rules[target](out, *args, **kwargs)
    except (TypeError, ValueError, AttributeError, AssertionError) as error:
        operands = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, hlo.Tensor)]
        if all(x.type.has_static_shape and not isinstance(x, hlo.Scalar) for x in operands):
            raise
        cause = f"the rule for {target} needs sizes and numbers that are fixed ({summary(error)})"
        raise BridgeError(cause, fix="export the program with fixed sizes") from error
    if number_dtype(result) is None:
        check_results(f"the rule for {target}", out, result)
    return result


def import_graph(graph: fx.Graph, inputs: Sequence[Any], outer: Sizes | None = None) -> list[Any]:
    """Build a decomposed graph at the insertion point, and return its outputs."""
    sizes, given, values = Sizes(outer), bound_inputs(graph, inputs), dict[fx.Node, Any]()

    def read(argument: Any) -> Any:
        if isinstance(argument, torch.SymInt):  # A gradient names the sizes of its forward program.
            size = sizes.size(argument)
            return size if isinstance(size, int) else hlo.Scalar(size.value)
        return values[argument] if isinstance(argument, fx.Node) else argument

    def visit(node: fx.Node) -> Any:
        fake = example(node)
        if node in given:
            value = given[node]
        else:
            # A constant has the line of its first use.
            line = next(filter(None, (n.meta.get("line") for n in (node, *node.users))), None)
            calls = node.meta.get("modules")
            with located(line, location(line, calls[-1].path) if calls and calls[-1].path else None):
                if node.meta.get("is_table"):
                    value = hlo.table(fake)
                elif node.op == "get_attr":
                    value = Subgraph(fake, sizes) if isinstance(fake, fx.Graph) else hlo.constant(fake)
                else:
                    value = _lower(node, *fx.node.map_aggregate((node.args, node.kwargs), read), sizes)
        sizes.learn(fake, value := _typed_like(fake, value))
        return value

    return run_graph(graph, values, visit)


def _argument_type(fake: Any) -> ir.Type:
    if not isinstance(fake, torch.Tensor):
        raise BridgeError(f"an input is a {type(fake).__name__}", fix="pass it as a tensor")
    return hlo.tensor_type(
        [size if known_number(size) is None else known_number(size) for size in fake.shape], fake.dtype
    )


def import_program(captured: Captured, keep_whole: Sequence[Any] = ()) -> ir.Operation:
    """The module for a captured program, unverified."""
    require_known_shapes(captured.graph)
    graph = decompose(run_graph_passes(captured.graph, [Outline(keep_whole)]), rules)
    lines = [node.meta["line"] for node in graph.nodes if node.meta.get("line")]
    module = ir.Operation.create("builtin.module", regions=1, ip=False).operation
    types = [_argument_type(node.meta["val"]) for node in placeholders(graph)]
    names = [*captured.convention.tensors, *captured.weights]
    with location(next(iter(lines), None)) as start:
        main = func.FuncOp("main", (types, []), ip=ir.InsertionPoint(module.regions[0].blocks.append()))
        block = main.add_entry_block([ir.Location.name(ir_name(name), start) for name in names])
    with ir.InsertionPoint(block), location(lines[-1] if lines else None):
        results = [
            as_ir_value(value) for value in import_graph(graph, [wrap(argument) for argument in block.arguments])
        ]
        for result in results:
            if isinstance(result, Opaque):
                cause = f"the program returns a {result.kind.noun}, which exists only inside it"
                raise BridgeError(cause, fix="return what you read from it").at(lines[-1])
        func.ReturnOp([result.value for result in results])
    first_written = len(results) - len(captured.written)
    inputs: list[dict[str, Any]] = [{} for _ in captured.convention.tensors]
    for position, entry in enumerate(inputs):
        entry.update({signature.LAYOUT: captured.layouts[position]} if position in captured.layouts else {})
    if captured.sizes is not None:
        for entry, kind, shape in zip(inputs, types, captured.sizes.shapes, strict=False):
            entry.update({} if kind.has_static_shape else {signature.SHAPE: signature.strings(shape)})
        module.attributes[signature.CONDITIONS] = signature.strings(
            [*captured.sizes.ranges, *captured.sizes.assumptions]
        )
    own = results[: first_written - len(captured.convention.counts)]
    signature.declare(
        main.operation,
        inputs + [{signature.WEIGHT: name} for name in captured.weights],
        [{signature.NUMBER: True} if isinstance(result, hlo.Scalar) else {} for result in own]
        + [{signature.COUNT: place} for place in captured.convention.counts]
        + [{signature.WRITES: position} for position in captured.written],
    )
    return module
