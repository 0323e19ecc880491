"""Values in the IR, with constants, conversion, broadcasting and elementwise ops."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch_mlir import ir

from bridge.adapters.mlir import stablehlo
from bridge.ir.dtypes import FLOAT8, NOT_IN_NUMPY, describe, element_type, to_numpy, torch_dtype
from bridge.ir.walk import producer

Number: TypeAlias = bool | int | float | complex
Operand: TypeAlias = "Tensor | Number"
Size: TypeAlias = "int | Tensor"
"""The length of a dimension: an int, or an int64 scalar that is known at run time."""
Shape: TypeAlias = Sequence[Size]


@dataclasses.dataclass(frozen=True)
class Spec:
    """The shape and dtype that a result must have."""

    shape: tuple[Size, ...]
    dtype: torch.dtype

    @property
    def type(self) -> ir.Type:
        """The MLIR tensor type."""
        return tensor_type(self.shape, self.dtype)


def _operator(name: str, reflected: bool = False) -> Any:
    if reflected:
        return lambda self, other: binary(name, other, self)
    return lambda self, other: binary(name, self, other)


def _comparison(direction: str) -> Any:
    return lambda self, other: compare(direction, self, other)


class Tensor:
    """A tensor value. Operators build StableHLO, broadcast as in PyTorch, and never promote dtypes.

    `/`, `//` and `%` are StableHLO's, so on integers they round toward zero. Use `compare` for equality.
    """

    __slots__ = ("value",)

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    @property
    def type(self) -> ir.Type:
        """The MLIR tensor type."""
        return self.value.type

    @property
    def dtype(self) -> torch.dtype:
        """The elements' type, as PyTorch names it."""
        return torch_dtype(self.value.type.element_type)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self.value.type.rank

    @property
    def shape(self) -> tuple[Size, ...]:
        """The sizes; reading one that is dynamic builds the op that measures it."""
        sizes = self.value.type.shape
        return tuple(size if size >= 0 else self._measure(dim) for dim, size in enumerate(sizes))

    def _measure(self, dim: int) -> Tensor:
        size = create("get_dimension_size", tensor_type((), torch.int32), [self], dimension=dim)
        return convert(size, torch.int64)

    def __repr__(self) -> str:
        return describe([size if size >= 0 else None for size in self.type.shape], self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("an IR value is unknown until run time, so Python cannot branch on it")

    def __neg__(self) -> Tensor:
        return unary("negate", self)

    def __invert__(self) -> Tensor:
        return unary("not", self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("divide"), _operator("divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shift_left"), _operator("shift_left", True)
    __rshift__, __rrshift__ = _operator("shift_right_logical"), _operator("shift_right_logical", True)
    __lt__, __le__, __gt__, __ge__ = _comparison("LT"), _comparison("LE"), _comparison("GT"), _comparison("GE")


class Scalar(Tensor):
    """A Python number that is known only at run time, such as `x.item()`. It promotes as a number does."""

    __slots__ = ()


def tensor_type(shape: Shape, dtype: torch.dtype) -> ir.Type:
    """Return the MLIR type of a tensor. Each size that is no int becomes `?`."""
    sizes = [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in shape]
    return ir.RankedTensorType.get(sizes, element_type(dtype))


def is_static(shape: Shape) -> bool:
    """Whether every size is known at compile time."""
    return all(isinstance(size, int) for size in shape)


def is_one(size: Size) -> bool:
    """Whether a dimension broadcasts. As in PyTorch's capture, a dynamic one never does."""
    return isinstance(size, int) and size == 1


def numel(shape: Shape) -> Size:
    """Return the product of the sizes."""
    return math.prod(shape)


def attribute(value: Any) -> ir.Attribute:
    """A Python value as the attribute that StableHLO uses for it; a sequence of ints is a dense array."""
    if isinstance(value, ir.Attribute):
        return value
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(element_type(torch.int64), value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, Mapping):
        return ir.DictAttr.get({key: attribute(entry) for key, entry in value.items()})
    return ir.DenseI64ArrayAttr.get(list(value))


def create_op(
    name: str, results: Sequence[ir.Type], operands: Sequence[Any], regions: int = 0, **attributes: Any
) -> ir.Operation:
    """Build any op at the insertion point. A name with no dialect is StableHLO's, and keywords are attributes."""
    return ir.Operation.create(
        name if "." in name else f"stablehlo.{name}",
        results=list(results),
        operands=[operand.value for operand in operands],
        attributes={key: attribute(value) for key, value in attributes.items()},
        regions=regions,
    )


def create(name: str, result: ir.Type, operands: Sequence[Tensor], **attributes: Any) -> Tensor:
    """Build any op that has one result and no region, as `create_op` does, and return that result."""
    return Tensor(create_op(name, [result], operands, **attributes).result)


def _host_tensor(value: Any, dtype: torch.dtype | None) -> torch.Tensor:
    exact = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    if exact.is_complex() and dtype is not None and dtype is not torch.bool and not dtype.is_complex:
        exact = exact.real
    return exact if dtype is None else exact.to(dtype)


def _elements(tensor: torch.Tensor) -> ir.Attribute:
    array = to_numpy(tensor)
    if tensor.dtype is torch.bool:
        return ir.DenseElementsAttr.get(array)
    raw = array.reshape(-1).view(np.uint8)
    return ir.DenseElementsAttr.get(raw, type=element_type(tensor.dtype), shape=list(tensor.shape))


def constant(value: Number | Sequence[Any] | np.ndarray | torch.Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Build a constant from a number, a list, an array or a tensor. With no `dtype`, numbers keep their 64 bits."""
    exact = _host_tensor(value, dtype)
    if exact.is_complex():  # MLIR's Python bindings cannot read a complex attribute back.
        return make_complex(constant(exact.real), constant(exact.imag))
    elements = _elements(exact)
    return create("constant", elements.type, [], value=elements)


def constant_value(x: Tensor) -> np.ndarray | None:
    """The values of a constant; None for anything else, and for bfloat16 and float8."""
    op = producer(x.value)
    if op is not None and op.name == "stablehlo.complex":
        real, imag = (constant_value(Tensor(part)) for part in op.operands)
        return None if real is None or imag is None else torch.complex(torch.tensor(real), torch.tensor(imag)).numpy()
    if op is None or op.name != "stablehlo.constant" or x.dtype.is_complex or x.dtype in NOT_IN_NUMPY:
        return None
    elements = op.attributes["value"]
    return np.array(elements) if isinstance(elements, ir.DenseElementsAttr) else None


def full(shape: Shape, value: Operand, dtype: torch.dtype) -> Tensor:
    """Build a tensor of `shape` and `dtype`, filled with a number or a 0-d tensor."""
    if isinstance(value, Tensor) or not is_static(shape) or not shape or 0 in shape or dtype.is_complex:
        return broadcast_to(as_tensor(value, dtype), shape)
    raw = to_numpy(_host_tensor(value, dtype)).reshape(1)
    if dtype is torch.bool:
        elements = ir.DenseElementsAttr.get_splat(tensor_type(shape, dtype), ir.BoolAttr.get(bool(raw[0])))
    else:
        elements = ir.DenseElementsAttr.get(raw.view(np.uint8), type=element_type(dtype), shape=list(shape))
    return create("constant", elements.type, [], value=elements)


def as_tensor(x: Operand, dtype: torch.dtype) -> Tensor:
    """Convert a tensor to `dtype`, or make a constant of a number."""
    return convert(x, dtype) if isinstance(x, Tensor) else constant(x, dtype)


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to `dtype`, as `x.to(dtype)` does."""
    if x.dtype == dtype:
        return x
    if dtype is torch.bool:
        return compare("NE", x, 0)
    if x.dtype.is_complex and not dtype.is_complex:
        return convert(unary("real", x), dtype)
    if dtype.is_complex and not x.dtype.is_complex:
        return make_complex(convert(x, dtype.to_real()), 0)
    if x.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.uint32):
        x = convert(x, torch.int64)  # PyTorch wraps around here, where XLA would saturate.
    if dtype in FLOAT8 and x.dtype is not torch.float32:
        return convert(convert(x, torch.float32), dtype)  # PyTorch rounds twice.
    if dtype is torch.float8_e4m3fn:  # PyTorch saturates this one, where XLA would give NaN.
        x = binary("minimum", binary("maximum", x, torch.finfo(dtype).min), torch.finfo(dtype).max)
    return create("convert", _like(x, dtype), [x])


def bitcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bits as another dtype of the same width."""
    return x if x.dtype == dtype else create("bitcast_convert", _like(x, dtype), [x])


def _like(x: Tensor, dtype: torch.dtype) -> ir.Type:
    return ir.RankedTensorType.get(x.type.shape, element_type(dtype))


def size_vector(sizes: Shape) -> Tensor:
    """Sizes or indices as the int64 vector that StableHLO's dynamic ops take."""
    if is_static(sizes):
        return constant(list(sizes), torch.int64)
    one = tensor_type([1], torch.int64)
    parts = [create("reshape", one, [as_tensor(size, torch.int64)]) for size in sizes]
    return create("concatenate", tensor_type([len(sizes)], torch.int64), parts, dimension=0)


def broadcast_in_dim(x: Tensor, shape: Shape, dims: Sequence[int]) -> Tensor:
    """Broadcast to `shape`, where dimension k of `x` becomes dimension `dims[k]`."""
    result = tensor_type(shape, x.dtype)
    if result == x.type and list(dims) == list(range(x.ndim)):
        return x
    if is_static(shape) and x.type.has_static_shape:
        return create("broadcast_in_dim", result, [x], broadcast_dimensions=dims)
    return create("dynamic_broadcast_in_dim", result, [x, size_vector(shape)], broadcast_dimensions=dims)


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    """Broadcast `x` to `shape`, with the last dimensions aligned, as in PyTorch."""
    return broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def broadcast_shapes(*shapes: Shape) -> tuple[Size, ...]:
    """Return the shape that these broadcast to. They are taken to be compatible."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(next((size for size in sizes if not is_one(size)), 1) for sizes in zip(*padded, strict=True))


def _aligned(operands: Sequence[Operand], shape: Shape | None = None) -> list[Tensor]:
    """The operands in one shape. Python numbers take the dtype of the first tensor."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if shape is None:
        if len(tensors) == len(operands) and all(x.type == tensors[0].type for x in tensors):
            return tensors
        shape = broadcast_shapes(*(x.shape for x in tensors))
    return [broadcast_to(x, shape) if isinstance(x, Tensor) else full(shape, x, tensors[0].dtype) for x in operands]


def unary(name: str, x: Tensor) -> Tensor:
    """The elementwise op `name`: StableHLO's, or CHLO's if it is written `chlo.erf`."""
    if name in ("abs", "real", "imag") and x.dtype.is_complex:
        return create(name, _like(x, x.dtype.to_real()), [x])
    return create(name, _like(x, torch.bool) if name == "is_finite" else x.type, [x])


def binary(name: str, a: Operand, b: Operand) -> Tensor:
    """Build the elementwise op `name`, such as `add`. The operands broadcast, and a number takes the other's dtype."""
    left, right = _aligned([a, b])
    return create(name, left.type, [left, right])


def compare(direction: str, a: Operand, b: Operand) -> Tensor:
    """Compare element by element, which gives bools. `direction` is EQ, NE, LT, LE, GT or GE."""
    left, right = _aligned([a, b])
    direction_attribute = stablehlo.ComparisonDirectionAttr.get(direction)
    return create("compare", _like(left, torch.bool), [left, right], comparison_direction=direction_attribute)


def select(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """`torch.where`; at least one of `a` and `b` is a tensor."""
    shape = broadcast_shapes(*(x.shape for x in (condition, a, b) if isinstance(x, Tensor)))
    chosen, other = _aligned([a, b], shape)
    return create("select", chosen.type, [broadcast_to(condition, shape), chosen, other])


def make_complex(real: Operand, imaginary: Operand) -> Tensor:
    """Build a complex tensor from its parts, which broadcast."""
    left, right = _aligned([real, imaginary])
    return create("complex", _like(left, left.dtype.to_complex()), [left, right])


def conjugate(x: Tensor) -> Tensor:
    """Return the complex conjugate. A real tensor comes back as it is."""
    return make_complex(unary("real", x), -unary("imag", x)) if x.dtype.is_complex else x
