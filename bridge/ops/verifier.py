"""Verifying a custom op in the IR against its own fake kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch_mlir import ir

from bridge import hlo
from bridge.adapters.torch import FakeTensorMode, dynamic_size, pytree
from bridge.errors import BridgeError, summary
from bridge.ir.dtypes import torch_dtype
from bridge.ir.walk import operand_types
from bridge.ops.definition import OpDefinition, unbind, written_arguments
from bridge.ops.lists import operand_values, result_types
from bridge.ops.opaque import Opaque, opaque_kind, type_parameters

_MAX_REMEMBERED = 100_000
_EXAMPLE_SIZE = 1009  # For every dynamic size, so that any two may turn out equal.
_NUMBER_DTYPES = (
    (bool | torch.SymBool, torch.bool),
    (int | torch.SymInt, torch.int64),
    (float | torch.SymFloat, torch.float64),
    (complex, torch.complex128),
)


def number_dtype(number: object) -> torch.dtype | None:
    """The dtype of the 0-d tensor that holds a Python number in the IR."""
    return next((dtype for kind, dtype in _NUMBER_DTYPES if isinstance(number, kind)), None)


def tensor_of(kind: ir.Type) -> tuple[list[int | None], torch.dtype]:
    """The shape and dtype that a value of this type has in PyTorch."""
    if opaque := opaque_kind(kind):
        shape, dtype = opaque.to_tensor(*type_parameters(kind))
        return list(shape), dtype
    if not isinstance(kind, ir.RankedTensorType):
        raise BridgeError(f"{kind} is not a tensor type")
    return [size if size >= 0 else None for size in kind.shape], torch_dtype(kind.element_type)


def fake_arguments(arguments: dict[str, Any]) -> tuple[FakeTensorMode, dict[str, Any]]:
    """An op's arguments with fake tensors and symbolic numbers in place of IR values."""
    shapes = ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    symbols: dict[torch.dtype, Any] = {
        torch.bool: shapes.create_unbacked_symbool,
        torch.int64: shapes.create_unbacked_symint,
    }

    def fake(value: hlo.Tensor | Opaque) -> Any:
        if isinstance(value, hlo.Scalar):
            return symbols.get(value.dtype, shapes.create_unbacked_symfloat)()
        shape, dtype = tensor_of(value.type)
        return torch.empty([dynamic_size(shapes, _EXAMPLE_SIZE) if n is None else n for n in shape], dtype=dtype)

    with mode, shapes.ignore_fresh_unbacked_symbols():
        return mode, pytree.tree_map_only((hlo.Tensor, Opaque), fake, arguments)


def has_static_types(op: ir.Operation) -> bool:
    types = [*(value.type for value in operand_values(op)), *result_types(op)]
    return all(None not in tensor_of(kind)[0] for kind in types)


def flat_results(op: Any, arguments: dict[str, Any], returned: Any) -> list[Any]:
    """What a call gave, in the order of the MLIR op's results."""
    written = [arguments[name] for name in written_arguments(op)]
    return [leaf for leaf in pytree.tree_leaves([returned, written]) if leaf is not None]


def _verify(definition: OpDefinition, op: ir.Operation) -> None:
    arguments = definition.read(op)
    if definition.declaration.verify:
        args, kwargs = unbind(definition.op, arguments)
        definition.declaration.verify(*args, **kwargs)
    if not has_static_types(op) or definition.declaration.regions:  # Those are checked as they are inlined.
        return
    mode, fakes = fake_arguments(arguments)
    args, kwargs = unbind(definition.op, fakes)
    with mode:
        results = flat_results(definition.op, fakes, definition.op(*args, **kwargs))
    types = result_types(op)
    if len(results) != len(types):
        raise BridgeError(f"it has {len(results)} results, not {len(types)}")
    for position, (fake, kind) in enumerate(zip(results, types, strict=True)):
        shape, dtype = (fake.shape, fake.dtype) if isinstance(fake, torch.Tensor) else ((), number_dtype(fake))
        if dtype is None or not hlo.is_static(shape):
            raise BridgeError(f"the shape of result {position} depends on the data")
        expected = definition.result_type(position, hlo.Spec(tuple(shape), dtype))
        if kind != expected:
            raise BridgeError(f"result {position} has type {expected}, not {kind}")


def attach_verifier(name: str, definition_for: Callable[[ir.Operation], Any]) -> None:
    verified: set[object] = set()

    class Verifier:
        @staticmethod
        def verify_invariants(op: ir.OpView) -> bool:
            # MLIR verifies after every pass, and programs repeat few distinct ops.
            constants, definition = op.attributes, definition_for(op.operation)
            key = (*operand_types(op), None, *op.results.types, *constants.items(), definition.op)
            if key in verified:
                return True
            try:
                _verify(definition, op.operation)
            except Exception as error:
                cause = error.cause if isinstance(error, BridgeError) else summary(error)
                op.location.emit_error(f"'{definition.name}': {cause}")
                return False
            if len(verified) >= _MAX_REMEMBERED:
                verified.clear()
            verified.add(key)
            return True

    ir.DynamicOpTrait.attach(name, Verifier)
