"""Threading the random seed and the error status through the program and all its regions."""

from __future__ import annotations

import dataclasses

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.errors import BridgeError
from bridge.ir.context import before, source_line
from bridge.ir.passes import register_pass
from bridge.ir.walk import (
    blocks,
    decomposition_of,
    inline_region,
    main_function,
    operations,
    replace,
    set_operands,
    terminator,
    walk,
)
from bridge.lowering import signature
from bridge.lowering.callbacks import is_callback
from bridge.lowering.signature import SEED, STATUS
from bridge.ops.effects import CHECK, DRAW, GET_STATE, SET_STATE, STRIDE, mix
from bridge.ops.registry import arguments_of

COMPOSITE = "stablehlo.composite"
State = dict[str, hlo.Tensor]


def _effect(op: ir.Operation) -> str | None:
    if op.name in (DRAW, GET_STATE, SET_STATE):
        return SEED
    return STATUS if op.name == CHECK or is_callback(op) else None


def _effects_within(op: ir.Operation) -> list[str]:
    """The effects of `op`, of the ops in its regions and of the decompositions of composites among them."""
    ops = [*walk(op), op]
    kept = [effect for inner in ops if inner.name == COMPOSITE for effect in _effects_within(decomposition_of(inner))]
    return sorted(filter(None, {*map(_effect, ops), *kept}))


def _is_clear(status: hlo.Tensor) -> hlo.Tensor:
    return hlo.compare("EQ", hlo.pick(status, 0, 0), 0)


@dataclasses.dataclass
class _Threader:
    checks: list[dict[str, object]]
    can_fail: bool
    _outcomes: dict[ir.Value, tuple[hlo.Tensor, hlo.Tensor]] = dataclasses.field(default_factory=dict)
    """For the status after a check: whether it was clear before, and whether the check passed. The next check reads
    these, since IREE's compiler hangs on a chain of three that each slice the status."""

    def block(self, block: ir.Block, state: State) -> State:
        state = dict(state)
        for op in operations(block):
            if _effect(op) or len(op.regions) or op.name == COMPOSITE:
                with before(op):
                    results = self._op(op, state)
                if results is not None:
                    replace(op, results)
        return state

    def _op(self, op: ir.Operation, state: State) -> list[ir.Value] | None:
        """Build what replaces `op`, if anything does, and update `state`."""
        if op.name == DRAW:
            state[SEED] = state[SEED] + STRIDE
            return [mix(state[SEED]).value]
        if op.name == GET_STATE:
            return [state[SEED].value]
        if op.name == SET_STATE:
            state[SEED] = hlo.Tensor(op.operands[0])
            return []
        if op.name == CHECK:
            state[STATUS] = self._check(op, state[STATUS])
            return []
        if is_callback(op):
            operands = [state[STATUS], *map(hlo.Tensor, op.operands)]
            state[STATUS], *results = hlo.custom_call(
                op.attributes["call_target_name"].value,
                [state[STATUS].type, *op.results.types],
                operands,
                config=op.attributes["backend_config"],
                has_side_effect=True,
            )
            return [result.value for result in results]
        effects = _effects_within(op)
        if op.name == "stablehlo.while" and (effects or self.can_fail):
            return self._loop(op, state, sorted({*effects, *([STATUS] if self.can_fail else [])}))
        if op.name in ("stablehlo.if", "stablehlo.case"):
            return self._branches(op, state, effects)
        if op.name == COMPOSITE and effects:
            return self._composite(op, state, effects)
        if effects:
            raise BridgeError(f"{op.name} holds a check, a draw or a call back", fix="move that out of its region")
        return None

    def _check(self, op: ir.Operation, status: hlo.Tensor) -> hlo.Tensor:
        """The first failure stays."""
        arguments, where = arguments_of(op), source_line(op.location)
        self.checks.append({key: arguments[key] for key in ("message", "error")} | (where._asdict() if where else {}))
        value = hlo.constant(0) if arguments["value"] is None else arguments["value"]
        # XLA would run a concatenation as a step of its own.
        failed = hlo.select(hlo.constant([True, False]), len(self.checks), value)
        earlier = self._outcomes.get(status.value)
        was_clear = earlier[0] & earlier[1] if earlier else _is_clear(status)
        status = hlo.select(was_clear & ~arguments["ok"], failed, status)
        self._outcomes[status.value] = was_clear, arguments["ok"]
        return status

    def _extended(self, op: ir.Operation, operands: list[hlo.Tensor], state: State, effects: list[str]) -> ir.Operation:
        """A twin of `op` that takes over its regions and has a further result for each effect."""
        types = [*op.results.types, *(state[effect].type for effect in effects)]
        twin = hlo.create_op(op.name, types, [*map(hlo.Tensor, op.operands), *operands], regions=len(op.regions))
        for source, target in zip(op.regions, twin.regions, strict=True):
            source.blocks[0].append_to(target)
        return twin

    def returning_state(self, block: ir.Block, state: State, effects: list[str]) -> None:
        after, end = self.block(block, state), terminator(block)
        set_operands(end, [*end.operands, *(after[effect].value for effect in effects)])

    @staticmethod
    def _finish(twin: ir.Operation, state: State, effects: list[str]) -> list[ir.Value]:
        count = len(twin.results) - len(effects)
        state.update(zip(effects, hlo.results_of(twin)[count:], strict=True))
        return list(twin.results)[:count]

    def _branches(self, op: ir.Operation, state: State, effects: list[str]) -> list[ir.Value]:
        twin = self._extended(op, [], state, effects)
        for block in blocks(twin):
            self.returning_state(block, state, effects)
        return self._finish(twin, state, effects)

    def _composite(self, op: ir.Operation, state: State, effects: list[str]) -> list[ir.Value]:
        """The seed and the status become its last operands and results."""
        function = decomposition_of(op)
        block = signature.body(function)
        inside = {e: hlo.Tensor(block.add_argument(state[e].type, op.location)) for e in effects}
        dataclasses.replace(self, can_fail=STATUS in effects).returning_state(block, inside, effects)
        signature.declare(function, [], [])
        twin = self._extended(op, [state[effect] for effect in effects], state, effects)
        for name in op.attributes:
            twin.attributes[name] = op.attributes[name]
        return self._finish(twin, state, effects)

    def _loop(self, op: ir.Operation, state: State, effects: list[str]) -> list[ir.Value]:
        twin = self._extended(op, [state[effect] for effect in effects], state, effects)
        test, body = blocks(twin)
        inside = [
            state | {e: hlo.Tensor(block.add_argument(state[e].type, op.location)) for e in effects}
            for block in (test, body)
        ]
        if STATUS in effects:
            # After a failure the carry is meaningless, and might never end the loop.
            end = terminator(test)
            with before(end):
                going = hlo.Tensor(end.operands[0]) & _is_clear(inside[0][STATUS])
            set_operands(end, [going.value])
        self.returning_state(body, inside[1], effects)
        return self._finish(twin, state, effects)


def _move_test_into_body(op: ir.Operation) -> None:
    """A test can return nothing but its verdict, so one with effects runs before the loop and after each trip."""
    _, body = blocks(op)
    with before(op):
        first = hlo.Tensor(*inline_region(op, 0, list(op.operands)))
        end = terminator(body)
        with before(end):
            (following,) = inline_region(op, 0, list(end.operands))
        set_operands(end, [*end.operands, following])
        body.add_argument(first.type, op.location)
        types = [*op.results.types, first.type]
        rotated = hlo.create_op("while", types, [*map(hlo.Tensor, op.operands), first], regions=2)
        hlo.fill_region(rotated.regions[0], types, lambda *carry: carry[-1:])
        body.append_to(rotated.regions[1])
    replace(op, list(rotated.results)[:-1])


@register_pass("thread-effects")
def thread_effects(module: ir.Operation) -> None:
    """Give `main` a seed if it draws random numbers, and a status if it can fail."""
    main = main_function(module)
    effects = _effects_within(module)
    if not effects:
        return
    reached = [main, *(decomposition_of(op) for op in walk(module) if op.name == COMPOSITE)]
    if any(reached.count(op) != 1 and _effects_within(op) for op in operations(module.regions[0].blocks[0])):
        raise BridgeError("only main may hold checks, draws and calls back", fix="inline the other functions")
    for op in walk(module):
        if op.name == "stablehlo.while" and any(
            _effects_within(inner) for inner in operations(op.regions[0].blocks[0])
        ):
            _move_test_into_body(op)
    block, (arguments, results) = signature.body(main), signature.roles(main)
    if any(effect in roles for effect in effects for roles in (*arguments, *results)):
        raise BridgeError("main has a seed or a status already", fix="add random ops and checks to the hybrid stage")
    state: State = {}
    if SEED in effects:
        state[SEED] = hlo.Tensor(
            block.add_argument(hlo.tensor_type((), torch.int64), ir.Location.name("seed", main.location))
        )
        arguments.append({SEED: True})
    if STATUS in effects:
        with ir.InsertionPoint.at_block_begin(block), main.location:
            state[STATUS] = hlo.constant([0, 0])
        results.append({STATUS: True})
    threader = _Threader([], STATUS in effects)
    threader.returning_state(block, state, [STATUS] if STATUS in effects else [])
    signature.declare(main, arguments, results)
    if threader.checks:
        module.attributes[signature.CHECKS] = ir.ArrayAttr.get([hlo.attribute(check) for check in threader.checks])
