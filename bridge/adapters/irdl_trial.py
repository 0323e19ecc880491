"""A script that loads IRDL texts, which it reads as a JSON list, and prints the first error. MLIR may abort on one."""

import json
import sys

from torch_mlir import ir
from torch_mlir.dialects import irdl

from bridge.adapters.mlir import new_context

if __name__ == "__main__":
    with new_context() as context:
        context.attach_diagnostic_handler(lambda found: bool(sys.stderr.write(f"{found.message}\n")))
        for text in json.load(sys.stdin):
            irdl.load_dialects(ir.Module.parse(text))
