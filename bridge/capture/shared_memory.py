"""Capturing for inputs that share memory, so that a change of one shows in the others as it does in eager.

The program gets them as distinct tensors. It copies each group into one buffer, works on views of that, and returns
the changed ones as further results, which the caller copies back.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from bridge.adapters.torch_state import autograd_base
from bridge.capture.weights import Weights
from bridge.errors import BridgeError
from bridge.graph.aliasing import overlap


class Member(NamedTuple):
    """Where one tensor lies in its group's memory, in elements."""

    position: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def within(self, memory: torch.Tensor) -> torch.Tensor:
        """This member as a view of its group's memory. Each `unfold` splits off one dimension, outermost first."""
        order = sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])
        view = memory[self.offset : self.end]
        for dim in order:
            size, step = self.shape[dim], self.strides[dim]
            view = view.unfold(-1, view.shape[-1] - (size - 1) * step, max(step, 1))
        return view.squeeze(-1).movedim(tuple(range(len(order))), tuple(order)).expand(self.shape)

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))


@dataclasses.dataclass(frozen=True)
class Sharing:
    """How a call's tensors and weights overlap. Equal for calls that one capture serves."""

    groups: tuple[tuple[Member, ...], ...]
    changed: tuple[int, ...]
    """The positions of the members that the program changes."""
    tensors: Sequence[torch.Tensor] = dataclasses.field(compare=False)

    @staticmethod
    def of(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> Sharing:
        """Group each tensor at a position in `written` with those that it overlaps."""
        groups: list[set[int]] = []
        for position in written:
            group = {k for k, other in enumerate(tensors) if overlap(tensors[position], other)}
            if len(group) > 1:
                groups = [*(g for g in groups if not g & group), group.union(*(g for g in groups if g & group))]
        members = tuple(_members(tensors, sorted(group)) for group in groups)
        return Sharing(members, tuple(k for k in written if any(k in group for group in groups)), tensors)

    def views(self, inputs: Sequence[torch.Tensor], weights: Weights) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """While capturing: the inputs as the program is to see them, and the views of the `changed` members."""
        views: dict[int, torch.Tensor] = {}
        for group in self.groups:
            fakes = [
                inputs[m.position] if m.position < len(inputs) else weights.fake_of(self.tensors[m.position])
                for m in group
            ]
            views.update(zip((member.position for member in group), _on_one_buffer(group, fakes), strict=True))
        weights.fakes.update((id(self.tensors[k]), view) for k, view in views.items() if k >= len(inputs))
        return [views.get(k, fake) for k, fake in enumerate(inputs)], [views[k] for k in self.changed]

    def write_back(self, values: Sequence[torch.Tensor]) -> None:
        """Copy the program's last results into the `changed` tensors."""
        targets = (self.tensors[position] for position in self.changed)
        targets = (x.detach() if x.is_leaf and x.requires_grad else x for x in targets)
        list(map(torch.Tensor.copy_, list(targets), values[-len(self.changed) :]))  # Ctrl-C cannot come in between.


def require_apart(read: Iterable[torch.Tensor], written: Sequence[torch.Tensor]) -> None:
    """Refuse a program whose Python has read the values of a tensor that it changes through another."""
    if any(tensor is not other and overlap(tensor, other) for tensor in read for other in written):
        cause = "Python reads the values of a tensor that shares memory with one that the program changes"
        raise BridgeError(cause, fix="keep a .clone() of one of them, or compute with the tensor itself")


def _members(tensors: Sequence[torch.Tensor], positions: Sequence[int]) -> tuple[Member, ...]:
    group = [tensors[position] for position in positions]
    start, size = min(x.data_ptr() for x in group), group[0].itemsize
    fix = "pass a .clone() for one of them"
    if len({(x.dtype, x.is_conj(), x.is_neg(), (x.data_ptr() - start) % size) for x in group}) > 1:
        raise BridgeError("the program changes an input whose memory another input reads as other numbers", fix=fix)
    is_training = torch.is_grad_enabled() and any(x.requires_grad for x in group)
    if is_training and len({(id(autograd_base(x)), x.requires_grad) for x in group}) > 1:
        raise BridgeError("the program changes an input that shares memory, but not a gradient, with another", fix=fix)
    offsets = ((x.data_ptr() - start) // size for x in group)
    return tuple(Member(k, at, tuple(x.shape), x.stride()) for k, at, x in zip(positions, offsets, group, strict=True))


def _on_one_buffer(group: Sequence[Member], fakes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if len({member[1:] for member in group}) == 1:
        return [functools.reduce(torch.Tensor.copy_, fakes[1:], fakes[0].clone())] * len(group)
    size = max(member.end for member in group)
    buffer, places = fakes[0].new_zeros(size), torch.arange(size)
    for member, fake in zip(group, fakes, strict=True):
        # An expanded member has each element once.
        once = tuple(slice(None) if step else slice(1) for step in member.strides)
        buffer = buffer.index_put((member.within(places)[once],), fake[once])
    return [member.within(buffer) for member in group]
