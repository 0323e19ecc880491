"""Compile PyTorch programs, with custom ops and control flow, to StableHLO and custom MLIR dialects."""

import importlib
from typing import TYPE_CHECKING, Any

from bridge.errors import (
    BridgeError,
    BridgeWarning,
    CallbackWarning,
    FallbackWarning,
    GradientWarning,
    RecompileWarning,
    StateWarning,
)

if TYPE_CHECKING:
    from bridge import backends, dynamo, ext, hlo, kernels
    from bridge.api.bundles import Bundle, CompiledBundle, bundle
    from bridge.api.compiled import CompiledFunction, CompiledModule, compile, explain
    from bridge.api.exported import Exported
    from bridge.api.program import Program
    from bridge.api.saved import load
    from bridge.api.sources import export, parse
    from bridge.backends.interface import register_backend
    from bridge.capture.control_flow.associative import associative_scan
    from bridge.capture.control_flow.primitives import cond, for_loop, while_loop
    from bridge.device.registration import register_device
    from bridge.graph.patterns.rewriting import pattern
    from bridge.ir.passes import register_pass
    from bridge.lowering.implementations import register_builder, register_jax, register_kernel, register_lowering
    from bridge.regions.switch import switch
    from bridge.runtime.mesh import Mesh

# Names load on first use, so that the command line can answer --help without importing torch.
_HOMES = {
    "bridge.api.bundles": ("Bundle", "CompiledBundle", "bundle"),
    "bridge.api.compiled": ("CompiledFunction", "CompiledModule", "compile", "explain"),
    "bridge.api.exported": ("Exported",),
    "bridge.api.program": ("Program",),
    "bridge.api.sources": ("export", "parse"),
    "bridge.api.saved": ("load",),
    "bridge.backends.interface": ("register_backend",),
    "bridge.capture.control_flow.associative": ("associative_scan",),
    "bridge.capture.control_flow.primitives": ("cond", "for_loop", "while_loop"),
    "bridge.device.registration": ("register_device",),
    "bridge.graph.patterns.rewriting": ("pattern",),
    "bridge.ir.passes": ("register_pass",),
    "bridge.lowering.implementations": ("register_builder", "register_jax", "register_kernel", "register_lowering"),
    "bridge.regions.switch": ("switch",),
    "bridge.runtime.mesh": ("Mesh",),
}
_SUBMODULES = ("backends", "dynamo", "ext", "hlo", "kernels")

__all__ = ["BridgeError", "BridgeWarning", "CallbackWarning", "FallbackWarning", "GradientWarning"]
__all__ += ["RecompileWarning", "StateWarning", *_SUBMODULES]
__all__ += [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'bridge' has no attribute {name!r}")
    if name in _SUBMODULES:
        return importlib.import_module(f"bridge.{name}")
    # All at once: Dynamo cannot trace an import, and the rules must be in the table before a user adds to it.
    for home, names in _HOMES.items():
        module = importlib.import_module(home)
        globals().update({public: getattr(module, public) for public in names})
    for submodule in _SUBMODULES:
        importlib.import_module(f"bridge.{submodule}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
