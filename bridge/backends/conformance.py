"""The conformance kit: each primitive of a backend against PyTorch's own kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from bridge.adapters.torch import OpOverload, pytree
from bridge.backends.executables import prepared
from bridge.backends.interface import Backend, backend_named
from bridge.backends.op_programs import capture_call
from bridge.backends.reduction import primitive_set
from bridge.backends.samples import Sample, samples_of
from bridge.capture.convention import Template
from bridge.errors import BridgeError
from bridge.ir.context import mlir_context
from bridge.ir.dtypes import describe
from bridge.lowering.pipeline import Pipeline
from bridge.lowering.stages import Stages
from bridge.ops.definition import bind, unbind
from bridge.ops.registry import overload
from bridge.targets import resolve_target


@dataclasses.dataclass
class Conformance:
    """The report of `check_conformance`. It is true if no op failed and none went unchecked."""

    passed: list[OpOverload] = dataclasses.field(default_factory=list)
    failed: dict[OpOverload, str] = dataclasses.field(default_factory=dict)
    """For each op, the first call that went wrong, and how."""
    unchecked: list[OpOverload] = dataclasses.field(default_factory=list)
    """Ops for which there is no sample."""

    def __bool__(self) -> bool:
        return not self.failed and not self.unchecked

    def __str__(self) -> str:
        lines = [f"{len(self.passed)} passed, {len(self.failed)} failed, {len(self.unchecked)} unchecked"]
        lines += [f"failed: {reason}" for reason in self.failed.values()]
        return "\n".join(lines + [f"unchecked: {op} (pass samples for it)" for op in self.unchecked])


def _fault(backend: Backend, op: OpOverload, args: Any, kwargs: Any, expected: Any, tolerances: Any) -> str | None:
    """How this call goes wrong on the backend, if it does."""
    tensors = Template.split((args, kwargs))[0]
    given = [tensor.clone() for tensor in tensors]
    try:
        with mlir_context():
            captured = prepared(capture_call(op, args, kwargs), backend)
            executable = resolve_target(backend).compile(Stages(captured, Pipeline()))
        results = captured.convention.results.fill(executable(given))
        torch.testing.assert_close(results, expected, equal_nan=True, **tolerances)
    except Exception as error:
        return " ".join(getattr(error, "cause", str(error)).split())
    if not all(((a == b) | (a != a)).all() for a, b in zip(tensors, given, strict=True)):
        return "it changes its argument"
    return None


def _shown(sample: Sample) -> str:
    texts = pytree.tree_map_only(torch.Tensor, lambda x: describe(x.shape, x.dtype), list(sample))
    return str(texts)[1:-1].replace("'", "")


def check_conformance(
    target: str,
    ops: Iterable[Any] | None = None,
    *,
    samples: Mapping[Any, Sequence[Sample]] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Conformance:
    """Compare values, shapes and dtypes with eager PyTorch, at `torch.testing`'s tolerances unless both are given.

    `ops` defaults to the backend's table, or for a compiler to every primitive that has samples. `samples` adds calls:
    for an op, tuples of its arguments in the schema's order. Raises `BridgeError` if `target` is no backend, or
    PyTorch refuses one of those samples.
    """
    backend, report = backend_named(target), Conformance()
    own = {overload(op): list(calls) for op, calls in (samples or {}).items()}
    if (rtol is None) != (atol is None):
        raise BridgeError("rtol and atol go together", fix="pass both or neither")
    if ops is None:
        ops = filter(samples_of, primitive_set()) if backend.primitives is None else backend.primitives
    for op in dict.fromkeys([*map(overload, ops), *own]):
        is_checked = False
        for position, sample in enumerate([*own.get(op, ()), *samples_of(op)]):
            args, kwargs = unbind(op, bind(op, sample, {}))
            try:
                expected = op(*args, **kwargs)
            except (RuntimeError, TypeError, IndexError) as error:
                if position < len(own.get(op, ())):
                    cause = f"PyTorch refuses the sample {op}({_shown(sample)})"
                    raise BridgeError(cause, fix="give the arguments in the schema's order") from error
                continue
            is_checked = True
            if fault := _fault(backend, op, args, kwargs, expected, {"rtol": rtol, "atol": atol}):
                report.failed[op] = f"{op}({_shown(sample)}): {fault}"
                break
        else:
            (report.passed if is_checked else report.unchecked).append(op)
    return report
