"""How a call's Python arguments become a flat list of tensors, and its results come back."""

from __future__ import annotations

import dataclasses
import inspect
import keyword
import operator
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from bridge.adapters.torch import pytree
from bridge.errors import BridgeError
from bridge.graph.constants import PLAIN, plain_key
from bridge.graph.nodes import SYMBOLIC

_TENSOR = object()


@dataclasses.dataclass(frozen=True)
class Record:
    """Flattens as the attributes of a plain object, and unflattens as such an object."""

    kind: type
    attributes: dict[str, Any]


def _rebuild(values: Iterable[Any], context: tuple[type, tuple[str, ...]]) -> Any:
    rebuilt: Any = object.__new__(context[0])
    vars(rebuilt).update(zip(context[1], values, strict=True))
    return rebuilt


pytree.register_pytree_node(Record, lambda r: (list(r.attributes.values()), (r.kind, tuple(r.attributes))), _rebuild)


def opening_objects(tree: Any, enclosing: tuple[int, ...] = ()) -> Any:
    """`tree`, ready to be flattened through the plain objects in it, such as a dataclass or a decoder's cache."""

    def opened(leaf: Any) -> Any:
        kind: Any = type(leaf)
        is_plain_object = kind.__new__ is object.__new__ and hasattr(leaf, "__dict__") and not callable(leaf)
        has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
        if not is_plain_object or has_slots or isinstance(leaf, SYMBOLIC) or id(leaf) in enclosing:
            return leaf
        return Record(kind, opening_objects(vars(leaf), (*enclosing, id(leaf))))

    return pytree.tree_map(opened, tree)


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
            if leaf is not _TENSOR and not isinstance(leaf, (*PLAIN, type)):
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
        for name, value in named_arguments(signature, args, kwargs)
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

    def returned(self, tensors: Sequence[torch.Tensor], results: Sequence[Any]) -> Any:
        """What the call returns in Python, from `main`'s arguments and its flat results."""
        return self.results.fill(self.views(tensors, results) if self.views else results)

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
