"""A graph with dynamic sizes, for one set of them. No Python code of the user's runs again."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx

from bridge.adapters.torch import FakeTensor, OpOverload, is_custom, pytree
from bridge.capture.dynamic_shapes.size_rules import AssumptionError, SizeRules
from bridge.capture.failures import quietly
from bridge.errors import summary
from bridge.graph.nodes import SYMBOLIC, Rewriter, example, placeholders, subgraph
from bridge.graph.passes.manager import GraphPass, run_graph_passes
from bridge.graph.regions import RegionCall, region_ops

aten = torch.ops.aten
_NUMBERS = (bool, int, float)


def _too_small(cause: str) -> AssumptionError:
    return AssumptionError(
        f"the program was captured for dynamic sizes of at least 2, and does not hold for these: {cause}",
        fix="export it with fixed sizes for this input, or use bridge.compile, which does so itself",
    )


def _shapes(value: Any) -> list[list[Any]]:
    return [list(x.shape) for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]


def _confirm_shapes(node: fx.Node) -> None:
    """Raise if an op's real shapes differ from the captured ones, which assume that no dynamic size is 0 or 1."""
    args, kwargs = given = example((node.args, node.kwargs))
    fakes = [x for x in pytree.tree_leaves(given) if isinstance(x, FakeTensor)]
    promised = _shapes(example(node))
    if not fakes or any(isinstance(x, SYMBOLIC) for x in pytree.tree_leaves((given, promised, _shapes(given)))):
        return
    op: Any = node.target
    if op in (aten.view.default, aten._unsafe_view.default):  # Strides mean nothing in the IR.
        op = aten.reshape.default
    with fakes[0].fake_mode, torch.inference_mode(False), torch.no_grad(), quietly():
        try:
            found = _shapes(op(*args, **kwargs))
        except Exception as error:
            raise _too_small(f"{node.target} raises {summary(error)}") from None
    # Further results are kept for a backward op, and their shapes depend on which kernel would run.
    if found[:1] != promised[:1] or (op.is_view and found != promised):
        raise _too_small(f"{node.target} gives the shapes {found}, not {promised}")


class _Substitution:
    def __init__(self, values: Mapping[Any, Any]) -> None:
        self.values = values
        self.has_small_size = any(size < 2 for size in values.values())
        self._tensors: dict[int, torch.Tensor] = {}

    def __call__(self, fake: Any) -> Any:
        if isinstance(fake, SYMBOLIC):
            return self._number(fake)
        if not isinstance(fake, FakeTensor) or all(isinstance(n, int) for n in (*fake.shape, *fake.stride())):
            return fake
        if id(fake) not in self._tensors:
            shape, strides = ([self(n) for n in numbers] for numbers in (fake.shape, fake.stride()))
            if any(isinstance(size, int) and size < 0 for size in shape):
                raise _too_small(f"a result would have the shape {shape}")
            with fake.fake_mode, torch.inference_mode(False):
                self._tensors[id(fake)] = torch.empty_strided(shape, strides, dtype=fake.dtype, device="cpu")
        return self._tensors[id(fake)]

    def _number(self, fake: Any) -> Any:
        expression = sympy.sympify(fake.node.expr.xreplace(self.values))
        if not expression.free_symbols:
            return fake.node.pytype(expression)
        environment = fake.node.shape_env
        if isinstance(fake, torch.SymBool):
            return environment.create_symboolnode(expression)
        create = environment.create_symintnode if isinstance(fake, torch.SymInt) else environment.create_symfloatnode
        return create(expression, hint=None)


class _Specializer(Rewriter):
    def __init__(self, substitute: _Substitution) -> None:
        super().__init__()
        self.substitute = substitute

    def rewrite(self, node: fx.Node) -> Any:
        try:
            return self._specialized(node)
        except AssumptionError as error:
            raise error.at(node.meta.get("line")) from None

    def _specialized(self, node: fx.Node) -> Any:
        if node in self.values:
            return self.values[node]
        if subgraph(node) is not None:
            return None  # Its call makes a new one.
        fake = pytree.tree_map(self.substitute, node.meta.get("val"))
        if node.op == "call_function" and isinstance(node.meta.get("val"), SYMBOLIC) and isinstance(fake, _NUMBERS):
            return fake
        given: Any = (node.args, node.kwargs)
        args, kwargs = fx.node.map_aggregate(
            given, lambda x: self.read(x) if isinstance(x, fx.Node) else self.substitute(x)
        )
        if op := region_ops.get(node.target):
            call = op.parse(args)._replace(regions=op.parse(node.args).graphs)
            is_decided = call.operands and not op.has_carries and all(isinstance(x, _NUMBERS) for x in call.operands)
            if is_decided and call.operands != op.parse(node.args).operands:
                return op.evaluate(call._replace(regions=[functools.partial(self._inlined, r) for r in call.regions]))
            args = self._without_constants(call).args
        copied = self.copy(node, lambda _: None, val=fake)
        copied.args, copied.kwargs = args, kwargs
        if self.substitute.has_small_size and isinstance(node.target, OpOverload) and not is_custom(node.target):
            _confirm_shapes(copied)
        return copied

    def _inlined(self, branch: fx.Graph, *operands: Any) -> list[Any]:
        self.values.update(zip(placeholders(branch), operands, strict=True))
        return self.run(branch)

    def _without_constants(self, call: RegionCall) -> RegionCall:
        """The call with its graphs specialized, and without the captures that have become constants."""
        regions = []
        for graph in call.regions:
            inner = _Specializer(self.substitute)
            pairs = zip(placeholders(graph)[len(call.carries) :], call.captures, strict=True)
            inner.values.update((node, value) for node, value in pairs if isinstance(value, _NUMBERS))
            regions.append(self.add("get_attr", "region", attribute=inner.finish(inner.run(graph))))
        return call._replace(regions=regions, captures=[x for x in call.captures if not isinstance(x, _NUMBERS)])


def specialize(graph: fx.Graph, rules: SizeRules, sizes: Mapping[str, int]) -> fx.Graph:
    """The graph for these values of the named sizes. Any others stay dynamic."""
    values = {symbol: sympy.Integer(sizes[name]) for symbol, name in rules.symbols.items() if name in sizes}
    specializer = _Specializer(_Substitution(values))
    return run_graph_passes(graph, [GraphPass("specialize", lambda graph: specializer.finish(specializer.run(graph)))])
