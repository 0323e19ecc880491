"""Finding the first op of a program at which a backend parts from eager PyTorch."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import OpOverload, is_custom, pytree, schema
from bridge.autodiff.expansion import as_it_runs
from bridge.autodiff.randomness import draws
from bridge.autodiff.scopes import live_nodes
from bridge.backends.inspection import captured_call
from bridge.backends.interface import Backend, backend_named
from bridge.backends.op_programs import capture_call
from bridge.capture.captured import Captured
from bridge.capture.convention import Convention, Template
from bridge.errors import BridgeError, SourceLine, summary
from bridge.graph.nodes import all_nodes, bound_inputs, example, extract, placeholders, run_graph, subgraph
from bridge.graph.patterns.rewriting import Pattern
from bridge.graph.regions import region_ops
from bridge.graph.tracing import signature_key
from bridge.ir.context import mlir_context
from bridge.ir.dtypes import describe
from bridge.lowering.pipeline import Pipeline
from bridge.lowering.stages import Stages
from bridge.ops.definition import bind
from bridge.ops.registry import declaration_of
from bridge.targets import resolve_target

_TRIALS = 3
_ROUNDINGS = 30
_WHOLE = 100
"""How much more a program may differ than one op, since its roundings add up."""


@dataclasses.dataclass
class Difference:
    """What `first_difference` returns. Printing it gives a report."""

    op: Any
    """The op. For a table, it is the primitive."""
    where: SourceLine | None
    module: str
    """The path of the module that runs it, or an empty string."""
    inputs: tuple[Any, ...]
    """Its arguments, with the values that eager gives them."""
    expected: Any
    actual: Any
    """The backend's result, or the exception that it raised."""
    note: str = ""

    def __str__(self) -> str:
        shown = pytree.tree_map_only(torch.Tensor, lambda x: describe(x.shape, x.dtype), self.inputs)
        call = f"{self.op}({', '.join(str(x).replace(chr(39), '') for x in shown)})"
        lines = [f"{call} {_how(self.actual, self.expected)}{self.note}"]
        return "\n  ".join(
            [*lines, *([f"at {self.where}"] if self.where else []), *([f"in {self.module}"] if self.module else [])]
        )


class _Found(BaseException):
    def __init__(self, difference: Difference) -> None:
        self.difference = difference


def _tensors(tree: Any) -> list[torch.Tensor]:
    return Template.split(tree)[0]


def _types(tree: Any) -> str:
    return ", ".join(describe(x.shape, x.dtype) for x in _tensors(tree))


def _gap(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    wide = torch.complex128 if a.is_complex() else torch.float64
    gap = (a.to(wide) - b.to(wide)).abs().nan_to_num(math.inf, math.inf)
    return torch.where(
        (a == b) | (a.isnan() & b.isnan()), 0, gap if a.dtype.is_floating_point else gap.clamp(min=1e-300)
    )


def _how(actual: Any, expected: Any) -> str:
    if isinstance(actual, Exception):
        return f"fails: {getattr(actual, 'cause', None) or summary(actual)}"
    if _types(actual) != _types(expected):
        return f"gives {_types(actual)}, where eager gives {_types(expected)}"
    gaps = [
        _gap(*pair).max().item() for pair in zip(_tensors(actual), _tensors(expected), strict=True) if pair[0].numel()
    ]
    return f"differs from eager by up to {max(gaps):.3g}"


def _is_inexact(x: torch.Tensor) -> bool:
    return x.dtype.is_floating_point or x.dtype.is_complex


def _allowed(expected: torch.Tensor, tolerance: float | None) -> torch.Tensor:
    if not _is_inexact(expected):
        return torch.zeros(())
    sizes = expected.abs().double().nan_to_num(0, 0)
    return (torch.finfo(expected.dtype).eps ** 0.7 if tolerance is None else tolerance) * (sizes + sizes.median())


def _differs(
    actual: Any, expected: Any, eager: Callable[..., Any], inputs: Any, tolerance: float | None, scale: float = 1
) -> bool:
    """Whether they differ by more than the tolerance, and by more than rounding the inputs otherwise would explain."""
    if isinstance(actual, Exception) or _types(actual) != _types(expected):
        return True
    pairs = zip(_tensors(actual), _tensors(expected), strict=True)
    excess = [_gap(a, b) - _allowed(b, tolerance) * scale for a, b in pairs]
    generator = torch.Generator().manual_seed(0)

    def rounded(x: torch.Tensor) -> torch.Tensor:
        signs = torch.randint(-1, 2, x.shape, generator=generator)
        return x + x * signs * torch.finfo(x.dtype).eps if _is_inexact(x) else x

    for _ in range(_TRIALS):
        if not any((each > 0).any() for each in excess):
            return False
        moved = _tensors(eager(*pytree.tree_map_only(torch.Tensor, rounded, inputs)))
        for position, (a, b) in enumerate(zip(moved, _tensors(expected), strict=True)):
            excess[position] = excess[position] - _gap(a, b).nan_to_num(0, 0) * _ROUNDINGS * _is_inexact(b)
    return any((each > 0).any() for each in excess)


def _attempt(run: Callable[[], Any]) -> Any:
    try:
        return run()
    except Exception as error:
        return error


def _compiled(captured: Captured, backend: Backend) -> Callable[[Sequence[torch.Tensor]], Any]:
    with mlir_context():
        target = resolve_target(backend)
        executable = target.compile(Stages(target.prepare(captured), Pipeline()))
    return lambda tensors: captured.convention.results.fill(executable(tensors))


@dataclasses.dataclass
class _Search:
    """Runs a graph in eager, and each of its ops on the backend with eager's inputs."""

    backend: Backend
    tolerance: float | None
    programs: dict[Any, Any] = dataclasses.field(default_factory=dict)
    primitive: tuple[Any, ...] | None = None
    """The first primitive of a table that has differed, with its inputs and both results."""

    def __post_init__(self) -> None:
        table = self.backend.primitives
        checked = table and {op: functools.partial(self._check_primitive, op, own) for op, own in table.items()}
        self.checked = dataclasses.replace(self.backend, primitives=checked)

    def _check_primitive(self, op: OpOverload, own: Callable[..., Any], out: Any, *args: Any, **kwargs: Any) -> Any:
        def on_host(kind: Any, value: Any) -> Any:
            if "Tensor" not in str(kind) or isinstance(value, int | float | None):
                return value
            is_list = "List" in str(kind)
            return [on_host("Tensor", x) for x in value] if is_list else self.backend.to_tensor(value).clone()

        kinds = {argument.name: argument for argument in schema(op).arguments}
        inputs = tuple(on_host(argument.type, x) for argument, x in zip(kinds.values(), args, strict=False))
        named = {name: on_host(kinds[name].type, x) for name, x in kwargs.items()}
        if "dtype" in kinds and kinds["dtype"].kwarg_only and not is_custom(op):
            named["dtype"] = out.dtype
        eager, result = functools.partial(op, **named), own(out, *args, **kwargs)
        expected = _attempt(lambda: eager(*inputs))
        if self.primitive is None and _tensors(expected):
            actual = on_host("List[Tensor]" if isinstance(out, list) else "Tensor", result)
            if _differs(actual, expected, eager, inputs, self.tolerance):
                self.primitive = op, inputs, expected, actual
        return result

    def run(self, graph: fx.Graph, inputs: Sequence[Any], values: dict[fx.Node, Any]) -> list[Any]:
        values.update(bound_inputs(graph, inputs))
        return run_graph(graph, values, lambda node: self._visit(node, values))

    def _visit(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if node.op == "get_attr":
            return (lambda *inputs: self.run(inner, inputs, {})) if (inner := subgraph(node)) else example(node)
        op: Any = node.target
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if op in region_ops:
            return list(region_ops[op].evaluate(region_ops[op].parse(args)))
        eager = functools.partial(op, **kwargs)
        expected = eager(*args)
        if _stands_alone(node) and _tensors(expected):
            key = op, signature_key(args, kwargs)
            if key not in self.programs:
                with mlir_context():
                    self.programs[key] = _compiled(capture_call(op, args, kwargs), self.checked)
            actual = _attempt(lambda: self.programs[key](_tensors((args, kwargs))))
            if self.primitive:
                raise _Found(_at(node, *self.primitive, "" if self.primitive[0] is op else f", as part of {op}"))
            if _differs(actual, expected, eager, args, self.tolerance):
                raise _Found(_at(node, op, tuple(args), expected, actual))
        return expected


def _at(node: fx.Node, op: Any, *rest: Any) -> Difference:
    calls = node.meta.get("modules")
    return Difference(op, node.meta.get("line"), calls[-1].path if calls else "", *rest)


def _is_opaque(node: fx.Node) -> bool:
    if is_custom(node.target):
        return bool(declaration_of(node.target).results)
    return node.target is torch.ops.aten.clone.default and _is_opaque(node.all_input_nodes[0])


def _stands_alone(node: fx.Node) -> bool:
    """Whether a node can be a program of its own, with one right result."""
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace == "bridge" or "empty" in op.name() or _is_random(node):
        return False
    return not _is_opaque(node) and not (is_custom(op) and declaration_of(op).operands)


def _is_random(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or not draws(node, if_unknown=False):
        return False
    given = bind(node.target, node.args, node.kwargs)
    return bool(given.get("train", True) and given.get("dropout_p", True))


def _in_company(
    search: _Search, captured: Captured, tensors: list[Any], values: dict[fx.Node, Any]
) -> Difference | None:
    """The first result that is wrong only when the ops before it are compiled with it, as a faulty fusion's is."""
    nodes = [node for node in captured.graph.nodes if node.op != "output"]
    results = [node for node in nodes if node.op == "call_function" and isinstance(values[node], torch.Tensor)]
    results = [node for node in results if not _is_opaque(node) and "empty" not in str(node.target)]

    @functools.cache
    def outcome(node: fx.Node) -> Any:
        graph = extract(nodes[: nodes.index(node) + 1], placeholders(captured.graph), [node])
        convention = Convention.positional([f"x{k}" for k in range(len(tensors))], Template.split(values[node])[1])
        actual = _attempt(lambda: _compiled(Captured(graph, convention, {}, [], None), search.backend)(tensors))
        is_wrong = _differs(actual, values[node], lambda *_: values[node], (), search.tolerance, _WHOLE)
        return [actual] if is_wrong else []

    last = next(
        (node for node in captured.graph.output_node().all_input_nodes if node in results and outcome(node)), None
    )
    if last is None:
        return None
    needed = set(live_nodes(captured.graph, [last]))
    results = [node for node in results if node in needed]
    node = results[bisect.bisect_left(results, True, key=lambda node: bool(outcome(node)))]
    inputs = fx.map_arg(node.args, values.__getitem__)
    return _at(node, node.target, inputs, values[node], *outcome(node), ", but only together with the ops before it")


def first_difference(
    target: str,
    f: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    passes: Sequence[Any] = (),
    tolerance: float | None = None,
) -> Difference | None:
    """The first op of this call at which the backend differs from eager PyTorch, or None if there is none.

    Each op gets eager's inputs, so that errors do not add up. If all agree, the whole program is tried. `passes` are
    patterns to apply first. `tolerance` is relative to a result's size; the default suits its dtype, such as 1.4e-5
    for float32. Ops that draw random numbers are left out. Raises `BridgeError` if the backend cannot compile an op.
    """
    if not all(isinstance(step, Pattern) for step in passes):
        raise BridgeError("first_difference works on the captured graph", fix="pass only patterns")
    search = _Search(backend_named(target), tolerance)
    with mlir_context():
        captured = captured_call(f, args, kwargs).rewritten(passes)
        captured = dataclasses.replace(captured, graph=as_it_runs(captured.graph))
    tensors = [x.detach() for x in (*_tensors((tuple(args), kwargs or {})), *captured.weights.values())]
    with torch.no_grad(), torch.random.fork_rng([]):
        try:
            search.run(captured.graph, tensors, values := {})  # type: ignore[var-annotated]
        except _Found as found:
            return found.difference
        return (
            None if any(map(_is_random, all_nodes(captured.graph))) else _in_company(search, captured, tensors, values)
        )
