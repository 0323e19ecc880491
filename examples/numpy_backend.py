"""A backend in NumPy: a table of primitives that runs an unmodified CNN in all three ways.

Each function gets `out`, with the shape and dtype of its result, and then the op's arguments. Operands of pointwise
ops arrive as arrays of one dtype, so there is no promotion to do.
"""

import copy
import itertools

import numpy as np
import torch
from torch import nn

import bridge

aten = torch.ops.aten


def numpy_dtype(dtype):
    return torch.empty(0, dtype=dtype).numpy().dtype


def elementwise(function):
    return lambda out, *operands: function(*operands)


def reduction(function):
    return lambda out, x, dims, keepdim: function(x, axis=tuple(dims), keepdims=keepdim)


def along(dim, rank, index):
    return (*[slice(None)] * (dim % rank), index)


def assigned(x, index, values):
    x = x.copy()
    x[index] = values
    return x


def as_index(indices):
    return tuple(slice(None) if index is None else index for index in indices)


def index_put(out, x, indices, values, accumulate):
    if not accumulate:
        return assigned(x, as_index(indices), values)
    x = x.copy()
    np.add.at(x, as_index(indices), values)
    return x


def positions(index, dim):
    """What `gather` and `scatter` address: each element's own position, but `index` along `dim`."""
    if (index < 0).any():
        raise IndexError("a negative index")
    grid = list(np.indices(index.shape, sparse=True))
    grid[dim] = index
    return tuple(grid)


def scatter_add(out, x, dim, index, source):
    return index_put(out, x, positions(index, dim), source[tuple(map(slice, index.shape))], accumulate=True)


def pad(x, edges, value=0):
    """`edges` has a pair for each of the last dimensions. A negative edge crops."""
    edges = [(0, 0)] * (x.ndim - len(edges)) + list(edges)
    x = np.pad(x, [(max(low, 0), max(high, 0)) for low, high in edges], constant_values=value)
    return x[tuple(slice(max(-low, 0), n - max(-high, 0)) for (low, high), n in zip(edges, x.shape, strict=True))]


def per_dimension(values, rank):
    return list(values) * rank if len(values) == 1 else list(values)


def taps(kernel, stride, dilation, counts):
    """For each position in the kernel, the slices that it meets as the window slides `counts` times."""
    for tap in itertools.product(*map(range, kernel)):
        steps = zip(tap, stride, dilation, counts, strict=True)
        yield tap, (..., *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, s, d, n in steps))


def convolution(out, x, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
    rank, kernel = x.ndim - 2, weight.shape[2:]
    stride, padding, dilation = (per_dimension(values, rank) for values in (stride, padding, dilation))
    x = x.reshape(len(x), groups, -1, *x.shape[2:])
    weight = weight.reshape(groups, -1, *weight.shape[1:])
    grouped = (len(x), groups, out.shape[1] // groups)
    if transposed:
        y = np.zeros((*grouped, *(n + 2 * p for n, p in zip(out.shape[2:], padding, strict=True))), x.dtype)
        for tap, window in taps(kernel, stride, dilation, x.shape[3:]):
            y[window] += np.einsum("ngi...,gio->ngo...", x, weight[(..., *tap)])
        y = pad(y, [(-p, -p) for p in padding])
    else:
        x, y = pad(x, [(p, p) for p in padding]), np.zeros((*grouped, *out.shape[2:]), x.dtype)
        for tap, window in taps(kernel, stride, dilation, out.shape[2:]):
            y += np.einsum("ngi...,goi->ngo...", x[window], weight[(..., *tap)])
    y = y.reshape(out.shape)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def max_pool(out, x, kernel, stride, padding, dilation, ceil_mode):
    kernel, stride, padding, dilation = (per_dimension(v, 2) for v in (kernel, stride or kernel, padding, dilation))
    edges = [(p, p + s) for p, s in zip(padding, stride, strict=True)]  # With room for ceil_mode's last window.
    places = pad(np.arange(x.shape[-2] * x.shape[-1]).reshape(x.shape[-2:]), edges, -1)
    x = pad(x, edges)
    best, where = np.zeros(out[0].shape, x.dtype), np.full(out[0].shape, -1)
    for _, window in taps(kernel, stride, dilation, out[0].shape[-2:]):
        wins = (places[window] >= 0) & ((where < 0) | (x[window] > best) | np.isnan(x[window]))
        best, where = np.where(wins, x[window], best), np.where(wins, places[window], where)
    return best, where


PRIMITIVES = {
    aten.add.Tensor: elementwise(np.add),
    aten.sub.Tensor: elementwise(np.subtract),
    aten.mul.Tensor: elementwise(np.multiply),
    aten.div.Tensor: elementwise(np.divide),
    aten.pow.Tensor_Tensor: elementwise(np.power),
    aten.neg.default: elementwise(np.negative),
    aten.exp.default: elementwise(np.exp),
    aten.log.default: elementwise(np.log),
    aten.sqrt.default: elementwise(np.sqrt),
    aten.maximum.default: elementwise(np.maximum),
    aten.eq.Tensor: elementwise(np.equal),
    aten.ne.Tensor: elementwise(np.not_equal),
    aten.lt.Tensor: elementwise(np.less),
    aten.le.Tensor: elementwise(np.less_equal),
    aten.where.self: elementwise(np.where),
    aten.sum.dim_IntList: reduction(np.add.reduce),
    aten.amax.default: reduction(np.max),
    aten._to_copy.default: lambda out, x: x.astype(numpy_dtype(out.dtype)),
    aten.arange.start_step: lambda out, start, end, step: np.arange(start, end, step).astype(numpy_dtype(out.dtype)),
    aten.full.default: lambda out, shape, value: np.full(shape, value, numpy_dtype(out.dtype)),
    aten.reshape.default: lambda out, x, shape: x.reshape(shape),
    aten.expand.default: lambda out, x, shape: np.broadcast_to(x, shape),
    aten.permute.default: lambda out, x, order: x.transpose(order),
    aten.flip.default: lambda out, x, dims: np.flip(x, dims),
    aten.cat.default: lambda out, parts, dim: np.concatenate(parts, dim),
    aten.select.int: lambda out, x, dim, index: x[along(dim, x.ndim, index)],
    aten.slice.Tensor: lambda out, x, dim, *bounds: x[along(dim, x.ndim, slice(*bounds))],
    aten.constant_pad_nd.default: lambda out, x, e, value: pad(x, list(zip(e[::2], e[1::2], strict=True))[::-1], value),
    aten.index.Tensor: lambda out, x, indices: x[as_index(indices)],
    aten.index_put.default: index_put,
    aten.gather.default: lambda out, x, dim, index, sparse_grad: x[positions(index, dim)],
    aten.scatter.value: lambda out, x, dim, index, value: assigned(x, positions(index, dim), value),
    aten.scatter_add.default: scatter_add,
    aten.mm.default: lambda out, a, b: a @ b,
    aten.convolution.default: convolution,
    aten.max_pool2d_with_indices.default: max_pool,
}


def quietly(function):
    """PyTorch does not warn of a NaN or an overflow."""
    return np.errstate(all="ignore")(function)


bridge.register_backend(
    "numpy",
    primitives={op: quietly(function) for op, function in PRIMITIVES.items()},
    to_array=lambda tensor: tensor.numpy(),
    to_tensor=lambda array: torch.from_numpy(np.array(array)),
)


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 8, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32, 10),
    )


def train(model, images, labels):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def main():
    torch.manual_seed(0)
    model, images, labels = cnn(), torch.randn(8, 1, 12, 12), torch.randint(10, (8,))
    print("conformance:", bridge.backends.check_conformance("numpy"))
    print("missing:", list(bridge.backends.missing_primitives("numpy", model, (images,), training=True)))

    expected = train(copy.deepcopy(model), images, labels)
    device = bridge.register_device("npy", target="numpy", allow_fallback=False)
    ways = {
        "bridge.compile": (bridge.compile(copy.deepcopy(model), target="numpy"), images, labels),
        "torch.compile": (
            torch.compile(copy.deepcopy(model), backend="bridge", options={"target": "numpy"}),
            images,
            labels,
        ),
        "eager device": (copy.deepcopy(model).to(device), images.to(device), labels.to(device)),
    }
    for name, arguments in ways.items():
        losses = train(*arguments)
        torch.testing.assert_close(losses, expected)
        print(f"{name}: the losses match eager's:", losses)


if __name__ == "__main__":
    main()
