"""A StableHLO builder. Each function builds at the current insertion point and takes sizes known only at run time."""

from bridge.hlo.reductions import combine, dot, extreme, identity, reduce, reduce_many
from bridge.hlo.regions import custom_call, elementwise, fill_region, for_loop, results_of, scalar_region, while_loop
from bridge.hlo.sequences import cumulative, scan, sort
from bridge.hlo.shapes import (
    concatenate,
    gather,
    iota,
    narrow,
    pad,
    pick,
    reshape,
    reverse,
    scatter,
    slice,
    stack,
    take,
    transpose,
    unsqueeze,
    update_slice,
    with_size,
)
from bridge.hlo.tables import padded_size, table
from bridge.hlo.tensor import (
    Number,
    Operand,
    Scalar,
    Shape,
    Size,
    Spec,
    Tensor,
    as_tensor,
    attribute,
    binary,
    bitcast,
    broadcast_in_dim,
    broadcast_shapes,
    broadcast_to,
    compare,
    conjugate,
    constant,
    constant_value,
    convert,
    create,
    create_op,
    full,
    is_one,
    is_static,
    make_complex,
    numel,
    select,
    size_vector,
    tensor_type,
    unary,
)
from bridge.hlo.windows import convolution, reduce_window
