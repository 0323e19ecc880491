"""Groups of ops that a backend runs, and the op by which a program on `cpu` calls one."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch_mlir import ir

from bridge.backends.interface import Backend
from bridge.backends.reduction import Spec
from bridge.lowering.stages import Stages
from bridge.ops.registry import declare_op
from bridge.runtime.executable import Executable
from bridge.runtime.mailbox import CpuExecutable
from bridge.targets.cpu import require_runnable

Item = TypeVar("Item")


@dataclasses.dataclass(eq=False)
class Part:
    """One group of ops on the backend."""

    run: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
    results: list[Spec]


_parts: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()
_keys = itertools.count()
_library = torch.library.Library("bridge", "FRAGMENT")
_library.define("offload(int part, Tensor[] inputs) -> Tensor[]")
_library.impl("offload", lambda part, inputs: _parts[part].run(inputs), "CompositeExplicitAutograd")
torch.library.register_fake(
    "bridge::offload", lambda part, _: [torch.empty(y.shape, dtype=y.dtype) for y in _parts[part].results], lib=_library
)
OFFLOAD = torch.ops.bridge.offload.default
declare_op(OFFLOAD, is_random=lambda **_: False)


def groups(
    items: Iterable[Item], is_supported: Callable[[Item], bool], must_wait: Callable[[Item, list[Item]], bool]
) -> Iterator[tuple[list[Item], Item]]:
    """Each group, and the item that it goes in front of. Supported items are put off until another `must_wait`."""
    pending: list[Item] = []
    for item in items:
        if is_supported(item):
            pending.append(item)
        elif pending and must_wait(item, pending):
            yield pending, item
            pending = []


@dataclasses.dataclass
class Partition:
    backend: Backend
    parts: list[Part] = dataclasses.field(default_factory=list)
    places: dict[bool, set[str]] = dataclasses.field(default_factory=lambda: collections.defaultdict(set))
    """The names of the ops, by whether they are on the backend."""

    def key(self, part: Part) -> int:
        self.parts.append(part)
        _parts[key := next(_keys)] = part
        return key

    def executable(self, program: Stages, module: ir.Operation) -> Executable:
        require_runnable(program.module("optimized"))
        executable = CpuExecutable(module)
        executable.callbacks = [name for name in executable.callbacks if name != "bridge.offload"]
        executable.placement = {self.backend.name: sorted(self.places[True]), "cpu": sorted(self.places[False])}
        vars(executable)["_parts"] = self.parts  # They live as long as it does.
        return executable
