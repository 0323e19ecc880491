"""A script: portable StableHLO on standard input, its text on standard output. It imports nothing of ours."""

import sys

from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo

if __name__ == "__main__":
    with ir.Context() as context:
        context.enable_multithreading(False)
        _stablehlo.register_dialect(context)
        module = _stablehlo.deserialize_portable_artifact(context, sys.stdin.buffer.read())
        module.operation.print(file=sys.stdout.buffer, binary=True)
