"""The methods of simulation, and the choice among them. A new method is one `Method`, in one of the tables here.

Each register gets the cheapest that applies, or the one that the user forces. The dense method takes all that is left.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bridge import BridgeError, ext
from bridge.ext import ir
from dialects.quantum.ir import circuits
from dialects.quantum.ir.channels import CHANNELS
from dialects.quantum.ir.circuits import Circuit
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.register import MAX_SIMULATED, Layout
from dialects.quantum.ir.tables import Table
from dialects.quantum.simulators import lives, lowering, parts, plans
from dialects.quantum.simulators.cones import LIGHT_CONE
from dialects.quantum.simulators.pauli_basis import PAULI_BASIS
from dialects.quantum.simulators.plans import Limits, Method, Obstacle, Plan
from dialects.quantum.simulators.sector import BATCH, MIN_COPIES, SECTOR
from dialects.quantum.simulators.shots import loops, tree
from dialects.quantum.simulators.statevector.method import simulator_class

AUTO, DENSE = "auto", "dense"
CIRCUIT_METHODS = [SECTOR, LIGHT_CONE, BATCH, PAULI_BASIS]
"""They take a `Circuit`."""
SHOT_METHODS = [tree.TREE]
"""They take a `Shots`."""
NAMES = (DENSE, *(method.name for method in (*CIRCUIT_METHODS, *SHOT_METHODS)))
_MARGIN = 0.7
"""The costs are rough, so a method must be so much cheaper than the dense one."""
_MIN_ANALYZED_BITS = 8
_ALLOCS, _FUSED = ("quantum.alloc", "quantum.alloc_mixed"), ("quantum.circuit", "quantum.circuit_backward")
_CLIFFORD = {
    *(name for name, gate in GATES.items() if gate.stim),
    *(name for name, channel in CHANNELS.items() if channel.stim),
    *("alloc", "measure", "misread", "barrier", "kraus", "clone", *lives.READOUTS),
}


@dataclasses.dataclass
class Decision:
    layout: Layout
    where: Any
    obstacles: dict[str, str] = dataclasses.field(default_factory=dict)
    method: str = DENSE
    plan: Plan | None = None
    subject: Any = None
    """What the plan replaces."""

    @property
    def others(self) -> str:
        """Why no other method is used."""
        names: dict[str, list[str]] = {}
        for name, obstacle in self.obstacles.items():
            names.setdefault(obstacle, []).append(name)
        return "; ".join(text if len(names) == 1 else f"not {' or '.join(own)}: {text}" for text, own in names.items())

    def announce(self) -> None:
        reason = self.plan.reason if self.plan and self.method != DENSE else self.others or "it was asked for"
        choices, choice = (
            ext.method_request().choices,
            ext.MethodChoice(str(self.layout), self.method, reason, self.where),
        )
        if getattr(self.subject, "name", None) != "quantum.circuit_backward" or choice not in choices:
            choices.append(choice)


def max_steps(layout: Layout) -> float:
    """How many ops an analysis may unroll. That takes time even if no method applies, so it must stand to gain."""
    if ext.method_request().method != AUTO or layout.index_bits > 28:
        return 2_000_000
    return 50_000 if layout.copies << layout.index_bits > 1 << 14 else 3000


def choose(
    decision: Decision, methods: Sequence[Method], read: Callable[[], tuple[Any, Any, float]], is_native: bool
) -> Decision:
    """`read` gives what a plan would replace, what the `methods` analyze, and the dense method's cost."""
    forced = ext.method_request().method
    candidates = [method for method in methods if forced in (AUTO, method.name)]
    try:
        subject, analyzed, cost = read() if candidates else (None, None, 0.0)
    except Obstacle as obstacle:
        decision.obstacles |= {method.name: str(obstacle) for method in candidates}
        return decision
    is_possible = forced == AUTO and decision.layout.index_bits <= MAX_SIMULATED
    limit = cost * _MARGIN if is_possible else math.inf
    for method in candidates:
        try:
            decision.plan = plan = method.analyze(analyzed, Limits(limit, is_native))
        except Obstacle as obstacle:
            decision.obstacles[method.name] = str(obstacle)
        else:
            decision.method, decision.subject, limit = method.name, subject, plan.cost
    return decision


def choose_for_circuit(
    layout: Layout, where: Any, read: Callable[[], tuple[Any, Circuit]], is_native: bool
) -> Decision:
    def with_cost() -> tuple[Any, Circuit, float]:
        is_small = layout.index_bits < _MIN_ANALYZED_BITS and layout.copies < MIN_COPIES
        if is_small and ext.method_request().method == AUTO:
            raise Obstacle("it is too small for another method to gain")
        subject, circuit = read()
        return subject, circuit, plans.dense_cost(circuit)

    return choose(Decision(layout, where), CIRCUIT_METHODS, with_cost, is_native)


def require_forced(decision: Decision) -> None:
    if (forced := ext.method_request().method) not in (AUTO, decision.method):
        is_for_shots = any(method.name == forced for method in SHOT_METHODS)
        obstacle = decision.obstacles.get(forced, "it is no shot of qu.shots" if is_for_shots else "it is measured")
        cause = f"the method {forced} cannot run {decision.layout}: {obstacle}"
        raise BridgeError(cause, fix='use method="auto"').at(decision.where)


def _fused(op: ir.Operation, is_native: bool) -> Decision:
    circuit, _ = circuits.parse(op.attributes["description"].value)
    forced, where = ext.method_request().method, ext.source_line(op.location)
    cost = math.inf if circuit.layout.is_mixed else plans.dense_cost(circuit)
    decision = choose(Decision(circuit.layout, where), CIRCUIT_METHODS, lambda: (op, circuit, cost), is_native)
    if decision.plan is None and circuit.layout.is_mixed:
        cause = f"the gradient of {circuit.layout} was built for the method {PAULI_BASIS.name}, and not for {forced}"
        raise BridgeError(cause, fix="export it again with that method").at(where)
    if decision.plan is None:

        def build(angles: Any, cotangent: Any = None) -> Any:
            make, dtype = simulator_class(is_native), circuit.layout.dtype
            return parts.run_densely(make, dtype, parts.whole(circuit, angles), angles, cotangent)

        decision.plan, decision.subject = Plan(cost, "", build), op
    return decision


def _of_life(alloc: ir.Operation, layout: Layout) -> tuple[lives.Life, Circuit]:
    return (life := lives.Life(alloc, max_steps(layout))), life.circuit


def _of_shots(loop: ir.Operation) -> tuple[loops.Shots, loops.Shots, float]:
    return (shots := loops.Shots(loop)), shots, tree.dense_cost(shots)


def _decisions(module: ir.Operation, is_native: bool) -> Iterator[Decision]:
    """One for each register. Nothing is changed, so all are made before any is carried out."""
    ops, in_shots, taken = ext.walk(module), dict[ir.Operation, Decision](), set[ir.Operation]()
    for loop in reversed(ops):
        if loops.is_shots(loop) and loop not in taken and (start := loops.first_register(loop)):
            with ext.before(start):
                decision = Decision(Layout.of_type(start.result.type), ext.source_line(start.location))
                in_shots[start] = choose(decision, SHOT_METHODS, functools.partial(_of_shots, loop), is_native)
            if decision.plan:
                taken.update(ext.walk(loop))
                yield decision
    for op in ops:
        if op.name in _ALLOCS and op not in taken and ext.users(op.result):
            with ext.before(op):
                layout, where = Layout.of_type(op.result.type), ext.source_line(op.location)
                if None in layout.batch:
                    raise BridgeError(
                        "a register's batch size is dynamic", fix="export this stage with a fixed batch size"
                    )
                decision = choose_for_circuit(layout, where, functools.partial(_of_life, op, layout), is_native)
            decision.obstacles |= in_shots[op].obstacles if op in in_shots else {}
            is_copied = any(start.name == "quantum.clone" and x.plan for start, x in in_shots.items())
            if not (is_copied and any(ext.method_request().method == method.name for method in SHOT_METHODS)):
                require_forced(decision)
            yield decision
        elif op.name in _FUSED:
            require_forced(decision := _fused(op, is_native))
            yield decision


def _quantum_names(op: ir.Operation) -> list[str]:
    if op.name == "quantum.gates":
        return [gate.name for gate in Table.parse(op.attributes["table"].value).gates]
    return [op.name.removeprefix("quantum.")] if op.name.startswith("quantum.") else []


def _require_memory(decision: Decision, module: ir.Operation, states: int = 1) -> None:
    if decision.method != DENSE:
        assert decision.plan is not None
        return ext.require_memory(decision.plan.memory, f"{decision.layout} by {decision.method}", "use fewer qubits")
    names = {name for op in ext.walk(module) for name in _quantum_names(op)}
    advice = f"no other method applies ({decision.others}); " * bool(decision.obstacles)
    advice += 'the circuit is Clifford, so use target="stim" or --target stim, or else ' * (names <= _CLIFFORD)
    try:
        return decision.layout.require_memory(states, advice)
    except BridgeError as error:
        raise error.at(decision.where) from None


def _is_too_large(op: ir.Operation) -> bool:
    is_fused = op.name in _FUSED
    with ext.before(op):
        layout = (
            circuits.parse(op.attributes["description"].value)[0].layout if is_fused else Layout.of_type(op.result.type)
        )
    try:
        layout.require_memory(3 if is_fused else 1)
    except BridgeError:
        return True
    return False


def require_memory(module: ir.Operation) -> None:
    """Raise `BridgeError` if a register does not fit this machine under its method."""
    ops = ext.walk(module)
    if any(_is_too_large(op) for op in ops if op.name in (*_ALLOCS, *_FUSED)):
        for decision in _decisions(module, ext.method_request().is_native):
            _require_memory(decision, module, 3 if isinstance(decision.subject, ir.Operation) else 1)
    for op in ops:
        if op.name == "quantum.start_pair":
            with ext.before(op):
                Layout.of_type(op.result.type).require_memory(3)  # A pair comes from a saved state.


def lower(module: ir.Operation, *, native: bool) -> None:
    """Lower every register by the method that its life allows."""
    for op in ext.walk(module):
        if op.name in _ALLOCS and not ext.users(op.result):
            op.erase()
    decisions = list(_decisions(module, native))
    for decision in decisions:
        if decision.method == DENSE and decision.layout.index_bits > MAX_SIMULATED:
            _require_memory(decision, module)
        decision.announce()
    # A later plan may read the results of an earlier one, by their values of before.
    for decision in sorted(filter(lambda x: x.plan, decisions), key=_position(module), reverse=True):
        assert decision.plan is not None
        if isinstance(decision.subject, ir.Operation):
            lives.replace_circuit_op(decision.subject, decision.plan)
        else:
            decision.subject.replace(decision.plan)
    lowering.lower(module, simulator_class(native, ext.device_count(module)))


def _position(module: ir.Operation) -> Callable[[Decision], int]:
    order = functools.cache(lambda: {op: position for position, op in enumerate(ext.walk(module))})
    return lambda decision: order()[getattr(decision.subject, "first_result", decision.subject)]
