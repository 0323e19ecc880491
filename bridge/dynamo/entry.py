"""What `torch.compile` calls: the `bridge` backend, and a recorder around any backend."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from bridge.adapters import dynamo
from bridge.api.exported import Exported
from bridge.api.options import Options
from bridge.api.program import Program
from bridge.backends.modules import as_module
from bridge.backends.placement import is_on_device, registration
from bridge.dynamo.compiler import CompiledGraph, totals
from bridge.dynamo.inputs import with_attributes_as_inputs
from bridge.dynamo.partition import compile_in_pieces
from bridge.dynamo.records import GraphFolder, write_graph
from bridge.errors import BridgeError
from bridge.support.files import write_atomically
from bridge.targets import resolve_target

_LARGEST_CONSTANT = 64


def _folder(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BridgeError(f"dump_dir is {path!r}", fix="name a folder")
    return Path(path).absolute()


def _write_stages(exported: Exported, target: str, folder: Path, prefix: str = "") -> None:
    for stage in resolve_target(target).stages:
        write_atomically(folder / f"{prefix}{stage}.mlir", exported.mlir(stage, elide=_LARGEST_CONSTANT))


def _dump(graph: GraphFolder, target: str, program: Program, wanted: Sequence[bool]) -> None:
    exported = program.exported.as_seen_by(target)
    folder = graph.add_program(as_module(exported.decomposed()))
    write_atomically(folder / "aten.py", exported.mlir("fx"))
    _write_stages(exported, target, folder)
    if any(wanted):
        try:
            backward = program.exported.differentiate(wanted).backward.as_seen_by(target)
            write_graph(as_module(backward.decomposed()), folder / "backward", picture=False)
            _write_stages(backward, target, folder, "backward-")
        except BridgeError as error:  # The call itself raises only if that gradient is asked for.
            write_atomically(folder / "backward.txt", f"{error}\n")


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs; `torch.compile` calls this for `backend="bridge"`.

    `options` are those of `bridge.compile`. With inputs on the registered device, `target` defaults to its own.
    """
    if mode is not None:
        raise BridgeError(f"the bridge backend has no mode {mode!r}", fix="leave out mode=")
    given, (lifted, attributes) = dict(options or {}), with_attributes_as_inputs(module)
    target = given.pop("target", registration.target if any(map(is_on_device, [*inputs, *attributes])) else "cpu")
    resolve_target(target)
    if "dynamic_shapes" in given:
        raise BridgeError("Dynamo decides which sizes are dynamic", fix="use torch.compile(dynamic=True)")
    root = given.pop("dump_dir", None)
    chosen = Options.of(given)
    totals.graphs += 1
    observe = None if root is None else functools.partial(_dump, GraphFolder(_folder(root), "bridge", module), target)
    run = compile_in_pieces(lifted, lambda piece: CompiledGraph(piece, target, chosen, observe))
    return lambda *arguments: run(*arguments, *attributes)


class Recorder:
    """A backend that writes each graph into `dump_dir`, and then hands it to `backend`, a name or a function."""

    def __init__(self, backend: str | Callable[..., Any], dump_dir: str | os.PathLike[str]) -> None:
        if not callable(backend) and backend not in dynamo.backend_names():
            fix = "pass a function, or one of torch.compiler.list_backends()"
            raise BridgeError(f"torch.compile has no backend {backend!r}", fix=fix)
        self._backend, self._root = backend, _folder(dump_dir)
        self.__name__ = backend if isinstance(backend, str) else getattr(backend, "__name__", type(backend).__name__)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        wrapped = dynamo.lookup_backend(self._backend)
        if wrapped is backend:
            options = {**settings.pop("options", {}), "dump_dir": self._root}
            return backend(module, inputs, options=options, **settings)
        folder = GraphFolder(self._root, self.__name__, module)
        if self._backend == "inductor":
            return dynamo.inductor_showing_graphs(module, inputs, settings, folder.add_program)
        return wrapped(module, inputs, **settings)
