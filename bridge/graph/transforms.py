"""The nodes that say how to differentiate, batch or outline a part of a graph. None is left when it runs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bridge.errors import BridgeError
from bridge.graph.regions import RegionCall, RegionOp, register_region_op

_library = torch.library.Library("bridge", "FRAGMENT")


def _define(schema: str, fake: Any) -> Any:
    name = _library.define(schema)
    torch.library.register_fake(f"bridge::{name}", fake, lib=_library)
    return getattr(torch.ops.bridge, name).default


def _like(tensors: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


VJP = _define(
    "vjp(Tensor[] outputs, Tensor[] inputs, Tensor[] cotangents, bool must_depend, bool for_jvp) -> Tensor[]",
    lambda outputs, inputs, *_: _like(inputs),
)
"""The gradients of `inputs`, which are earlier values of the graph. It may be part of a `jvp`."""
JVP = _define("jvp(Tensor[] outputs, Tensor[] inputs, Tensor[] tangents) -> Tensor[]", lambda ys, *_: _like(ys))
"""The tangents of `outputs`."""
UNBATCH = _define("unbatch(Tensor[] batches) -> Tensor[]", lambda xs: [x.new_empty(x.shape[1:]) for x in xs])
"""Starts a `vmap`: one member of each batch, along its first dimension."""
REBATCH = _define(
    "rebatch(Tensor[] members, Tensor first, SymInt size, str randomness) -> Tensor[]",
    lambda members, first, size, randomness: [x.new_empty(size, *x.shape) for x in members],
)
"""Ends the `vmap` whose `UNBATCH` gave `first`."""
MARKS = (VJP, JVP, UNBATCH, REBATCH)
CHECKPOINT = _define("checkpoint(bool starts) -> ()", lambda starts: None)
"""Stands before and after the ops that a backward program is to run again, rather than save their values."""
_library.impl("checkpoint", lambda starts: None, "CompositeExplicitAutograd")
MODULE_OPERANDS = _define("module_operands(Tensor[] tensors) -> ()", lambda tensors: None)
"""Starts a call of a module that is kept whole. It has the module's arguments, parameters and buffers."""
_library.impl("module_operands", lambda tensors: None, "CompositeExplicitAutograd")


def _only_in_gradients(call: RegionCall) -> Any:
    raise BridgeError(f"{call.op.name} has a meaning only while a gradient is being built")


def _keep_results(scope: Any, call: RegionCall) -> tuple[list[Any], list[Any]]:
    results = call.add_to(scope, [value.meta["val"] for value in call.carries])
    return results, results


def _reverse_by_region(reversal: Any) -> list[Any]:
    call, (count, sources, is_once) = reversal.call, reversal.call.operands
    if len(call.carries) != 2 * count + sources:  # Functionalization has added one.
        raise BridgeError("the backward method of an autograd.Function changes a tensor in place", fix="change a copy")
    if is_once and reversal.creates_graph:
        raise BridgeError("a backward method that is once_differentiable has no derivative", fix="remove the decorator")
    pairs = zip(reversal.cotangents[:count], call.carries, strict=False)
    cotangents = [given or reversal.scope.call(torch.zeros_like, result) for given, result in pairs]
    inputs = [*reversal.residuals[:count], *cotangents, *call.inputs[2 * count :]]
    gradients = reversal.scope.inline(call.graphs[0], inputs)[2 * count :]
    return [*[None] * (2 * count), *gradients, *[None] * len(call.captures)]


CUSTOM_GRADIENT = register_region_op(
    RegionOp(
        "custom_gradient",
        _only_in_gradients,
        _only_in_gradients,
        _reverse_by_region,
        operands=3,
        has_carries=True,
        forward=_keep_results,
        is_custom_gradient=True,
    )
)
"""Returns its carries: some outputs, a slot for each, and the inputs that they come from.

Its region takes the outputs' cotangents in the slots, and returns gradients in place of the inputs. The operands are
the numbers of outputs and of inputs, and whether the region may not be differentiated.
"""
HOOK = register_region_op(RegionOp("hook", _only_in_gradients, _only_in_gradients, operands=1, has_carries=True))
"""Its region replaces the cotangent of its operand, which it takes as its one carry."""


def _reverse_original(reversal: Any) -> list[Any]:
    call = reversal.call
    return reversal.pullback(reversal.scope, call.graphs[1], call.inputs, reversal.cotangents)


FUSED = register_region_op(RegionOp("fused", lambda call: call.run(0), lambda call: call.run(0), _reverse_original))
"""Runs its first region, a pattern's replacement. Its gradient is that of the second, which has what was replaced."""
