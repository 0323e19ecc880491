"""Splitting a module between a backend's compiler and `cpu`."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import func

from bridge import hlo
from bridge.backends.executables import ModuleExecutable
from bridge.backends.fallback.parts import OFFLOAD, Part, Partition, groups
from bridge.backends.interface import Backend
from bridge.backends.reduction import Spec
from bridge.errors import BridgeError
from bridge.ir.context import source_line
from bridge.ir.passes import Pass
from bridge.ir.walk import blocks, decomposition_of, dialect_of, main_function, operations, producer, users, walk
from bridge.lowering import signature
from bridge.lowering.callbacks import is_callback
from bridge.lowering.pipeline import Form
from bridge.lowering.stages import Stages
from bridge.ops.opaque import opaque_kind
from bridge.ops.registry import build_op, definition_for
from bridge.ops.verifier import tensor_of
from bridge.runtime.executable import Executable

_CONTROL_FLOW = ("stablehlo.if", "stablehlo.while", "stablehlo.case")
_PLUMBING = ("stablehlo.tuple", "stablehlo.get_tuple_element")
_UNLISTED = ("stablehlo.constant", "stablehlo.return", "stablehlo.custom_call", *_PLUMBING)


def _used(op: ir.Operation) -> list[ir.Value]:
    """The values that an op takes from outside itself."""
    ops = [*walk(op), op]
    own = {
        value for inner in ops for value in (*inner.results, *(x for block in blocks(inner) for x in block.arguments))
    }
    return [value for inner in ops for value in inner.operands if value not in own]


def _label(op: ir.Operation) -> str:
    return op.attributes["name"].value if op.name == "stablehlo.composite" else op.name


@dataclasses.dataclass
class _ModulePartition(Partition):
    observe: Any = None

    def _has(self, op: ir.Operation) -> bool:
        names = self.backend.keeps | self.backend.supports
        return not names.isdisjoint((op.name, _label(op), dialect_of(op))) and op.name != "stablehlo.custom_call"

    def _is_supported(self, op: ir.Operation) -> bool:
        if op.name in _PLUMBING:
            whole = users(op.result) if op.name == _PLUMBING[0] else [producer(op.operands[0])]
            return bool(whole) and all(each and each.name not in _PLUMBING and self._has(each) for each in whole)
        if op.name in _UNLISTED or not self._has(op):
            return False
        inside = walk(op) + (walk(decomposition_of(op)) if op.name == "stablehlo.composite" else [])
        if any(dialect_of(inner) == "bridge" or inner.name == "stablehlo.custom_call" for inner in inside):
            return False
        return op.name not in _CONTROL_FLOW or all(inner.name in _UNLISTED or self._has(inner) for inner in inside)

    def _must_wait(self, op: ir.Operation, pending: list[ir.Operation]) -> bool:
        if op.name.endswith(".return") or op.name == "stablehlo.custom_call" or definition_for(op):
            return True
        return op.name in _CONTROL_FLOW or not {y for each in pending for y in each.results}.isdisjoint(_used(op))

    def split(self, module: ir.Operation) -> None:
        self._module = module
        self._split_block(signature.body(main_function(module)))
        for op in walk(module):
            if definition_for(op) and dialect_of(op) in self.backend.keeps:
                cause = f"{op.name} cannot go to the backend {self.backend.name}"
                fix = "keep checks and random draws out of its regions, and the op out of composites"
                raise BridgeError(cause, fix=fix).at(source_line(op.location))

    def _split_block(self, block: ir.Block) -> None:
        supported = {op: self._is_supported(op) for op in operations(block)}
        for op, is_supported in supported.items():
            if op.name not in _UNLISTED and dialect_of(op) not in ("bridge", "func"):
                self.places[is_supported].add(_label(op))
            elif op.name == "stablehlo.custom_call":
                self.places[False].add(
                    op.attributes["backend_config"]["op"].value if is_callback(op) else "native kernels"
                )
            for inner in blocks(op) if not is_supported and op.name in _CONTROL_FLOW else ():
                self._split_block(inner)
        for group, following in list(groups(supported, supported.__getitem__, self._must_wait)):
            self._offload(group, following)

    def _offload(self, group: list[ir.Operation], following: ir.Operation) -> None:
        own, inside = {y for op in group for y in op.results}, {x for op in group for x in (op, *walk(op))}
        free = list(dict.fromkeys(x for op in group for x in _used(op) if x not in own))
        constants = [op for x in free if (op := producer(x)) and op.name == "stablehlo.constant" and self._has(op)]
        inputs = [x for x in free if producer(x) not in constants]
        results = [y for op in group for y in op.results if not inside.issuperset(users(y))]
        for kind in filter(None, (opaque_kind(value.type) for value in (*inputs, *results))):
            cause = f"a {kind.noun} would have to leave the backend {self.backend.name}, for an op that this lacks"
            fix = f"add that op to supports, or finish with the {kind.noun} before it"
            raise BridgeError(cause, fix=fix).at(source_line(following.location))
        module = ir.Operation.create("builtin.module", regions=1, ip=False).operation
        with ir.InsertionPoint(module.regions[0].blocks.append()), group[0].location:
            for op in (op for op in inside if op.name == "stablehlo.composite"):
                decomposition_of(op).clone()
            main = func.FuncOp("main", ([x.type for x in inputs], [y.type for y in results]))
            with ir.InsertionPoint(block := main.add_entry_block()):
                new = dict(zip(inputs, block.arguments, strict=True))
                for op in (*constants, *group):
                    new.update(zip(op.results, (copy := op.clone().operation).results, strict=True))
                    for inner in (copy, *walk(copy)):
                        for position, operand in enumerate(inner.operands):
                            inner.operands[position] = new.get(operand, operand)
                func.ReturnOp([new[y] for y in results])
        executable = ModuleExecutable(module, self.backend, self.observe)
        key = self.key(Part(lambda xs: executable.execute(xs, None), [Spec(*tensor_of(y.type)) for y in results]))  # type: ignore[arg-type]
        with ir.InsertionPoint(following), group[0].location:
            given = build_op(OFFLOAD, [y.type for y in results], key, list(map(hlo.Tensor, inputs)))
        for old, result in zip(results, given, strict=True):
            old.replace_all_uses_with(result.value)
        for op in reversed(group):
            op.erase()


def compiler_with_fallback(program: Stages, backend: Backend) -> Executable:
    """Compile a program for a compiler that has only the ops that it `keeps` or `supports`."""
    partition = _ModulePartition(backend, observe=program.pipeline.observe)
    offload, form = Pass("offload", partition.split), Form(backend.keeps)
    module = program.pipeline.lowered(program.module("optimized"), native=True, form=form, offload=offload)
    return partition.executable(program, module)
