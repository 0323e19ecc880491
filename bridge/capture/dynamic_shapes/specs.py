"""Reading `dynamic_shapes`, and finding out which sizes the captured graph then holds for."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import Dim, ShapesCollection
from torch.export.graph_signature import InputKind

from bridge.adapters.torch import assert_true, exported_guards, python_text, pytree
from bridge.capture.convention import named_arguments
from bridge.capture.dynamic_shapes.size_rules import SizeRules
from bridge.capture.dynamic_shapes.zero_one_guards import ZeroOneGuards
from bridge.capture.objects import opening_arguments
from bridge.errors import BridgeError
from bridge.graph.nodes import all_nodes, example, placeholders

aten = torch.ops.aten
_FORM = 'write, for example, dynamic_shapes={"x": {0: torch.export.Dim("batch")}}'
_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
_GUARDED_SIZE = re.compile(r"L\['(\w+)'\]((?:\[[^\]]+\]|\.\w+)*?)\.size\(\)\[(\d+)\]")
_Hint = type(Dim.AUTO)


def _entry(spec: Any, path: Sequence[Any], name: str) -> Any:
    """The part of one argument's `spec` for the leaf at `path`."""
    for step in path:
        key: Any = getattr(step, "idx", getattr(step, "key", getattr(step, "name", None)))
        if isinstance(spec, Mapping) and (hasattr(step, "key") or hasattr(step, "name")):
            spec = spec.get(key)
        elif isinstance(spec, list | tuple) and isinstance(key, int) and key < len(spec):
            spec = spec[key]
        elif isinstance(spec, tuple) and hasattr(step, "name") and hasattr(spec, key):
            spec = getattr(spec, key)
        elif spec is not None:
            raise BridgeError(f"dynamic_shapes does not have the structure of {name}", fix=_FORM)
    return spec


def _dynamic_dims(spec: Any, tensor: torch.Tensor, name: str) -> dict[int, Any]:
    if not isinstance(spec, Mapping | list | tuple | None):
        raise BridgeError(f"dynamic_shapes has {spec!r} for {name}", fix=_FORM)
    dims = {}
    for dim, size in spec.items() if isinstance(spec, Mapping) else enumerate(spec or ()):
        if not isinstance(dim, int) or not -tensor.ndim <= dim < tensor.ndim:
            raise BridgeError(f"dynamic_shapes names dimension {dim!r} of {name}, which has {tensor.ndim}", fix=_FORM)
        is_name = isinstance(size, str) and size.isidentifier()
        if is_name or isinstance(size, Dim) or (isinstance(size, _Hint) and size.type != Dim.STATIC.type):
            dims[dim % tensor.ndim] = size
        elif not isinstance(size, _Hint | None) and size != tensor.shape[dim]:
            raise BridgeError(f"dynamic_shapes has {size!r} for dimension {dim} of {name}", fix=_FORM)
    return dims


def _example_size(size: int, dim: Any) -> int:
    """PyTorch takes an example of 0 or 1 for a constant."""
    if root := getattr(dim, "root", None):
        return max(size, dim.fn(2)) if root.max >= 2 else size
    is_automatic = isinstance(dim, _Hint) and dim.type == Dim.AUTO.type
    return size if dim is None or is_automatic else max(size, 2)


class DynamicSizes:
    """`dynamic_shapes` for one call. `dims` has the dynamic dimensions of each of the call's tensors."""

    def __init__(
        self, spec: Any, signature: inspect.Signature | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        arguments = named_arguments(signature, *opening_arguments(args, kwargs)[0])
        names = [name for name, _ in arguments]
        if isinstance(spec, list | tuple):
            if len(spec) != len(names):
                raise BridgeError(f"dynamic_shapes has {len(spec)} entries for {len(names)} arguments", fix=_FORM)
            spec = dict(zip(names, spec, strict=True))
        if not isinstance(spec, Mapping | ShapesCollection | None):
            raise BridgeError(f"dynamic_shapes is a {type(spec).__name__}", fix=_FORM)
        known = {*names, *(signature.parameters if signature else ())}
        if isinstance(spec, Mapping) and (unknown := [key for key in spec if key not in known]):
            raise BridgeError(
                f"dynamic_shapes names {unknown[0]!r}, but the arguments are {', '.join(names)}", fix=_FORM
            )
        if isinstance(spec, Mapping) and signature is not None:
            for rest in (p.name for p in signature.parameters.values() if p.kind is p.VAR_POSITIONAL):
                extra = [name for name in names[: len(args)] if name not in signature.parameters]
                spec = {**dict(zip(extra, spec.get(rest) or (), strict=False)), **spec}
        self.names: list[str] = []
        self.tensors: list[torch.Tensor] = []
        self.dims: list[dict[int, Any]] = []
        self.questions = ZeroOneGuards()
        for name, value in arguments:
            for path, leaf in pytree.tree_flatten_with_path(value)[0]:
                if isinstance(leaf, torch.Tensor):
                    given: Any = spec or {}
                    own = given[leaf] if isinstance(spec, ShapesCollection) else _entry(given.get(name), path, name)
                    self.names.append(name + pytree.keystr(path))
                    self.tensors.append(leaf)
                    self.dims.append(_dynamic_dims(own, leaf, self.names[-1]))

    def pattern(self) -> tuple[Any, ...]:
        """Equal for calls that differ only in dynamic sizes."""
        return tuple(
            (tensor.dtype, *(None if dim in dims else size for dim, size in enumerate(tensor.shape)))
            for tensor, dims in zip(self.tensors, self.dims, strict=True)
        )

    def example_shapes(self) -> list[list[int]]:
        return [
            [_example_size(size, dims.get(dim)) for dim, size in enumerate(tensor.shape)]
            for tensor, dims in zip(self.tensors, self.dims, strict=True)
        ]

    def for_export(self) -> Any:
        specs = [{k: Dim.DYNAMIC if isinstance(d, str) else d for k, d in dims.items()} for dims in self.dims]
        return (tuple(specs),) if any(specs) else None

    @contextlib.contextmanager
    def naming_arguments(self) -> Iterator[None]:
        """PyTorch's messages know the arguments only by their place in a flat list."""
        try:
            yield
        except BridgeError as error:
            flat = r"(?:L|inputs)\['(?:tensors|args|flat_args)'\](?:\[\d+\])*?\[(\d+)\](?!\[)"
            error.cause = re.sub(flat, lambda found: self.names[int(found[1])], error.cause)
            raise

    @contextlib.contextmanager
    def watching(self, inputs: Sequence[torch.Tensor]) -> Iterator[None]:
        """Run the user's code, and take note of what it asks about sizes."""
        if not any(self.dims):
            yield
            return
        by_name: dict[str, Any] = {}
        for tensor, dims in zip(inputs, self.dims, strict=True):
            for dim, name in dims.items():
                if isinstance(name, str):
                    same = tensor.shape[dim] == by_name.setdefault(name, tensor.shape[dim])
                    assert_true(same, lambda: "sizes that have one name in dynamic_shapes differ")
        self.questions = ZeroOneGuards()
        with self.questions.noted():
            yield


def _user_inputs(exported: torch.export.ExportedProgram) -> list[Any]:
    pairs = zip(placeholders(exported.graph), exported.graph_signature.input_specs, strict=True)
    return [node.meta.get("val") for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def takes_dynamic_numbers(exported: torch.export.ExportedProgram) -> bool:
    """Here, a number among the arguments is a constant, so such a program is captured again for each value."""
    return any(isinstance(fake, torch.SymInt) for fake in _user_inputs(exported))


def dynamic_shapes_of(exported: torch.export.ExportedProgram, args: Any, kwargs: Any) -> ShapesCollection:
    """Keeps the sizes dynamic that were, unless the numbers among the arguments settle them."""
    shapes = ShapesCollection()
    for given, fake in zip(pytree.tree_leaves((args, kwargs)), _user_inputs(exported), strict=False):
        if isinstance(given, torch.Tensor) and isinstance(fake, torch.Tensor):
            shapes[given] = {dim: Dim.AUTO for dim, size in enumerate(fake.shape) if isinstance(size, torch.SymInt)}
    return shapes


def _squeezed_sizes(graph: fx.Graph) -> Iterator[Any]:
    """A dynamic dimension was captured as one that `squeeze` leaves in place."""
    for node in all_nodes(graph):
        if node.target in _SQUEEZES:
            x, *dims = example(node.args)
            sizes = [x.shape[dim] for dim in pytree.tree_leaves(dims)] if dims and x.ndim else x.shape
            yield from (sympy.Ne(size.node.expr, 1) for size in sizes if isinstance(size, torch.SymInt))


def _name_symbols(shapes: Sequence[Sequence[Any]], declared: Sequence[Mapping[int, Any]]) -> dict[Any, str]:
    symbols = {symbol: str(symbol) for shape in shapes for size in shape for symbol in size.free_symbols}
    for shape, dims in zip(shapes, declared, strict=False):
        for dim, given in dims.items():
            name = given if isinstance(given, str) else getattr(getattr(given, "root", given), "__name__", None)
            if name and not keyword.iskeyword(name) and name not in symbols.values():
                symbols.update(dict.fromkeys(list(shape[dim].free_symbols)[:1], name))
    return symbols


def _text(symbols: Mapping[Any, str], expression: Any) -> str:
    names = {str(symbol): name for symbol, name in symbols.items()}
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), python_text(expression))


def for_inputs(rules: SizeRules, fakes: Sequence[torch.Tensor], assumed: Sequence[Any]) -> SizeRules:
    """The rules for a program that takes these tensors, whose sizes follow from the named ones, and assumes more."""
    sizes = [[sympy.Integer(n) if isinstance(n, int) else n.node.expr for n in fake.shape] for fake in fakes]
    more = [_text(rules.symbols, each) for each in assumed if each.free_symbols <= rules.symbols.keys()]
    shapes = [[_text(rules.symbols, size) for size in shape] for shape in sizes]
    return dataclasses.replace(rules, shapes=shapes, assumptions=list(dict.fromkeys([*rules.assumptions, *more])))


def size_rules(
    exported: torch.export.ExportedProgram, graph: fx.Graph, names: Sequence[str], dynamic: DynamicSizes | None = None
) -> SizeRules | None:
    """None for a program whose sizes are all fixed."""
    fakes: list[Any] = [
        fake.shape for fake in example(placeholders(graph)[: len(names)]) if isinstance(fake, torch.Tensor)
    ]
    shapes = [[sympy.Integer(size) if isinstance(size, int) else size.node.expr for size in fake] for fake in fakes]
    symbols = _name_symbols(shapes, dynamic.dims if dynamic else [])
    if not symbols:
        return None
    environment = next(size.node.shape_env for fake in fakes for size in fake if isinstance(size, torch.SymInt))
    text = functools.partial(_text, symbols)
    # PyTorch starts every range that the user left open at 2.
    declared = [
        (shapes[k][dim], given) for k, dims in enumerate(dynamic.dims if dynamic else []) for dim, given in dims.items()
    ]
    bounded = {s for size, given in declared if getattr(given, "min", None) is not None for s in size.free_symbols}
    is_open = {s: getattr(given, "max", None) is None for size, given in declared for s in size.free_symbols}
    ranges: list[str] = []
    narrowed: list[str] = []
    for symbol, name in symbols.items():
        bounds = exported.range_constraints.get(symbol) or environment.var_to_range[symbol]
        lower = 0 if dynamic and symbol not in bounded and bounds.lower == 2 else bounds.lower
        within = f"{lower} <= {name}" + (f" <= {bounds.upper}" if bounds.upper.is_Integer else "")
        # Where the user declared no range, it comes from what the code assumed.
        is_assumed = symbol not in bounded and is_open.get(symbol) and within != f"0 <= {name}"
        (narrowed if is_assumed else ranges).append(within)
    conditions = [guard.expr for guard in environment.guards]
    conditions += [check.expr for checks in environment.deferred_runtime_asserts.values() for check in checks]
    conditions = [condition for condition in conditions if condition not in [symbol >= 2 for symbol in symbols]]
    conditions += [*_squeezed_sizes(graph)]
    questions = dynamic.questions if dynamic else ZeroOneGuards()
    conditions += questions.branches
    conditions = [environment.replace(condition) for condition in conditions]
    assumptions = narrowed + [text(c) for c in conditions if c.free_symbols and c.free_symbols <= symbols.keys()]
    for left, sign, right in questions.relations:
        left, right = map(environment.replace, (left, right))
        if (asked := (left - right).free_symbols) and asked <= symbols.keys():
            assumptions.append(f"{text(left)} {sign} {text(right)}")
    assumptions += [f"{name} >= {questions.least_size}" for name in symbols.values() if questions.least_size]
    rules = [[text(size) for size in shape] for shape in shapes]
    if dynamic is None:
        assumptions += _saved_guards(exported, dict(zip(names, rules, strict=False)))
    return SizeRules(rules, ranges, list(dict.fromkeys(assumptions)), symbols)


def _saved_guards(exported: torch.export.ExportedProgram, shapes: Mapping[str, Sequence[str]]) -> Iterator[str]:
    def size(found: re.Match[str]) -> str:
        shape = shapes.get(found[1] + found[2])
        return f"({shape[int(found[3])]})" if shape else found[0]

    for guard in exported_guards(exported):
        if "L[" not in (translated := _GUARDED_SIZE.sub(size, guard)):
            yield translated
