"""The real tensors that a program reads besides its arguments, as inputs of its graph.

torch.export would need them all beforehand, and would swap them out of their modules, and copy those modules' lists and
dictionaries. Here the user's objects are left alone: a tensor gets a fake and a node when an op first uses it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument

from bridge.adapters.torch_state import add_source, current_tracer, is_ordinary, name_modules
from bridge.adapters.torch_tracer import without_function_modes
from bridge.capture.convention import ir_name
from bridge.errors import BridgeError
from bridge.graph.nodes import Child, all_nodes, placeholders

_WEIGHT = "stands_for"  # In a node's meta: the id of the real tensor.


class Weights(Mapping[int, torch.Tensor]):
    """For the trace that is running, the fake of each real tensor that was `reached`, by that tensor's id."""

    def __init__(self, root: torch.nn.ModuleList, anchor: Any, *, with_gradients: bool) -> None:
        self.fakes: dict[int, torch.Tensor] = {}
        """Those that have been asked for."""
        self._modules: dict[str, torch.nn.Module] = {}
        self._root, self._tracer, self._mode = root, current_tracer(), anchor.fake_mode
        self._last = placeholders(self._tracer.graph)[-1]  # torch.export takes its inputs to come first.
        self._with_gradients = with_gradients
        self._real: dict[int, torch.Tensor] = {}

    def reached(self, value: Any) -> None:
        """Take note of a tensor or a module that the program can name."""
        if issubclass(type(value), torch.Tensor) and is_ordinary(value):
            self._real[id(value)] = value
        elif issubclass(type(value), torch.nn.Module) and value not in self._tracer.submodule_paths:
            # As a child of the root, it is known to the tracers of regions too.
            path = str(len(self._root))
            self._root.append(value)
            self._modules.update(value.named_modules(prefix=path, remove_duplicate=False))
            name_modules(self._tracer, value, f"{self._tracer.submodule_paths[self._root]}.{path}")

    def modules(self, names: Mapping[int, str]) -> dict[str, Child]:
        """The modules that were reached, by their paths in the graph. They are named as `names` has their tensors."""
        prefixes = {}
        for path, module in self._modules.items():
            if "." not in path:
                found = ((names.get(id(tensor), ""), own) for own, tensor in module.named_parameters())
                prefixes[path] = next((name.removesuffix(own) for name, own in found if name.endswith(own)), "")
        parts = {path: path.partition(".") for path in self._modules}
        return {
            path: (self._modules[path], (prefixes[top] + rest).strip(".")) for path, (top, _, rest) in parts.items()
        }

    def fake_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The fake of a tensor that the program has yet to reach."""
        self.reached(tensor)
        return self[id(tensor)]

    def owners(self, fakes: Iterable[torch.Tensor]) -> list[torch.Tensor | None]:
        """The real tensor that each of these stands for, if any."""
        real = {id(fake): self._real[key] for key, fake in self.fakes.items()}
        return [real.get(id(fake)) for fake in fakes]

    def __contains__(self, key: object) -> bool:
        # A region that is being traced has all its operands already.
        return key in self.fakes or (key in self._real and current_tracer() in (None, self._tracer))

    def __getitem__(self, key: int) -> torch.Tensor:
        if key not in self.fakes:
            if key not in self:
                raise KeyError(key)
            with without_function_modes():
                self._last, self.fakes[key] = add_source(self._tracer, self._real[key], self._mode, self._last)
                if self._with_gradients and self._real[key].requires_grad:
                    self.fakes[key].requires_grad = True  # `torch.vmap` refuses the method.
            self._last.meta[_WEIGHT] = key
        return self.fakes[key]

    def __iter__(self) -> Iterator[int]:
        return iter(self._real)

    def __len__(self) -> int:
        return len(self._real)

    def make_inputs(
        self, exported: torch.export.ExportedProgram, names: Mapping[int, str], last: Mapping[int, str]
    ) -> None:
        """Turn the nodes of the fakes into inputs of the exported program, as in `names` and then in `last`."""
        graph, specs = exported.graph, exported.graph_signature.input_specs
        nodes = {node.meta[_WEIGHT]: node for node in graph.nodes if _WEIGHT in node.meta}
        names = {**names, **{key: f"tensor_{k}" for k, key in enumerate(nodes) if key not in {*names, *last}}, **last}
        first, added = next(iter(graph.nodes)), []
        for key in (key for key in names if key in nodes):
            with graph.inserting_before(first):
                node = graph.placeholder(ir_name(names[key]))
            node.target, node.meta["val"] = node.name, nodes[key].meta["val"]
            exported.constants[names[key]] = self._real[key]
            added.append(InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), names[key]))
            nodes[key].replace_all_uses_with(node)
        for node in nodes.values():
            graph.erase_node(node)
        specs[:0] = added
        assert len(specs) == len(placeholders(graph))

    def refuse_frozen(self, graph: torch.fx.Graph, names: Mapping[int, str]) -> None:
        """Raise if a region holds one of the tensors as a constant, which would keep its present values."""
        for node in all_nodes(graph):
            if id(node.meta.get("attribute")) in self._real:
                cause = f"a region uses {names.get(id(node.meta['attribute']), 'a tensor')}, which is not its operand"
                raise BridgeError(cause, fix="pass it as an operand, or use bridge.cond and bridge.while_loop")


def in_signature_order(tensors: Mapping[tuple[Any, ...], torch.Tensor]) -> list[Any]:
    """The paths of these tensors in the order of `main`'s arguments: parameters, other tensors, and then buffers."""
    ranks = {("_parameters",): 0, ("_buffers",): 2}
    return sorted(tensors, key=lambda path: next((ranks[step] for step in path[-2:] if step in ranks), 1))
