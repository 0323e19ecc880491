"""What a backend consists of, and the backends that `target=` can name."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch_mlir import ir

from bridge.adapters.torch import OpOverload
from bridge.errors import BridgeError
from bridge.ir.passes import Pass
from bridge.lowering.pipeline import kept_dialects
from bridge.lowering.table import is_primitive
from bridge.ops.registry import overload
from bridge.targets import named_targets

Transform = Callable[[fx.GraphModule], fx.GraphModule | None]
Compiler = Callable[[ir.Operation], Callable[..., Sequence[Any]]]


@dataclasses.dataclass(frozen=True, eq=False)
class Backend:
    """What `register_backend` was given, and returns. `op in backend` tells whether decomposition stops at `op`."""

    name: str
    primitives: Mapping[OpOverload, Callable[..., Any]] | None
    compiler: Compiler | None
    fx_transforms: Sequence[Transform]
    mlir_passes: Sequence[Pass | str]
    to_array: Callable[[torch.Tensor], Any]
    to_tensor: Callable[[Any], torch.Tensor]
    keeps: frozenset[str] = frozenset()
    fallback: str | None = None
    supports: frozenset[str] = frozenset()

    def __contains__(self, op: object) -> bool:
        return is_primitive(op) or op in (self.primitives or ())


backends: dict[str, Backend] = {}


def backend_named(target: str) -> Backend:
    """The backend that was registered as `target`. Raises `BridgeError` if there is none."""
    if not isinstance(target, str) or target not in backends:
        fix = "register it with bridge.register_backend" + (f", or use {', '.join(backends)}" if backends else "")
        raise BridgeError(f"there is no backend {target!r}", fix=fix)
    return backends[target]


def _same(value: Any) -> Any:
    return value


def _table(primitives: object) -> dict[OpOverload, Callable[..., Any]]:
    if not isinstance(primitives, Mapping) or not all(map(callable, primitives.values())):
        fix = "write {torch.ops.aten.add.Tensor: lambda out, a, b: a + b, ...}"
        raise BridgeError("primitives must map ops to functions", fix=fix)
    return {overload(op): function for op, function in primitives.items()}


def register_backend(
    name: str,
    *,
    primitives: Mapping[Any, Callable[..., Any]] | None = None,
    compiler: Compiler | None = None,
    fx_transforms: Sequence[Transform] = (),
    mlir_passes: Sequence[Pass | str] = (),
    to_array: Callable[[torch.Tensor], Any] = _same,
    to_tensor: Callable[[Any], torch.Tensor] = _same,
    keeps: Sequence[str] = (),
    fallback: str | None = None,
    supports: Sequence[str] | None = None,
) -> Backend:
    """Make `name` a target for `bridge.compile`, `torch.compile` and `register_device`. Give one of:

    - `primitives`: for each op, `function(out, *args)`, where `out` has the result's `shape` and `dtype`;
    - `compiler(module)`: from a StableHLO module, a function of `main`'s arguments that returns its results.

    Both work on the backend's own arrays, which `to_array` and `to_tensor` convert from and to CPU tensors. Before
    either, each of `fx_transforms` gets the graph; before the compiler, `mlir_passes` run on the module. A compiler
    gets the ops of the dialects that it `keeps` as ops.

    With `fallback="cpu"`, what the backend lacks runs on `cpu`. A compiler then gets a module for each group of its
    ops: those that it keeps, and the ops, composites or dialects that it `supports`. With neither, that is StableHLO.

    Raises `BridgeError` if a target has this name already, or the arguments do not fit one another.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise BridgeError(f"{name!r} is not a name for a backend", fix='use a word, such as "numpy"')
    if name in named_targets:
        raise BridgeError(f"a target named {name} exists already", fix="choose another name")
    if (primitives is None) == (compiler is None):
        raise BridgeError("a backend has either primitives or a compiler", fix="pass exactly one of them")
    if not isinstance(mlir_passes, list | tuple) or not all(isinstance(step, Pass | str) for step in mlir_passes):
        raise BridgeError("mlir_passes must be a list of passes or their names", fix="use @bridge.register_pass")
    if mlir_passes and compiler is None:
        cause = "a table of primitives runs the FX graph, so MLIR passes would have no effect"
        raise BridgeError(cause, fix="use fx_transforms, or give a compiler")
    if not isinstance(fx_transforms, list | tuple) or not all(map(callable, fx_transforms)):
        raise BridgeError("fx_transforms must be a list of functions", fix="each takes a torch.fx.GraphModule")
    if not all(map(callable, (compiler or _same, to_array, to_tensor))):
        raise BridgeError("compiler, to_array and to_tensor must be functions", fix="pass the function itself")
    kept = kept_dialects(keeps)
    if fallback not in (None, "cpu"):
        raise BridgeError(f"a backend cannot fall back on {fallback!r}", fix='use fallback="cpu"')
    if compiler is None and (kept or supports is not None):
        raise BridgeError("keeps and supports are for a compiler", fix="a table gets each op that is among its keys")
    is_list = isinstance(supports, list | tuple | set) and all(isinstance(name, str) for name in supports)
    if supports is not None and not (is_list and fallback):
        raise BridgeError("supports lists names, for a backend with a fallback", fix='write supports=["stablehlo.add"]')
    supported = frozenset((() if kept else ["stablehlo"]) if supports is None else supports)
    table = None if primitives is None else _table(primitives)
    steps = tuple(fx_transforms), tuple(mlir_passes)
    backends[name] = Backend(name, table, compiler, *steps, to_array, to_tensor, kept, fallback, supported)
    named_targets[name] = lambda: backends[name]
    return backends[name]
