"""How a call's Python arguments become a flat list of tensors, and its results come back."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import keyword
import operator
import re
import unicodedata
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from bridge.adapters.torch import pytree
from bridge.capture.objects import Argument, opening_arguments
from bridge.errors import BridgeError
from bridge.graph.constants import PLAIN, plain_key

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

    def filler(self) -> Callable[[Sequence[Any]], Any]:
        """`fill`, but quicker for one tensor."""
        return operator.itemgetter(0) if self.spec.is_leaf() and self.leaves[0] is _TENSOR else self.fill

    def require_plain(self, role: str) -> None:
        for leaf in self.leaves:
            if leaf is not _TENSOR and not isinstance(leaf, (*PLAIN, type, Argument)):
                raise BridgeError(
                    f"{role} is a {type(leaf).__name__}",
                    fix="use tensors, numbers and strings, or tuples, lists, dicts and plain objects of them",
                )

    def key(self) -> Hashable:
        return (self.spec, *(leaf if leaf is _TENSOR else plain_key(leaf) for leaf in self.leaves))


def constant_of(value: Any) -> Any:
    """A constant argument as a file holds it: a class by its name."""
    return f"{value.__module__}.{value.__qualname__}" if isinstance(value, type) else value


def signature_of(program: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(program.forward if isinstance(program, torch.nn.Module) else program)
    except (TypeError, ValueError):
        return None


def named_arguments(
    signature: inspect.Signature | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[str, Any]]:
    names = [f"arg{position}" for position in range(len(args))]
    if signature is not None:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise BridgeError(f"the arguments do not fit: {error}", fix=f"the program takes {signature}") from None
        positional = (p for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL)
        for position, parameter in zip(range(len(args)), positional, strict=False):
            names[position] = parameter.name
    return [*zip(names, args, strict=True), *kwargs.items()]


def named_leaves(signature: inspect.Signature | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every leaf of a call under a name, such as `batch['x']`, that is the same however the call is spelled."""
    return {
        name + pytree.keystr(path): leaf
        for name, value in named_arguments(signature, *opening_arguments(args, kwargs)[0])
        for path, leaf in pytree.tree_flatten_with_path(value)[0]
    }


def _letter_name(match: re.Match[str]) -> str:
    """The last word of a letter's Unicode name: theta for θ, and e for é."""
    name = unicodedata.name(match[0], f"U{ord(match[0]):X}").partition(" WITH ")[0]
    word = re.split(r"[ -]", name)[-1].lower()
    return word.capitalize() if match[0].isupper() else word


def ir_name(name: str) -> str:
    """`name` as an ASCII identifier. Other letters are spelled out, so that θ and φ stay distinct."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", re.sub(r"[^\W\x00-\x7f]", _letter_name, name))) or "arg"


@dataclasses.dataclass(frozen=True)
class Convention:
    """The one way to call a captured program. `constants` are the arguments that it was specialised to."""

    signature: inspect.Signature | None
    tensors: Sequence[str]
    constants: Mapping[str, Any]
    results: Template
    views: Callable[[Sequence[torch.Tensor], Sequence[Any]], list[Any]] | None = None
    """If some results are views in eager: from `main`'s arguments and flat results, the results with those as views."""
    counts: Sequence[tuple[int, int]] = ()
    """For each of the last flat results, the result and the dimension whose true size it is. The rest is padding."""
    is_step: bool = False
    """Whether it calls `backward()` itself, so that its results have no history."""

    @staticmethod
    def of_call(signature: inspect.Signature | None, leaves: Mapping[str, Any], results: Template) -> Convention:
        tensors = [name for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)]
        constants = {name: leaf for name, leaf in leaves.items() if not isinstance(leaf, torch.Tensor)}
        return Convention(signature, tensors, constants, results)

    @staticmethod
    def positional(names: Sequence[str], results: Template, counts: Sequence[tuple[int, int]] = ()) -> Convention:
        """Takes one tensor for each name."""
        valid = [
            name if name.isidentifier() and not keyword.iskeyword(name) else f"_{k}" for k, name in enumerate(names)
        ]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in valid]
        return Convention(inspect.Signature(parameters), valid, {}, results, counts=counts)

    def returned(self, tensors: Sequence[torch.Tensor], results: Sequence[Any]) -> Any:
        """What the call returns in Python, from `main`'s arguments and its flat results."""
        if self.counts:
            results, sizes = list(results[: -len(self.counts)]), results[-len(self.counts) :]
            for (position, dim), size in zip(self.counts, sizes, strict=True):
                results[position] = (
                    results[position].narrow(dim, 0, int(size)).clone(memory_format=torch.contiguous_format)
                )
        return self.results.fill(self.views(tensors, results) if self.views else results)

    @functools.cached_property
    def returns_arguments(self) -> bool:
        """Whether `returned` has an `Argument` in place of one of the call's own objects."""
        return any(isinstance(leaf, Argument) for leaf in self.results.leaves)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        leaves = named_leaves(self.signature, args, kwargs)
        again = "export the program again with these arguments, or use bridge.compile"
        if leaves.keys() != {*self.tensors, *self.constants}:
            expected = ", ".join([*self.tensors, *self.constants]) or "nothing"
            raise BridgeError(f"the program takes {expected}, but got {', '.join(leaves) or 'nothing'}", fix=again)
        for name, value in self.constants.items():
            if plain_key(constant_of(leaves[name])) != plain_key(constant_of(value)):
                raise BridgeError(f"{name} was fixed at {value!r} on export, but is {leaves[name]!r}", fix=again)
        return [leaves[name] for name in self.tensors]
