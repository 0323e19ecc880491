"""Replacing custom ops in the IR by the implementations that users registered."""

from __future__ import annotations

import contextlib
import hashlib
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch_mlir import ir

from bridge import hlo, kernels
from bridge.adapters.torch import FakeTensor, pytree
from bridge.capture.failures import explaining_failures
from bridge.errors import BridgeError, raising_line, summary
from bridge.graph.passes.decompose import decompose
from bridge.graph.passes.functionalize import functionalize
from bridge.graph.passes.manager import observing_graphs
from bridge.graph.tracing import trace
from bridge.ir.context import before
from bridge.ir.passes import register_pass
from bridge.ir.walk import dialect_of, walk
from bridge.lowering.from_jax import call_jax
from bridge.lowering.implementations import Implementation, Route, implementation_of
from bridge.lowering.importer import as_ir_value, check_results, import_graph
from bridge.lowering.sizes import Sizes
from bridge.lowering.table import rules
from bridge.ops.definition import OpDefinition, unbind, written_arguments
from bridge.ops.lists import replace_results, result_types
from bridge.ops.registry import definition_for, result_specs
from bridge.ops.verifier import fake_arguments, flat_results, has_static_types

_MAX_DEPTH = 32
_FIXED_SIZES = "export this stage with fixed sizes; calling the dynamic program works as it is"
_kernel_libraries: dict[tuple[object, str], kernels.Library] = {}


def _one_or_all(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else parts


@contextlib.contextmanager
def _fakes(op: ir.Operation, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Fake arguments. Tracing on them may find that two dynamic sizes are equal, and nothing else about them."""
    mode, fakes = fake_arguments(arguments)
    yield fakes
    assert mode.shape_env is not None
    for condition in (guard.expr for guard in mode.shape_env.guards):
        if not (condition.is_Equality and all(side.is_Symbol for side in condition.args)):
            raise BridgeError(f"the rule for {op.name} depends on the value of a dynamic size", fix=_FIXED_SIZES)


def _dynamic_specs(definition: OpDefinition, op: ir.Operation) -> list[hlo.Spec]:
    """The fake kernel says how the sizes of the results follow from those of the operands."""
    arguments, sizes = definition.read(op), Sizes()
    with _fakes(op, arguments) as fakes:
        args, kwargs = unbind(definition.op, fakes)
        with next(leaf for leaf in pytree.tree_leaves(fakes) if isinstance(leaf, FakeTensor)).fake_mode:
            results = flat_results(definition.op, fakes, definition.op(*args, **kwargs))
    for fake, value in zip(pytree.tree_leaves(fakes), pytree.tree_leaves(arguments), strict=True):
        sizes.learn(fake, value)
    return sizes.spec(results)


def expand_by_torch(function: Callable[..., Any], definition: OpDefinition, op: ir.Operation) -> list[Any]:
    """Build the ops of a function in torch ops, on the arguments of `op`."""
    arguments = definition.read(op)

    def run(**fakes: Any) -> list[Any]:
        args, kwargs = unbind(definition.op, fakes)
        return flat_results(definition.op, fakes, function(*args, **kwargs))

    with _fakes(op, arguments) as fakes, explaining_failures():
        traced = trace(run, (), fakes)
    graph, changed = functionalize(traced.graph)
    inputs = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, hlo.Tensor)]
    owners = [name for name, value in arguments.items() for x in pytree.tree_leaves(value) if isinstance(x, hlo.Tensor)]
    if culprits := {owners[position] for position in changed} - set(written_arguments(definition.op)):
        cause = f"the lowering of {definition.op} changes {', '.join(sorted(culprits))} in place, but the op does not"
        raise BridgeError(cause, fix="change a .clone(), or declare the mutation in the op's schema")
    with observing_graphs(None):
        results = import_graph(decompose(graph, rules), inputs)
    return [as_ir_value(result) for result in results[: len(results) - len(changed)]]


def _by_builder(function: Callable[..., Any], definition: OpDefinition, op: ir.Operation) -> Any:
    args, kwargs = unbind(definition.op, definition.read(op))
    specs = result_specs(op) if has_static_types(op) else _dynamic_specs(definition, op)
    return function(_one_or_all(specs), *args, **kwargs)


def _by_jax(function: Callable[..., Any], definition: OpDefinition, op: ir.Operation) -> list[hlo.Tensor]:
    args, kwargs = unbind(definition.op, definition.read(op))
    return call_jax(function, *args, **kwargs)


def _by_kernel(function: Callable[..., Any], definition: OpDefinition, op: ir.Operation) -> list[hlo.Tensor]:
    """One kernel for each distinct signature, with the shapes and attributes as constants."""
    operands: list[hlo.Tensor] = []

    def loader(tensor: hlo.Tensor) -> Callable[[kernels.Frame], Any]:
        position, spec, is_number = len(operands), hlo.Spec(tensor.shape, tensor.dtype), isinstance(tensor, hlo.Scalar)
        operands.append(tensor)

        def load(frame: kernels.Frame) -> Any:
            buffer = kernels.Buffer(frame.operand(position, spec.dtype), spec.shape)
            return buffer[0] if is_number else buffer

        return load

    arguments, specs = definition.read(op), result_specs(op)
    loaders = pytree.tree_map_only(hlo.Tensor, loader, arguments)

    def kernel(frame: kernels.Frame) -> None:
        args, kwargs = unbind(definition.op, pytree.tree_map(lambda x: x(frame) if callable(x) else x, loaders))
        outs = [kernels.Buffer(frame.result(k, spec.dtype), spec.shape) for k, spec in enumerate(specs)]
        function(_one_or_all(outs), *args, **kwargs)

    key = function, repr((op.name, arguments, specs))
    if key not in _kernel_libraries:
        name = f"{op.name}.{hashlib.sha256(key[1].encode()).hexdigest()[:8]}"
        while kernels.library_for(f"{name}.run"):  # The op's kernel was replaced.
            name += "_"
        library = kernels.Library(name, {"run": kernel})
        library.generate()
        _kernel_libraries[key] = library
    return hlo.custom_call(_kernel_libraries[key].target("run"), result_types(op), operands, has_side_effect=not specs)


_ROUTES: dict[Route, Callable[..., Any]] = {
    Route.TORCH: expand_by_torch,
    Route.BUILDER: _by_builder,
    Route.JAX: _by_jax,
    Route.KERNEL: _by_kernel,
    Route.REGIONS: operator.call,
}


def _expand(op: ir.Operation, definition: OpDefinition, implementation: Implementation) -> None:
    source = f"the {implementation.route.value} rule for {definition.op}"
    with before(op):
        is_static = has_static_types(op)
        if not is_static and implementation.route in (Route.JAX, Route.KERNEL, Route.REGIONS):
            raise BridgeError(f"{source} needs fixed sizes", fix=_FIXED_SIZES)
        specs = result_specs(op) if is_static else result_types(op)
        try:
            results = _ROUTES[implementation.route](implementation.function, definition, op)
        except BridgeError:
            raise
        except Exception as error:
            raise BridgeError(f"{source} raised {summary(error)}", where=raising_line(error)) from error
        check_results(source, specs, results)
    replace_results(op, [result for result in pytree.tree_leaves(results) if result is not None])


def expand_custom_ops(
    module: ir.Operation,
    *,
    native: bool,
    keeps: Collection[str] = (),
    only: Callable[[ir.Operation], bool] | None = None,
) -> None:
    """Apply the rules, but to the dialects that it `keeps`. One may use other custom ops, so this goes on."""
    for _ in range(_MAX_DEPTH):
        pending = [
            (op, definition, implementation)
            for op in walk(module)
            if (definition := definition_for(op))
            and dialect_of(op) not in keeps
            and (only is None or only(op))
            and (implementation := implementation_of(definition.op, native=native))
        ]
        if not pending:
            return
        name = pending[0][1].op
        for entry in pending:
            _expand(*entry)
    raise BridgeError(f"the lowering of {name} leads back to that op", fix="write it in other ops")


@register_pass("lower-custom-ops")
def lower_custom_ops(module: ir.Operation) -> None:
    """Apply the registered torch, builder and JAX rules."""
    expand_custom_ops(module, native=False)


@register_pass("lower-custom-ops-native")
def lower_custom_ops_native(module: ir.Operation) -> None:
    """Apply the registered rules, preferring native kernels."""
    expand_custom_ops(module, native=True)
