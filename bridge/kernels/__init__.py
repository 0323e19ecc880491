"""Native kernels, written in Python, generated as MLIR and compiled by LLVM for this CPU."""

from bridge.kernels.control import allocate, call_c, function, loop, otherwise, repeat_while, variable, when
from bridge.kernels.lanes import flip_lanes, lane_mask, vector_bytes, vector_sum
from bridge.kernels.library import Frame, Library, library_for
from bridge.kernels.threads import MAX_THREADS, parallel
from bridge.kernels.values import (
    Buffer,
    Pointer,
    Value,
    Variable,
    as_value,
    bitcast,
    constant,
    count_ones,
    maximum,
    minimum,
    select,
    splat,
    trailing_zeros,
    unary,
)

MOST_THREADS = MAX_THREADS  # The released name.
