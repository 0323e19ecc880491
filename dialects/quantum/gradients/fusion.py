"""Before a graph is differentiated, each life that a method other than the dense one can run becomes one op.

The adjoint method would save a dense state. Loops with a known count are unrolled here, on the graph: a value is a
tensor or a number if it is known, and else `_Picked`.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from bridge import ext
from bridge.ext import example
from dialects.quantum.ir import circuits, ops
from dialects.quantum.ir.calls import angle_names
from dialects.quantum.ir.circuits import Circuit, Places
from dialects.quantum.ir.gates import NAMED_GATES
from dialects.quantum.ir.register import Layout
from dialects.quantum.ir.tables import Placed
from dialects.quantum.simulators import lives, methods
from dialects.quantum.simulators.plans import Obstacle
from dialects.quantum.simulators.unrolling import tracer
from dialects.quantum.simulators.unrolling.tracer import MAX_FOLLOWED_ELEMENTS, Gate

aten = torch.ops.aten
_MOVING = ("select", "slice", "view", "reshape", "unsqueeze", "squeeze", "t", "transpose", "permute", "index", "unbind")
_COPYING = (aten.clone.default, aten.alias.default)
_READOUTS = (ops.expval, ops.expval_z, ops.probs)
_REGISTER = object()


@dataclasses.dataclass(eq=False)
class _Later:
    """A call in a loop's body, on the values of one trip."""

    node: Any
    inputs: Mapping[fx.Node, Any]


class _Picked(NamedTuple):
    source: fx.Node | _Later
    positions: Tensor | None = None
    """In the flat source; None for the source as it is."""
    node: fx.Node | None = None
    """The node of the graph that holds it, if one does."""


def _name(node: Any) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _is_quantum(node: Any) -> bool:
    return getattr(node.target, "namespace", None) == "quantum"


def _is_tracked(node: fx.Node) -> bool:
    """Whether its gradient is the plain one."""
    return not (node.meta.get("no_grad") or node.meta.get("autograd_function"))


def _is_plain(node: Any) -> bool:
    is_aten = (
        getattr(node.target, "namespace", None) == "aten" and torch.Tag.nondeterministic_seeded not in node.target.tags
    )
    return is_aten or getattr(node.target, "__module__", None) in ("_operator", "math", "torch")


def _is_small(fake: Any) -> bool:
    return not isinstance(fake, Tensor) or (
        all(type(n) is int for n in fake.shape) and fake.numel() <= MAX_FOLLOWED_ELEMENTS
    )


def _array(value: Any) -> Any:
    return (
        value.detach().resolve_conj().numpy()
        if isinstance(value, Tensor) and value.dtype is not torch.bfloat16
        else value
    )


class _Life:
    """The life that starts at an `alloc`. Making one raises an `Obstacle` unless that is gates and then readouts."""

    def __init__(self, alloc: fx.Node, layout: Layout) -> None:
        self.layout, self.gates, self.nodes = layout, list[Gate](), [alloc]
        self._outer: dict[fx.Node, Any] = {}
        self._latest: dict[fx.Node, tuple[list[Any], Any]] = {}
        self._steps, self._max_steps = 0, methods.max_steps(layout)
        last: Any = alloc
        while not (users := list(last.users)) or not all(user.target in _READOUTS for user in users):
            if len(users) != 1:
                raise Obstacle(lives.MIDWAY if users else "nothing reads it")
            last = self._follow(last, users[0])
        self.readouts = sorted(users)
        self.needs = list(map(self._need, self.readouts))
        outputs = [output for own, _ in self.needs for output in own]
        self.circuit = Circuit(layout, [gate.placed for gate in self.gates], outputs)

    def _follow(self, register: fx.Node, user: fx.Node) -> fx.Node:
        result = self._call(user, lambda node: _REGISTER if node is register else self._value(node))
        self.nodes += [user, *user.users] if isinstance(result, list) else [user]
        if not isinstance(result, list):
            return user
        used = [part for part in user.users if part.users]
        if len(used) != 1 or result[used[0].args[1]] is not _REGISTER:  # type: ignore[index]
            raise Obstacle("a loop gives more than the register")
        return used[0]

    def _need(self, node: Any) -> tuple[list[circuits.Output], bool]:
        given, name = self._given(node, self._value), _name(node)
        if given["shots"] or not _is_tracked(node):
            raise Obstacle(f"{name} has shots, or no gradient")
        weights = _array(given.get("coefficients"))
        return lives.outputs_of(name, given, self.layout, weights), lives.is_weighted(name, given, weights)

    def _value(self, node: fx.Node) -> Any:
        if node not in self._outer:
            # A hook is a region op on the node, whose gradient must then arrive there.
            is_followed = node.op == "call_function" and _is_plain(node) and not any(map(ext.region_call, node.users))
            found = example(node) if node.op == "get_attr" else None
            if is_followed or (node.op == "call_function" and _is_plain(node) and not isinstance(example(node), list)):
                found = self._classical(node, self._value, may_pick=is_followed)
            self._outer[node] = (
                _Picked(node, None, node)
                if found is None
                else found._replace(node=node)
                if type(found) is _Picked
                else found
            )
        return self._outer[node]

    def _classical(self, node: Any, read: Any, *, may_pick: bool = True) -> Any:
        """The value of a node if it is known or picked, and else None."""
        if not all(map(_is_small, ext.pytree.tree_leaves(example(node.all_input_nodes)))):
            return None
        unknown = next((x for x in node.all_input_nodes if _is_unknown(read(x))), None)
        if unknown is not None and node.target is operator.getitem:
            return read(unknown)[node.args[1]] if isinstance(read(unknown), list) else None
        if unknown is not None:
            is_moving = _name(node) in _MOVING and getattr(node.target, "_overloadname", "") != "dtype"
            others = (read(x) for x in node.all_input_nodes[1:])
            if not (may_pick and is_moving and _is_tracked(node) and unknown is node.args[0]) or any(
                map(_is_unknown, others)
            ):
                return None
            (source, positions, _), shape = read(unknown), example(unknown).shape
            given = torch.arange(shape.numel()).view(shape) if positions is None else positions.contiguous()
        try:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: given if x is unknown else read(x))
            result = node.target(*args, **kwargs)
        except (IndexError, RuntimeError, ZeroDivisionError) as error:  # The dense method's run raises it.
            raise Obstacle(f"{_name(node)} fails") from error
        if unknown is None:
            return () if result is None else result
        return [_Picked(source, x) for x in result] if isinstance(result, list | tuple) else _Picked(source, result)

    def _given(self, node: Any, read: Any) -> dict[str, Any]:
        """An op's arguments, with ints for wires. Angles from outside loops stay nodes until a method applies."""
        bound = ext.bind(node.target, node.args, node.kwargs)
        lazy = angle_names(_name(node)) if _name(node) in NAMED_GATES and node.graph is self.nodes[0].graph else ()
        given = {key: x if key in (*lazy, "q") else fx.map_arg(x, read) for key, x in bound.items()}
        tracer.checked_wires(self.layout, given, _name(node))
        return given

    def _call(self, node: Any, read: Any) -> Any:
        """The value of a node that may take the register."""
        if any(
            x is _REGISTER for x in map(read, node.all_input_nodes[:1] if _is_quantum(node) else node.all_input_nodes)
        ):
            if not _is_tracked(node):
                raise Obstacle("a gate has no gradient")
            if call := ext.region_call(node):
                return self._loop(call, read)
            return _REGISTER if node.target in _COPYING else self._quantum(node, read)
        if node.target is operator.getitem and isinstance(parts := read(node.args[0]), list):
            return parts[node.args[1]]
        if not _is_plain(node):
            raise Obstacle(f"it meets {_name(node)} in a loop")
        inputs, (before, result) = list(map(read, node.all_input_nodes)), self._latest.get(node, (None, None))
        if before is None or not all(map(operator.is_, before, inputs)):
            if (result := self._classical(node, read)) is None:
                if not isinstance(example(node), Tensor):
                    raise Obstacle(f"{_name(node)} in a loop depends on a value that is known only at run time")
                result = _Picked(_Later(node, dict(zip(node.all_input_nodes, inputs, strict=True))))
            self._latest[node] = inputs, result
        return result

    def _quantum(self, node: Any, read: Any) -> Any:
        name = _name(node)
        if not _is_quantum(node) or name not in (*NAMED_GATES, "gates", "unitary", "barrier", *ops.NOISE):
            whole = tracer.WHOLE_STATE if name in ("state", "entries") else f"it has {name}"
            raise Obstacle("it is measured" if name == "measure" else whole)
        given = self._given(node, read)
        if name in ops.NOISE:
            if not self.layout.is_mixed:
                raise Obstacle("it has a channel")
            parameter = given["probability"] if "probability" in given else _array(given["matrices"])
            self.gates += tracer.channel_gates(name, parameter, given["wires"])
            return [_REGISTER, None]
        if name == "gates":
            shared, batched = (functools.partial(_Row, given[key]) for key in ("shared", "batched"))
            self.gates += tracer.table_gates(given, shared, batched)
        elif name == "unitary":
            self.gates += tracer.synthesized(x if isinstance(x := _array(given["matrix"]), np.ndarray) else None, given)
        elif name != "barrier":
            placed = Placed(name, given.get("word"), tuple(given["wires"]), tuple(given["controls"]), given["adjoint"])
            self.gates.append(Gate(placed, [given[key] for key in angle_names(name)]))
        return _REGISTER

    def _graph(self, graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(ext.placeholders(graph), inputs, strict=True))
        self._steps += len(graph.nodes)
        for node in graph.nodes:
            if node.op in ("get_attr", "call_function"):
                values[node] = example(node) if node.op == "get_attr" else self._call(node, values.__getitem__)
        return list(fx.map_arg(ext.outputs(graph), values.__getitem__))

    def _loop(self, call: ext.RegionCall, read: Any) -> list[Any]:
        carry, captured = (list(fx.map_arg(part, read)) for part in (call.carries, call.captures))
        counting = ext.trip_count(call.graphs[0]) if call.op.has_carries and call.op.tests else None
        if counting is None or not isinstance(count := self._graph(counting, [*carry, *captured])[0], Tensor):
            raise Obstacle("a gate is inside a branch, or a loop whose count is known only at run time")
        for done in range(1, int(count) + 1):
            before, carry = self._steps, self._graph(call.graphs[1], [*carry, *captured])
            if self._steps + (self._steps - before) * (int(count) - done) > self._max_steps:
                raise Obstacle(f"its loops unroll to more than {self._max_steps:,} ops")
        return carry

    def angles(self) -> list[Any]:
        return [self._value(x) if isinstance(x, fx.Node) else x for gate in self.gates for x in gate.angles]


class _Row(NamedTuple):
    """An element or a row of an operand of a table."""

    operand: Any
    position: int


def _is_unknown(value: Any) -> bool:
    return type(value) is _Picked or value is _REGISTER or (isinstance(value, list) and any(map(_is_unknown, value)))


def _joined(shared: Sequence[Tensor], batched: Sequence[Tensor], copies: int) -> tuple[Tensor, Tensor]:
    vector = torch.cat([x.double().flatten() for x in shared]) if shared else torch.zeros(0, dtype=torch.float64)
    rows = torch.cat([x.double().reshape(-1, copies) for x in batched]) if batched else vector.new_zeros(0, copies)
    return vector, rows


def _finished(name: str, values: Tensor, start: int, count: int, weights: Any, like: Tensor) -> Tensor:
    own = values[:, start : start + count]
    if name == "expval":
        own = (own if weights is None else own * weights).sum(1)
    elif name == "probs":
        own = own @ torch.tensor(circuits.walsh_matrix(count).tolist(), dtype=torch.float64)
        own = own - own.detach().clamp(max=0)
    return own.reshape(like.shape).to(like.dtype)


class _Fuser(ext.Rewriter):
    def __init__(self, graph: fx.Graph, lives: Sequence[_Life]) -> None:
        super().__init__()
        self._dropped = {node for life in lives for node in life.nodes}
        self._lives = {node: life for life in lives for node in life.readouts}
        self._results: dict[_Life, fx.Node] = {}
        self._built: dict[int, tuple[Any, fx.Node]] = {}
        self.finish(self.run(graph))
        for node in reversed(self.graph.nodes):
            if not node.users and (node.op == "get_attr" or _name(node) in (*_MOVING, "getitem")):
                self.graph.erase_node(node)

    def _node(self, value: Any) -> Any:
        """The node of a value, or of the source of picked elements."""
        if isinstance(own := value.node if type(value) is _Picked else value, fx.Node):
            return self.read(own)
        if type(value) is _Picked and value.positions is None:
            return self._node(value.source)
        if type(value) is _Picked:
            return ext.call_traced(self, torch.take, self._node(value.source), self._node(value.positions))
        if isinstance(value, Tensor | _Later) and id(value) not in self._built:
            if isinstance(value, Tensor):
                node = self.add("get_attr", "constant", attribute=value, val=value)
            else:
                outer, self.origin = self.origin, value.node.meta
                args, kwargs = fx.map_arg((value.node.args, value.node.kwargs), lambda x: self._node(value.inputs[x]))
                node, self.origin = ext.call_traced(self, value.node.target, *args, **kwargs), outer
            self._built[id(value)] = value, node
        return self._built[id(value)][1] if isinstance(value, Tensor | _Later) else value

    def _circuit(self, life: _Life) -> fx.Node:
        tables: tuple[dict[Any, int], ...] = {}, {}, {}
        """Where each source starts among the shared angles and among the rows, and where each number is."""
        sizes, found, copies = [0, 0, 0], [], life.layout.copies
        for angle in life.angles():
            if isinstance(angle, _Row):
                source, position = self._node(angle.operand), angle.position
                kind = example(source).ndim - 1
            elif type(angle) is _Picked and angle.positions is not None and not angle.positions.ndim:
                source, position, kind = self._node(angle.source), int(angle.positions), 0
            elif type(angle) is _Picked or (isinstance(angle, Tensor) and angle.ndim):
                source, position = self._node(angle), 0
                kind = example(source).ndim
            else:
                source, position, kind = float(angle), 0, 2
            if source not in tables[kind]:
                tables[kind][source] = sizes[kind]
                sizes[kind] += 1 if kind == 2 else example(source).numel() // (copies if kind else 1)
            found.append((kind, tables[kind][source] + position))
        positions = np.array([(k, ~k, sizes[0] + k)[kind] for kind, k in found], np.int64)
        description = circuits.describe(life.circuit, Places(positions, np.array(list(tables[2]), float)))
        operands = ext.call_traced(self, _joined, list(tables[0]), list(tables[1]), copies)
        return ext.call_traced(self, circuits.circuit_op, *operands, description)

    def rewrite(self, node: fx.Node) -> Any:
        if node in self._dropped:
            return None
        if (life := self._lives.get(node)) is None:
            return super().rewrite(node)
        if life not in self._results:
            own, self.origin = self.origin, life.nodes[0].meta
            self._results[life], self.origin = self._circuit(life), own
        index = life.readouts.index(node)
        start, (outputs, is_sum) = sum(len(own) for own, _ in life.needs[:index]), life.needs[index]
        weights: Any = node.args[1] if node.target is ops.expval and not is_sum else None
        finish = functools.partial(_finished, _name(node), like=example(node))
        return ext.call_traced(self, finish, self._results[life], start, len(outputs), weights and self.read(weights))


def _read(alloc: fx.Node, layout: Layout) -> tuple[_Life, Circuit]:
    if any(ext.is_overridden(op) for op in (*ops.UNITARY_NAMES, *ops.NOISE.values(), *_READOUTS)):
        raise Obstacle("one of the dialect's ops has a rule of the user's")
    return (life := _Life(alloc, layout)), life.circuit


def fuse_lives(graph: fx.Graph) -> fx.Graph:
    """The graph with a `quantum.circuit` for each life that gains by it; the graph itself if none does."""
    chosen, regions = [], dict[fx.Node, fx.Graph]()
    for node in graph.nodes:
        if isinstance(inner := example(node), fx.Graph) and (fused := fuse_lives(inner)) is not inner:
            regions[node] = fused
        elif node.target in (ops.alloc, ops.alloc_mixed) and all(type(n) is int for n in example(node).shape):
            layout = Layout.of(example(node))
            decision = methods.choose_for_circuit(
                layout, node.meta.get("line"), functools.partial(_read, node, layout), True
            )
            chosen += [decision.subject] if decision.plan else []
            if decision.obstacles and not decision.plan:
                methods.require_forced(decision)
                decision.announce()
    if not (chosen or regions):
        return graph
    fuser = _Fuser(graph, chosen)
    for node, fused in regions.items():
        fuser.values[node].meta["attribute"] = fused
    return fuser.graph


def _through_circuit(cotangents: Any, results: Any, **arguments: Any) -> Mapping[str, Tensor]:
    return dict(zip(("shared", "batched"), circuits.circuit_backward(cotangents[0], **arguments), strict=True))


ext.register_gradient(circuits.circuit_op, _through_circuit)
