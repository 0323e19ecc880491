"""The calling convention of compiled programs, which all targets share."""

from __future__ import annotations

import abc
import dataclasses
import functools
import io
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch_mlir import ir

from bridge.adapters.jax import stablehlo_version
from bridge.adapters.mlir import stablehlo
from bridge.adapters.torch import is_plain, likeness
from bridge.capture.adopt import require_dense_cpu
from bridge.capture.captured import Captured
from bridge.capture.convention import ir_name
from bridge.errors import BridgeError, SourceLine
from bridge.graph.aliasing import SharedMemoryError, overlapping
from bridge.graph.nodes import example, placeholders
from bridge.ir.dtypes import NOT_IN_NUMPY, describe, numpy_dtype, to_numpy
from bridge.ir.walk import main_function
from bridge.lowering import signature
from bridge.lowering.sizes import known_number
from bridge.ops.effects import failure, new_seed
from bridge.ops.verifier import tensor_of
from bridge.support.timing import stage


@dataclasses.dataclass(frozen=True)
class Parameter:
    """An argument of `main` that the caller gives."""

    name: str
    shape: tuple[int | None, ...]
    dtype: torch.dtype
    is_weight: bool
    layout: tuple[int, ...] = ()

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether a tensor of this shape may be passed."""
        return len(shape) == len(self.shape) and all(own in (None, n) for own, n in zip(self.shape, shape, strict=True))

    def check(self, tensor: Any) -> None:
        """Raise `BridgeError` unless `tensor` is a dense CPU tensor that passes `check_type`."""
        require_dense_cpu(self.name, tensor)
        self.check_type(tensor)

    def check_type(self, tensor: torch.Tensor) -> None:
        """Raise `BridgeError` unless the shape, the dtype and, where it matters, the order in memory fit."""
        if tensor.dtype is not self.dtype or (tensor.shape != self.shape and not self.fits(tensor.shape)):
            wanted = describe(self.shape, self.dtype)
            raise BridgeError(
                f"{self.name} is {describe(tensor.shape, tensor.dtype)}, but the program takes {wanted}",
                fix=f"pass {wanted}, or export the program again for this input",
            )
        if self.layout and not tensor.permute(self.layout).is_contiguous():
            wanted = f"its dimensions in memory in the order {list(self.layout)}, without gaps"
            raise BridgeError(
                f"{self.name} has the strides {tensor.stride()}, but the program depends on strides and needs {wanted}",
                fix="pass it so, as .contiguous() does for the usual order, or use bridge.compile",
            )


def parameters_of(module: ir.Operation) -> list[Parameter]:
    """The arguments of `main`, without the seed."""
    main = main_function(module)
    found: list[Parameter] = []
    for argument, roles in zip(signature.body(main).arguments, signature.roles(main)[0], strict=True):
        if signature.SEED not in roles:
            named = argument.location
            name = named.name_str if isinstance(named, ir.NameLoc) else f"arg{len(found)}"
            shape, dtype = tensor_of(argument.type)
            layout = tuple(roles.get(signature.LAYOUT, ()))
            found.append(Parameter(name, tuple(shape), dtype, signature.WEIGHT in roles, layout))
    return found


def graph_parameters(captured: Captured) -> list[Parameter]:
    """The same for a program that has no module yet. A dynamic size is None."""
    names, fakes = [*captured.convention.tensors, *captured.weights], example(placeholders(captured.graph))
    names += [f"arg{position}" for position in range(len(names), len(fakes))]
    return [
        Parameter(ir_name(name), tuple(map(known_number, x.shape)), x.dtype, name in captured.weights)
        for name, x in zip(names, fakes, strict=True)
    ]


@stage("XLA")
def portable_artifact(module: ir.Operation) -> bytes:
    """Serialize a StableHLO module for jaxlib, which has its own MLIR and an older StableHLO."""
    stream = io.BytesIO()
    module.write_bytecode(stream)
    version = stablehlo.get_smaller_version(stablehlo_version(), stablehlo.get_current_version())
    return stablehlo.serialize_portable_artifact_str(stream.getvalue(), version)


def refuse_aliases(parameters: Sequence[Parameter], tensors: Sequence[torch.Tensor], written: Sequence[int]) -> None:
    """Raise `SharedMemoryError` if a tensor at a position in `written` overlaps another."""
    if (position := overlapping(tensors, written)) is not None:
        cause = f"the program changes {parameters[position].name}, which shares memory with another input"
        raise SharedMemoryError(cause, fix="pass a .clone() for one of them")


@dataclasses.dataclass(frozen=True)
class Signature:
    """What a program takes and returns. After its own results come the new values of `written`, and then the status."""

    parameters: list[Parameter]
    written: Sequence[int]
    """The positions of the arguments that it changes."""
    has_seed: bool = False
    has_status: bool = False
    numbers: Sequence[int] = ()
    """The positions of the results that Python gets as numbers."""
    checks: Sequence[dict[str, Any]] = ()

    @staticmethod
    def of(module: ir.Operation) -> Signature:
        """Read it from the attributes of a lowered module's `main`."""
        arguments, results = signature.roles(main_function(module))
        return Signature(
            parameters_of(module),
            [roles[signature.WRITES].value for roles in results if signature.WRITES in roles],
            any(signature.SEED in roles for roles in arguments),
            any(signature.STATUS in roles for roles in results),
            [position for position, roles in enumerate(results) if signature.NUMBER in roles],
            [{part.name: part.attr.value for part in check} for check in module.attributes.get(signature.CHECKS, ())],
        )

    def require_success(self, number: int, value: int) -> None:
        """Raise the error that a status stands for, if any."""
        if number:
            check = self.checks[number - 1]
            where = SourceLine(check["file"], check["line"]) if "file" in check else None
            raise failure(check["message"], check["error"], value).at(where)


class Executable(abc.ABC):
    """A compiled program on flat tensors. A target's subclass gives `execute`; the calling convention is here."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self.parameters, self.written = signature, signature.parameters, signature.written
        self.callbacks: list[str] = []
        """The ops that run by a call back to PyTorch."""
        self.placement: dict[str, list[str]] = {}
        """If it is split between targets, the ops on each."""
        self.patches: Sequence[int] = ()
        """If set, for each of `written`, how many pairs of positions and values stand for its new value, or else 0."""
        self.draws = signature.has_seed
        """Whether its results depend on the seed."""
        self._has_seed = signature.has_seed
        self._is_simple = not (signature.has_status or signature.written or signature.numbers)
        self._guard: Callable[..., bool] | None = None

    @abc.abstractmethod
    def execute(self, inputs: Sequence[torch.Tensor], seed: torch.Tensor | None) -> list[Any]:
        """All results of `main`, in new tensors. `inputs` must not change, and end with the seed if `main` has one.

        `seed` is the caller's, if it gave one.
        """

    def accept(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The tensors in the form that `execute` needs. Raises `BridgeError` unless they fit `parameters`."""
        for parameter, tensor in zip(self.parameters, tensors, strict=True):
            parameter.check(tensor)
        return tensors

    def __call__(self, tensors: Sequence[torch.Tensor], seed: torch.Tensor | None = None) -> list[Any]:
        """Take a tensor for each of `parameters`, update those in `written`, and return the program's own results."""
        if self._guard and len(tensors) == len(self.parameters) and self._guard(*tensors):
            return self.run_guarded(tensors, seed)
        inputs = self.accept(tensors)
        if tensors and all(map(is_plain, tensors)):
            self._guard = likeness(tensors)
        return self.run_guarded(tensors, seed, inputs)

    def run_guarded(
        self, tensors: Sequence[torch.Tensor], seed: torch.Tensor | None = None, inputs: Sequence[torch.Tensor] = ()
    ) -> list[Any]:
        """The fast path of a call, for a caller whose guard shows that plain tensors like these were accepted."""
        if self.written:
            refuse_aliases(self.parameters, tensors, self.written)
        inputs = inputs or tensors
        if self._has_seed:
            inputs = (*inputs, plain_copy(new_seed() if seed is None else seed))
        results = self.execute(inputs, seed)
        return results if self._is_simple else self._finish(results, tensors)

    def _finish(self, results: list[Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
        if self.signature.has_status:
            self.signature.require_success(*results.pop().tolist())
        if self.written:
            with torch.no_grad():
                write_back([tensors[position] for position in self.written], results, self.patches)
        for position in self.signature.numbers:
            results[position] = results[position].item()
        return results


class PostponedExecutable:
    """Stands for the executable that `build` gives, which waits until more than `written` is asked of it."""

    def __init__(self, build: Callable[[], Any], written: Sequence[int]) -> None:
        self._built, self.written = functools.cache(build), written

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_built")(), name)

    def __call__(self, *args: Any) -> list[Any]:
        return self._built()(*args)

    def run_guarded(self, *args: Any) -> list[Any]:
        """As for an `Executable`."""
        return self._built().run_guarded(*args)


def write_back(targets: Sequence[torch.Tensor], results: list[torch.Tensor], patches: Sequence[int] = ()) -> None:
    """Move the last of `results` into `targets`, all or none: Python acts on Ctrl-C only between bytecodes."""
    counts = patches or [0] * len(targets)
    first = len(results) - sum(2 * count or 1 for count in counts)
    new, writes = iter(results[first:]), []
    for target, count in zip(targets, counts, strict=True):
        writes += [functools.partial(target.put_, next(new), next(new)) for _ in range(count)]
        writes += [] if count else [functools.partial(target.copy_, next(new))]
    list(map(operator.call, writes))
    del results[first:]


def plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, contiguous and with no lazy flags. NumPy refuses a tensor that has no memory of its own."""
    array, bits = to_numpy(tensor), NOT_IN_NUMPY.get(tensor.dtype)
    return torch.from_numpy(array.view(numpy_dtype(bits))).view(tensor.dtype) if bits else torch.from_numpy(array)
