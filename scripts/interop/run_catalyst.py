"""Run the text of a `catalyst` stage on lightning.qubit. Use the Python of an environment that has Catalyst.

python run_catalyst.py program.mlir results.npz [input.npy ...]
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import catalyst
import jax.numpy as jnp
import numpy as np
import pennylane

_DTYPES = {"i1": "bool", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_KINDS = {"f": "float", "i": "int", "ui": "uint"}


def _zeros(sizes: str, element: str) -> Any:
    dtype = _DTYPES.get(element) or re.sub(r"[a-z]+", lambda match: _KINDS[match[0]], element)
    return jnp.zeros([int(size) for size in sizes.split("x") if size], dtype)


def compiled(text: str, *examples: np.ndarray) -> Callable[..., Any]:
    """Catalyst compiles a stand-in with the same signature, and then takes our IR in its place."""
    header = next(line for line in text.splitlines() if "@jit_main" in line)
    results = re.findall(r"tensor<((?:\d+x)*)(complex<\w+>|\w+)>", header.rpartition("->")[2])

    def main(*_: Any) -> list[Any]:
        return [_zeros(*result) for result in results]

    _, library = pennylane.device("lightning.qubit", wires=1).get_c_interface()
    program = catalyst.qjit(main)
    program.jit_compile(examples)
    catalyst.debug.replace_ir(program, "mlir", text.replace('["liblightning_qubit_catalyst.so"', f'["{library}"'))
    return program


if __name__ == "__main__":
    source, output, *paths = sys.argv[1:]
    inputs = [np.load(path) for path in paths]
    np.savez(output, *compiled(Path(source).read_text(), *inputs)(*inputs))
