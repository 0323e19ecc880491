"""torch-mlir's private modules."""

from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo as stablehlo
from torch_mlir._mlir_libs import _torchMlir
from torch_mlir.passmanager import PassManager

__all__ = ["new_context", "stablehlo"]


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
    return context
