"""Several programs that share weights and state, as one module with an entry point for each."""

from __future__ import annotations

import copy
import keyword
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch_mlir import ir

from bridge.adapters.torch import storage_key
from bridge.api.exported import Exported
from bridge.api.printing import Printer, form_of, has_main
from bridge.api.program import Program
from bridge.capture.guards.snapshot import unique_name
from bridge.errors import BridgeError
from bridge.graph.aliasing import overlapping
from bridge.ir.context import mlir_context
from bridge.ir.walk import main_function, operations
from bridge.lowering import signature
from bridge.saving.programs import SavedBundle, write_bundle


class _Entries:
    """Gives each entry as an attribute."""

    entries: Mapping[str, Any]

    def __getattr__(self, name: str) -> Any:
        entries = vars(self).get("entries", {})
        if name not in entries:
            raise AttributeError(f"the bundle has no entry {name}; it has {', '.join(entries)}")
        return entries[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.entries]


class Bundle(_Entries):
    """What `bridge.bundle` returns. Each entry is an attribute, as an `Exported`."""

    def __init__(self, entries: Mapping[str, Exported]) -> None:
        self.weights: dict[str, torch.Tensor] = {}
        """The tensors of all entries, each once. Those that an entry changes are the bundle's own copies."""
        self._names: dict[str, dict[str, str]] = {entry: {} for entry in entries}
        """For each entry, what its weights are called among all."""
        known: dict[Any, str] = {}
        for entry, exported in entries.items():
            for own, tensor in exported.weights.items():
                place = storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
                name = self._names[entry][own] = known.setdefault(place, unique_name(own, self.weights))
                self.weights[name] = tensor
        state = {self._names[entry][own] for entry, exported in entries.items() for own in exported.changed_weights()}
        names = list(self.weights)
        if (shared := overlapping(list(self.weights.values()), list(map(names.index, state)))) is not None:
            cause = f"the bundle changes {names[shared]}, which shares memory with another of its tensors"
            raise BridgeError(cause, fix="let all entries use the same tensor, and take views inside them")
        self._initial = {name: self.weights[name].detach().clone() for name in names if name in state}
        self.weights |= {name: tensor.clone() for name, tensor in self._initial.items()}
        self.entries = {entry: copy.copy(exported) for entry, exported in entries.items()}
        """The programs, by name."""
        for entry, exported in self.entries.items():
            exported.weights = {own: self.weights[name] for own, name in self._names[entry].items()}

    def reset(self) -> None:
        """Restore the state that the bundle was made with."""
        for name, tensor in self._initial.items():
            self.weights[name].detach().copy_(tensor)

    def compile(self, target: Any = "cpu") -> CompiledBundle:
        """Compile every entry, as `Exported.compile` does. They work on this bundle's state."""
        return CompiledBundle(self, {name: exported.compile(target) for name, exported in self.entries.items()})

    def mlir(self, stage: str = "hybrid", *, locations: bool = False, elide: int | None = None, **form: Any) -> str:
        """One module with a function for each entry, which is that program's `main`. The options are `Exported.mlir`'s.

        Raises `BridgeError` for a stage that is no such module.
        """
        with mlir_context():
            if not has_main(stage):
                raise BridgeError(f"a bundle has no {stage} stage", fix="ask one of its entries for it")
            chosen = form_of(stage, form.pop("keeps", ()), form.pop("workarounds", True))
            if form:
                raise BridgeError(f"a bundle's text has no option {', '.join(form)}", fix="ask one of its entries")
            whole = ir.Operation.create("builtin.module", regions=1, ip=False).operation
            block = whole.regions[0].blocks.append()
            for entry, exported in self.entries.items():
                printer: Printer = exported.printer("arguments", locations, elide, chosen)
                module = printer.module(stage).clone(ip=False).operation
                _make_entry(module, entry, self._names[entry])
                for function in operations(module.regions[0].blocks[0]):
                    block.append(function)
            return printer.print(whole)

    def __str__(self) -> str:
        return self.mlir()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the entries, their weights and the state that `reset` restores to one file, for `bridge.load`."""
        with mlir_context():
            programs = {entry: exported.saved() for entry, exported in self.entries.items()}
            write_bundle(os.fsdecode(path), SavedBundle(programs, self._names, self.weights | self._initial))


def _make_entry(module: ir.Operation, entry: str, names: Mapping[str, str]) -> None:
    """Name a module's functions after an entry, and move what the module says of `main` to that."""
    main = main_function(module)
    arguments, results = signature.roles(main)
    for roles in (roles for roles in arguments if signature.WEIGHT in roles):
        roles[signature.WEIGHT] = names.get(roles[signature.WEIGHT].value, roles[signature.WEIGHT])
    signature.declare(main, arguments, results)
    for key, value in module.attributes.items():
        main.attributes[key] = value
    for function in operations(module.regions[0].blocks[0]):
        old = function.attributes["sym_name"].value
        ir.SymbolTable.replace_all_symbol_uses(old, new := entry if old == "main" else f"{entry}.{old}", module)
        ir.SymbolTable.set_symbol_name(function, new)


class CompiledBundle(_Entries):
    """What `Bundle.compile` returns, and `bridge.load` for a bundle. Each entry is an attribute, as a `Program`."""

    def __init__(self, exported: Bundle, entries: Mapping[str, Program]) -> None:
        self.exported = exported
        """The `Bundle` that it was compiled from."""
        self.entries = entries
        """The programs, by name."""

    def reset(self) -> None:
        """Restore the state that the bundle was made with."""
        self.exported.reset()

    def mlir(self, stage: str = "hybrid", **options: Any) -> str:
        """As `Bundle.mlir`."""
        return self.exported.mlir(stage, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As `Bundle.save`."""
        self.exported.save(path)

    @property
    def callbacks(self) -> list[str]:
        """The ops of any entry that run by a call back to PyTorch."""
        return sorted({name for program in self.entries.values() for name in program.callbacks})


def is_entry_name(name: str) -> bool:
    """Whether a bundle can give this name as an attribute."""
    is_own = name in ("entries", "weights", "exported") or hasattr(Bundle, name) or hasattr(CompiledBundle, name)
    return name.isidentifier() and name.isascii() and not (keyword.iskeyword(name) or name.startswith("_") or is_own)


def bundle(**entries: Exported) -> Bundle:
    """Join exported programs into one module, with an entry point under each keyword.

    A tensor that several use is stored once. One that an entry changes is state: the bundle keeps its own copy, which
    all entries see and `reset` restores. Raises `BridgeError` unless each is an `Exported` under a name that is free.
    """
    if not entries or not all(isinstance(exported, Exported) for exported in entries.values()):
        raise BridgeError("a bundle takes exported programs", fix="write bridge.bundle(name=bridge.export(f, args))")
    if taken := [name for name in entries if not is_entry_name(name)]:
        raise BridgeError(f"an entry of a bundle cannot be named {taken[0]}", fix="choose another name")
    with mlir_context():
        return Bundle({name: exported.with_constant_floats() for name, exported in entries.items()})
