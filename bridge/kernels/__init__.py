"""Native kernels, written in Python, generated as MLIR and compiled by LLVM for this CPU."""

from bridge.kernels.control import allocate, call_c, function, loop, otherwise, repeat_while, variable, when
from bridge.kernels.library import Frame, Library, library_for, vector_bytes
from bridge.kernels.threads import MOST_THREADS, parallel
from bridge.kernels.values import (
    Buffer,
    Pointer,
    Value,
    Variable,
    constant,
    count_ones,
    maximum,
    minimum,
    permute,
    select,
    splat,
    trailing_zeros,
    unary,
    vector_sum,
)
