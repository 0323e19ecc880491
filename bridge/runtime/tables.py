"""Turning each `hlo.table` into an argument, so that XLA never sees its values."""

from __future__ import annotations

import numpy as np
from torch_mlir import ir

from bridge import hlo
from bridge.hlo.tables import TABLE
from bridge.ir.walk import main_function, replace, walk
from bridge.lowering import signature


def hoist_tables(module: ir.Operation) -> list[np.ndarray]:
    """Make the tables in `main` its last arguments, and return their values."""
    main, values = main_function(module), []
    arguments, results = signature.roles(main)
    for op in walk(main):
        is_table = op.name == "stablehlo.constant" and TABLE in op.attributes and 0 not in op.result.type.shape
        if is_table and (value := hlo.constant_value(hlo.Tensor(op.result))) is not None:
            values.append(value)
            replace(op, [signature.body(main).add_argument(op.result.type, main.location)])
    if values:
        signature.declare(main, [*arguments, *({} for _ in values)], results)
    return values
