"""Building the StableHLO of a JAX function in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_mlir import ir

from bridge import hlo
from bridge.adapters.torch import pytree
from bridge.errors import BridgeError
from bridge.ir.dtypes import numpy_dtype
from bridge.ir.passes import run_passes
from bridge.ir.walk import blocks, main_function, operations, replace, walk


def call_jax(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[hlo.Tensor]:
    """Inline a JAX function, which gets an array for each `hlo.Tensor`, and return its flat results.

    Shapes must be static.
    """
    import jax  # It is slow to import, and most programs do without it.

    leaves, spec = pytree.tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, hlo.Tensor)]
    if not all(tensor.type.has_static_shape for tensor in tensors):
        raise BridgeError("a JAX function cannot take a tensor of dynamic shape", fix="make its sizes static")

    def flat(*arrays: Any) -> Any:
        remaining = iter(arrays)
        call = pytree.tree_unflatten([next(remaining) if isinstance(x, hlo.Tensor) else x for x in leaves], spec)
        return function(*call[0], **call[1])

    shapes = [jax.ShapeDtypeStruct(tensor.shape, numpy_dtype(tensor.dtype)) for tensor in tensors]
    with jax.enable_x64(True):
        # jaxlib has its own copy of MLIR, so the module crosses as text. An export, unlike a plain lowering, keeps its
        # constants inside, and does without StableHLO's newest ops.
        text = jax.export.export(jax.jit(flat, keep_unused=True), platforms=["cpu"])(*shapes).mlir_module()
    module = ir.Operation.parse(text).operation
    run_passes(module, ["stablehlo-legalize-composite-to-call", "inline{default-pipeline=}"])
    return _splice(main_function(module), tensors)


def _from_parts(constant: ir.Operation) -> hlo.Tensor:
    """A complex constant as two real ones. MLIR's Python bindings show a complex attribute only as text."""
    value = hlo.Tensor(constant.result)
    literal = constant.get_asm(use_local_scope=True).partition("dense<")[2].partition(">")[0]
    shape = () if literal.startswith("(") else value.shape
    pairs = hlo.tensor_type((*shape, 2), value.dtype.to_real())
    elements = ir.Attribute.parse(f"dense<{literal.replace('(', '[').replace(')', ']')}> : {pairs}")
    parts = hlo.create("constant", pairs, [], value=elements)
    return hlo.broadcast_to(hlo.make_complex(*(hlo.pick(parts, len(shape), k) for k in (0, 1))), value.shape)


def _splice(function: ir.Operation, inputs: list[hlo.Tensor]) -> list[hlo.Tensor]:
    """Move a function's ops to the insertion point."""
    for op in walk(function):
        if op.name == "stablehlo.custom_call":
            raise BridgeError(
                f"the JAX function needs the custom call {op.attributes['call_target_name'].value}",
                fix="write it without that routine, or let the op call back to PyTorch",
            )
        op.location = ir.Location.current
    for op in list(walk(function)):
        if op.name == "stablehlo.constant" and isinstance(op.result.type.element_type, ir.ComplexType):
            with ir.InsertionPoint(op):
                replace(op, [_from_parts(op).value])
    (block,) = blocks(function)
    for argument, tensor in zip(block.arguments, inputs, strict=True):
        argument.replace_all_uses_with(tensor.value)
    *ops, end = operations(block)
    for op in ops:
        ir.InsertionPoint.current.insert(op.detach_from_parent().operation)
    results = [hlo.Tensor(value) for value in end.operands]
    end.erase()
    return results
