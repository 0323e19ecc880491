"""torch-mlir's private modules."""

import sys
import types

from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo as stablehlo
from torch_mlir._mlir_libs import _torchMlir
from torch_mlir._mlir_libs._mlir import globals as registry
from torch_mlir.passmanager import PassManager

__all__ = ["declare_classless", "new_context", "stablehlo"]

_CLASSLESS = "hlo_bridge_classless_dialects"
registry.append_dialect_search_prefix(_CLASSLESS)


def declare_classless(dialect: str) -> None:
    """Give a dialect an empty module. Without one, the bindings search the disk whenever they wrap its types."""
    for name in (_CLASSLESS, f"{_CLASSLESS}.{dialect}"):
        sys.modules.setdefault(name, types.ModuleType(name)).__path__ = []


def new_context() -> ir.Context:
    """A context with upstream MLIR, StableHLO and CHLO loaded."""
    context = ir.Context()
    context.enable_multithreading(False)  # Passes and verifiers are Python code.
    _torchMlir.register_dialect(context)
    stablehlo.register_dialect(context)
    stablehlo.register_stablehlo_passes()
    # The wheel offers no way to load CHLO but as a dependency of this pass.
    loader = PassManager.parse("builtin.module(func.func(convert-torch-to-stablehlo))", context)
    loader.run(ir.Module.parse("func.func @empty() { return }", context).operation)
    context.load_all_available_dialects()
    for dialect in ("stablehlo", "chlo"):
        declare_classless(dialect)
    return context
