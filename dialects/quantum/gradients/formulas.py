"""Gradients of noise, of any order, from each op's formula on the state that was saved before it.

A channel cannot be undone. So the cotangent of a mixed register is no pair, but a plain tensor like its `entries`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from bridge import ext
from dialects.quantum.gradients import differentiable
from dialects.quantum.ir import ops, validation
from dialects.quantum.ir.definition import FORMULAS
from dialects.quantum.ir.register import Layout

Tensor = torch.Tensor
quantum = torch.ops.quantum


def save(q: Tensor) -> Tensor:
    return (ops.entries if Layout.of(q).is_mixed else ops.state)(q)


def restore(saved: Tensor) -> Tensor:
    return (ops.load if saved.is_complex() else ops.load_entries)(saved)


def zero(saved: Tensor) -> Tensor:
    if not saved.is_complex():
        return torch.zeros_like(saved)
    return (differentiable.start_pair if ext.is_creating_graph() else quantum.start_pair.default)(saved)


def add(cotangent: Tensor, other: Tensor) -> Tensor:
    if cotangent.shape[-1] > 2:
        return cotangent + other
    return (differentiable.add_pairs if ext.is_creating_graph() else quantum.add_pairs.default)(cotangent, other)


def _bound_formula(op: Any, results: Any) -> Callable[..., Tensor]:
    return functools.partial(FORMULAS[op], *results[1:])


def through_mixed(op: Any, cotangents: Any, results: Any, q: ext.OpaqueOperand, **arguments: Any) -> Mapping[str, Any]:
    """The rule of any op on a mixed register."""
    validation.no_shots(arguments.get("shots"))
    found = differentiable.by_formula(_bound_formula(op, results), cotangents[0], q.saved, **arguments)
    return found if q.cotangent is None else found | {"q": q.cotangent + found["q"]}


def through_jump(op: Any, cotangents: Any, results: Any, q: ext.OpaqueOperand, **arguments: Any) -> Mapping[str, Any]:
    """The rule of a channel on a pure register, given the terms that were drawn."""
    pair = cotangents[0]
    after = differentiable.halves(pair)[1] if ext.is_creating_graph() else quantum.read_cotangent.default(pair)
    cotangent = torch.stack([after.real, after.imag], -1)
    found = differentiable.by_formula(_bound_formula(op, results), cotangent, q.saved, **arguments)
    return found | {"q": differentiable.add_cotangent(zero(q.saved), found["q"])}
