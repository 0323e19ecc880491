"""One program for a whole range of dynamic sizes, such as the lengths of a cache that grows. Its inputs are padded."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from bridge.adapters.torch_sizes import GuardError, noting_guards
from bridge.autodiff.expansion import as_it_runs
from bridge.capture.captured import Captured
from bridge.capture.dynamic_shapes.size_rules import AssumptionError
from bridge.capture.dynamic_shapes.specialize import specialize
from bridge.capture.dynamic_shapes.specs import for_inputs
from bridge.capture.failures import quietly
from bridge.errors import BridgeError
from bridge.graph.nodes import example, placeholders
from bridge.ir.context import mlir_context
from bridge.padding.graphs import padded

EXACT_SIZES = 4
"""So many sets of sizes get a program of their own, before any is padded. One that counts up is padded sooner."""
_SMALLEST = 32


class Bucket:
    """Runs a padded program on the call's own tensors."""

    def __init__(self, program: Any, captured: Captured, places: Sequence[tuple[int, int]]) -> None:
        self.program, self._captured, self._places = program, captured, places
        self._shapes = [
            parameter.shape for parameter in program.exported.parameters[: len(captured.convention.tensors)]
        ]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "program"), name)

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        given = list(tensors)
        for position, shape in enumerate(self._shapes):
            if (x := given[position]).shape != shape:
                given[position] = x.new_zeros(shape)
                given[position][tuple(map(slice, x.shape))] = x.detach()
        given.insert(len(self._shapes), torch.tensor([tensors[k].shape[dim] for k, dim in self._places], device="cpu"))
        return self.program.exported.convention.returned(tensors, self.program.executable(given))


class Buckets:
    """The padded programs of one graph with dynamic sizes. A size that has varied is rounded up to a power of two."""

    def __init__(self, captured: Captured, compile: Callable[[Captured], Any]) -> None:
        assert captured.sizes is not None
        self._captured, self._rules, self._compile = captured, captured.sizes, compile
        self._seen: dict[str, set[int]] = {}
        self._count = 0
        self._is_counting = False
        self._built: dict[Any, tuple[Bucket, Any]] = {}
        self.obstacle: str | None = None
        """Why the graph cannot be padded, once that has been tried."""

    def find(self, names: Sequence[str], shapes: Sequence[Sequence[int]]) -> Bucket | None:
        """The program for sizes that have none of their own, or None if they are to get one."""
        sizes, self._count = self._rules.solve(names, shapes), self._count + 1
        for name, size in sizes.items():
            if len(seen := self._seen.setdefault(name, set())) < 3:
                seen.add(size)
                self._is_counting |= seen == {size - 2, size - 1, size}
        # PyTorch captures for sizes from 2.
        varying = [name for name, size in sizes.items() if len(self._seen[name]) > 2 and size >= 2]
        if (self._count <= EXACT_SIZES and not self._is_counting) or self.obstacle or not varying:
            return None
        smallest = 2 * _SMALLEST if self._is_counting else _SMALLEST
        bounds = {name: max(1 << (sizes[name] - 1).bit_length(), smallest) for name in varying}
        key = tuple(bounds.items()), tuple(size for name, size in sizes.items() if name not in bounds)
        try:
            if key not in self._built:
                self._built[key] = self._build({n: size for n, size in sizes.items() if n not in bounds}, bounds)
            bucket, rules = self._built[key]
            rules.solve(names, shapes)
        except AssumptionError:
            return None
        except (BridgeError, GuardError) as error:
            self.obstacle = getattr(error, "cause", f"an op depends on whether {error}")
            return None
        return bucket

    def _build(self, fixed: Mapping[str, int], bounds: Mapping[str, int]) -> tuple[Bucket, Any]:
        places = {rule: (k, dim) for k, shape in enumerate(self._rules.shapes) for dim, rule in enumerate(shape)}
        if not bounds.keys() <= places.keys():
            raise BridgeError("a size that varies is no dimension of an input")
        symbols = {name: symbol for symbol, name in self._rules.symbols.items()}
        fakes = example(placeholders(self._captured.graph))
        with mlir_context(), quietly(), noting_guards(fakes) as assumed:
            graph = as_it_runs(specialize(self._captured.graph, self._rules, fixed))
            ranges = {symbols[name]: (2, bound) for name, bound in bounds.items()}
            captured = padded(dataclasses.replace(self._captured, graph=graph), ranges)
        rules = dataclasses.replace(
            for_inputs(dataclasses.replace(self._rules, ranges=(), assumptions=()), [], assumed),
            shapes=self._rules.shapes,
        )
        return Bucket(self._compile(captured), self._captured, [places[name] for name in bounds]), rules
