"""The ops that a pattern's function calls, spelled as in a captured graph.

A pattern comes without example inputs. So its structure is recorded first on guesses, with every failure of an op
passed over, and the exact ops are recorded once a place in a graph has given it real inputs.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from bridge.adapters.torch import OpOverload, TorchDispatchMode, pytree, schema
from bridge.errors import BridgeError, raising_line, summary
from bridge.graph.tracing import fake_mode_for, fresh
from bridge.ops.definition import bind

aten = torch.ops.aten
_MAX_GUESSES = 5000
_FIRST_MARK = 1009
_RANKS = (2, 1, 3, 4, 0, 5)
_PARTS = 3
_PLACEMENT = ("device", "layout", "pin_memory", "cudnn_enable", "cudnn_enabled")
_SAME_VALUE = (aten.alias.default, aten.contiguous.default, aten.lift_fresh.default, aten.lift_fresh_copy.default)


class Parameter(NamedTuple):
    position: int


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One call of an op. Its arguments, by name, hold `Parameter`s, `Result`s and constants."""

    op: OpOverload
    arguments: dict[str, Any]


class Result(NamedTuple):
    step: Step
    part: int | None


def arguments_of(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """Those arguments of a call that say what it computes."""
    return {name: value for name, value in bind(op, args, kwargs).items() if name not in _PLACEMENT}


def is_same_value(op: Any, args: Sequence[Any]) -> bool:
    """Whether a call just passes on its first argument, and may as well be missing."""
    return op in _SAME_VALUE or (op is aten.dropout.default and not (args[1] and args[2]))


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Any], *, is_guess: bool) -> None:
        super().__init__()
        self.inputs, self.is_guess = inputs, is_guess
        self.known: dict[int, tuple[Any, Any]] = {
            id(x): (x, Parameter(k)) for k, x in enumerate(inputs) if isinstance(x, torch.Tensor)
        }

    def refer(self, value: Any) -> Any:
        if id(value) in self.known:
            return self.known[id(value)][1]
        for position, mark in enumerate(self.inputs if self.is_guess else ()):
            if not isinstance(mark, torch.Tensor) and not isinstance(value, torch.Tensor) and _equal(mark, value):
                return Parameter(position)
        return list(map(self.refer, value)) if isinstance(value, list | tuple) else value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":
            return op(*args, **(kwargs or {}))
        if is_same_value(op, args) or op is aten.detach_.default:
            return args[0]
        if schema(op).is_mutable or (torch.Tag.nondeterministic_seeded in op.tags and op is not _ATTENTION):
            fix = (
                "write it out of place, which matches code in place too" if schema(op).is_mutable else "leave that out"
            )
            raise BridgeError(f"a pattern cannot search for {op}, which changes a tensor or draws", fix=fix)
        step = Step(op, {name: self.refer(value) for name, value in arguments_of(op, args, kwargs or {}).items()})
        result = pytree.tree_map_only(torch.Tensor, fresh, self._run(op, args, kwargs or {}))
        for index, part in enumerate(result) if isinstance(result, list | tuple) else [(None, result)]:
            if isinstance(part, torch.Tensor):
                self.known[id(part)] = part, Result(step, index)
        return result

    def _run(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except Exception:
            kinds = [str(result.type) for result in schema(op).returns]
            if not self.is_guess or not set(kinds) <= {"Tensor", "List[Tensor]"}:
                raise
        like = next((x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)), torch.empty(()))
        made = [like if kind == "Tensor" else [like] * _PARTS for kind in kinds]
        return made[0] if len(made) == 1 else tuple(made)


_ATTENTION = aten.scaled_dot_product_attention.default  # It draws only with a dropout.


def _equal(mark: Any, value: Any) -> bool:
    return isinstance(value, type(mark) | float) and not isinstance(value, bool) and value == mark


def record(search: Callable[..., Any], examples: Sequence[Any], *, is_guess: bool = False) -> list[Any]:
    """What `search` returns for inputs like these, each as a reference. In inference mode no op is taken apart."""
    with fake_mode_for(examples), torch.inference_mode(), torch.autocast("cpu", enabled=False):
        inputs = list(map(fresh, examples))
        with _Recorder(inputs, is_guess=is_guess) as recorder:
            results = pytree.tree_leaves(search(*inputs))
        return list(map(recorder.refer, results))


def parameters_of(search: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters that a match gives values to. Any other keeps its default."""
    listed = inspect.signature(search).parameters.values()
    return [p for p in listed if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty]


def is_constant(parameter: inspect.Parameter) -> bool:
    """Whether a parameter is annotated as anything but a tensor."""
    return parameter.annotation is not parameter.empty and "Tensor" not in str(parameter.annotation)


def _guesses(search: Callable[..., Any], rank: int) -> Iterator[list[Any]]:
    """Inputs to try, first those with the fewest that are not tensors of this rank."""
    choices = []
    for position, parameter in enumerate(parameters_of(search)):
        mark = _FIRST_MARK + position
        tensors = [torch.empty([_PARTS * 2] * n, device="meta") for n in (rank, *(n for n in _RANKS if n != rank))]
        constants = [mark, [mark], f"mark {mark}"]
        choices.append(constants if is_constant(parameter) else [tensors[0], *constants, *tensors[1:]])
    for count in range(len(choices) + 1):
        for changed in itertools.combinations(range(len(choices)), count):
            yield from map(list, itertools.product(*(c[1:] if k in changed else c[:1] for k, c in enumerate(choices))))


def steps_of(results: Sequence[Any]) -> list[Step]:
    """The steps that lead to these references."""
    found = {leaf.step: None for leaf in _references(results) if isinstance(leaf, Result)}
    for step in (steps := list(found)):
        earlier = (leaf.step for leaf in _references(step.arguments.values()) if isinstance(leaf, Result))
        steps += [found.setdefault(new, None) or new for new in earlier if new not in found]
    return steps


def _references(values: Any) -> Iterator[Parameter | Result]:
    for value in values:
        yield from (
            [value] if isinstance(value, Parameter | Result) else _references(value) if type(value) is list else ()
        )


def structures(search: Callable[..., Any]) -> list[list[Any]]:
    """What `search` returns on guessed inputs: one list of references for each way that it goes at some rank.

    Raises `BridgeError` if no guess serves, or a parameter has no part in the results.
    """
    found: dict[tuple[Any, ...], list[Any]] = {}
    failure: Exception | None = None
    for rank in _RANKS:
        for guess in itertools.islice(_guesses(search, rank), _MAX_GUESSES if not found else 1):
            try:
                results = record(search, guess, is_guess=True)
            except BridgeError:
                raise
            except Exception as error:
                failure = failure or error
                continue
            found.setdefault(tuple(step.op for step in steps_of(results)), results)
            break
        if failure and not found:
            cause = f"the pattern's search raised {summary(failure)}"
            raise BridgeError(cause, fix="write it in torch ops, on tensors", where=raising_line(failure)) from failure
    for results in found.values():
        if not results or not all(isinstance(result, Result) for result in results):
            raise BridgeError(
                "the pattern's search must return tensors that it computes", fix="apply a torch op to them"
            )
        used = {*_references(value for step in steps_of(results) for value in step.arguments.values())}
        if unused := [p.name for k, p in enumerate(parameters_of(search)) if Parameter(k) not in used]:
            cause = f"no op of the pattern's search takes {unused[0]} as it is, so a match cannot tell its value"
            raise BridgeError(cause, fix="pass it straight to an op, or leave it out")
    return list(found.values())
