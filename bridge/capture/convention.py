"""How a call's Python arguments become a flat list of tensors, and its results come back."""

from __future__ import annotations

import dataclasses
import inspect
import keyword
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from bridge.adapters.torch import pytree
from bridge.capture.environment import PLAIN, plain_key
from bridge.errors import BridgeError

_TENSOR = object()


@dataclasses.dataclass(frozen=True)
class Template:
    """A pytree with holes where its tensors were."""

    spec: Any
    leaves: Sequence[Any]

    @staticmethod
    def split(tree: Any, holes: tuple[type, ...] = (torch.Tensor,)) -> tuple[list[Any], Template]:
        leaves, spec = pytree.tree_flatten(tree)
        kept = [_TENSOR if isinstance(leaf, holes) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if isinstance(leaf, holes)], Template(spec, kept)

    def fill(self, values: Sequence[Any]) -> Any:
        if self.spec.is_leaf() and values:
            return values[0]
        remaining = iter(values)
        return pytree.tree_unflatten([next(remaining) if leaf is _TENSOR else leaf for leaf in self.leaves], self.spec)

    def require_plain(self, role: str) -> None:
        for leaf in self.leaves:
            if leaf is not _TENSOR and not isinstance(leaf, PLAIN):
                raise BridgeError(
                    f"{role} is a {type(leaf).__name__}",
                    fix="use tensors, numbers and strings, or tuples, lists and dicts of them",
                )

    def key(self) -> Hashable:
        return (self.spec, *(leaf if leaf is _TENSOR else plain_key(leaf) for leaf in self.leaves))


def signature_of(program: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(program.forward if isinstance(program, torch.nn.Module) else program)
    except (TypeError, ValueError):
        return None


def named_leaves(signature: inspect.Signature | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every leaf of a call under a name, such as `batch['x']`, that is the same however the call is spelled."""
    names = [f"arg{position}" for position in range(len(args))]
    if signature is not None:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise BridgeError(f"the arguments do not fit: {error}", fix=f"the program takes {signature}") from None
        positional = (p for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL)
        for position, parameter in zip(range(len(args)), positional, strict=False):
            names[position] = parameter.name
    return {
        name + pytree.keystr(path): leaf
        for name, value in (*zip(names, args, strict=True), *kwargs.items())
        for path, leaf in pytree.tree_flatten_with_path(value)[0]
    }


def ir_name(name: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", name)) or "arg"


@dataclasses.dataclass(frozen=True)
class Convention:
    """The one way to call a captured program. `constants` are the arguments that it was specialised to."""

    signature: inspect.Signature | None
    tensors: Sequence[str]
    constants: Mapping[str, Any]
    results: Template

    @staticmethod
    def of_call(signature: inspect.Signature | None, leaves: Mapping[str, Any], results: Template) -> Convention:
        tensors = [name for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)]
        constants = {name: leaf for name, leaf in leaves.items() if not isinstance(leaf, torch.Tensor)}
        return Convention(signature, tensors, constants, results)

    @staticmethod
    def positional(names: Sequence[str], results: Template) -> Convention:
        """Takes one tensor for each name."""
        valid = [
            name if name.isidentifier() and not keyword.iskeyword(name) else f"_{k}" for k, name in enumerate(names)
        ]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in valid]
        return Convention(inspect.Signature(parameters), valid, {}, results)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        leaves = named_leaves(self.signature, args, kwargs)
        again = "export the program again with these arguments, or use bridge.compile"
        if leaves.keys() != {*self.tensors, *self.constants}:
            expected = ", ".join([*self.tensors, *self.constants]) or "nothing"
            raise BridgeError(f"the program takes {expected}, but got {', '.join(leaves) or 'nothing'}", fix=again)
        for name, value in self.constants.items():
            if plain_key(leaves[name]) != plain_key(value):
                raise BridgeError(f"{name} was fixed at {value!r} on export, but is {leaves[name]!r}", fix=again)
        return [leaves[name] for name in self.tensors]
