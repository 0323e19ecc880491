"""`hlo-bridge ops`: the primitive set, and how any other op is handled."""

from __future__ import annotations

import difflib

import torch

from bridge import ext  # noqa: F401  It loads the whole compiler, which fills the table.
from bridge.adapters.torch import OpOverload, decompositions, find_op, is_composite, is_custom, operator_names, schema
from bridge.backends import reduction
from bridge.errors import BridgeError
from bridge.graph.passes.decompose import own_decompositions
from bridge.graph.passes.expand_inplace import is_expanded
from bridge.graph.passes.functionalize import functional_twin
from bridge.lowering.implementations import implementation_of
from bridge.lowering.table import rules


def primitive_set() -> str:
    """What a new backend must implement: the ops, with their signatures."""
    signatures = sorted(str(schema(op)) for op in reduction.primitive_set())
    ending = f"{len(signatures)} primitive overloads. Every other op is written with these, or is refused."
    return "\n".join([*signatures, "", ending])


def _overloads(text: str) -> list[OpOverload]:
    """The ops meant by `add`, `torch.add`, `aten.add.Tensor`, `aten::add` or `torch.ops.acme.scale`."""
    known = {name.replace("::", "."): name for name in operator_names()}
    name = text.removeprefix("torch.").removeprefix("ops.").removeprefix("nn.functional.").replace("::", ".")
    for dotted in (name, f"aten.{name}", f"aten.{name.replace('.', '_')}"):
        stem = dotted.removesuffix(".default")
        found = [key for key in known if key == stem or (stem == dotted and "." in stem and key.startswith(f"{stem}."))]
        if found:
            return [find_op(known[key]) for key in sorted(found)]
    near = difflib.get_close_matches(name if "." in name else f"aten.{name}", known, 3)
    hint = f"did you mean {' or '.join(near)}? " if near else ""
    raise BridgeError(f"there is no op {text!r}", fix=f"{hint}For a custom op, --import the file that defines it")


def _custom(op: OpOverload) -> str:
    found = [implementation_of(op, native=native) for native in (True, False)]
    if routes := sorted({implementation.route.value for implementation in found if implementation}):
        return f"custom op: compiled by its {' and '.join(routes)} rule"
    return "custom op: stays whole in the IR; unless its dialect lowers it, it runs by a call back to PyTorch"


def handling(op: OpOverload) -> str:
    """The first route that the compiler tries."""
    if op in reduction.DRAWS or op in reduction.ON_HOST:
        return "built in: a rule builds its StableHLO, and a backend needs no entry for it"
    if reduction.is_respelled(op):
        return "shorthand: a rule builds its StableHLO, and a backend gets it written with primitives"
    if op in rules:
        return "primitive: a rule builds its StableHLO"
    if is_custom(op):
        return _custom(op)
    if is_expanded(op):
        return "decomposed by hlo-bridge"
    if schema(op).is_mutable and (twin := functional_twin(op)):
        return f"in place: rewritten as {twin} ({handling(twin)})"
    caveat = "; refused where its result's shape depends on the data" * (torch.Tag.dynamic_output_shape in op.tags)
    if op in own_decompositions:
        return f"decomposed by hlo-bridge{caveat}"
    if not schema(op).is_mutable and (is_composite(op) or op in decompositions()):
        return f"decomposed by PyTorch; it compiles if the ops that it becomes do{caveat}"
    if caveat:
        return "refused: its result's shape depends on the data"
    return "refused: it has no rule; give it one with @bridge.register_lowering"


def describe_op(text: str) -> str:
    """The schema and the handling of each overload that `text` names."""
    return "\n".join(f"{schema(op)}\n    {handling(op)}" for op in _overloads(text))
