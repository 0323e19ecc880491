"""Noting the small calls of a long circuit as records, without PyTorch's tracer.

Such a call returns a stand-in: a fake tensor that has a record and no node. It is exposed, and so becomes a tensor like
any other, as soon as anything asks the tracer for its node.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from bridge.adapters import torch_tracer as tracing
from bridge.adapters.torch import FakeTensor, OpOverload, current_fake_mode
from bridge.capture.context import context
from bridge.capture.modes.counters import is_counter
from bridge.capture.modes.grad_mode import GradModeTracker
from bridge.capture.modes.spellings import POINTWISE, QUESTIONS, Spelling
from bridge.errors import user_line
from bridge.graph.deferred import records
from bridge.graph.deferred.expansion import Expander
from bridge.graph.deferred.records import Block, Form, Kind, Record, Site, TensorType
from bridge.graph.passes.functionalize import mutates
from bridge.ops.dialects import run_packers

_FLOATS = (torch.float32, torch.float64)
_VIEWS = (Kind.PICK, Kind.ITEM, Kind.UNBIND)
_CONSTANTS = (int, bool, str, type(None), torch.dtype)
_INT = {int}
_WHOLE = slice(None)
_MAX_EXACT = 2**53


class _UnusualError(Exception):
    """The call must go through PyTorch, which also raises the right error if it is wrong."""


def _type_of(tensor: Tensor) -> TensorType:
    return TensorType(tensor.shape, tensor.stride(), tensor.dtype)


@functools.cache
def _scalar_type(dtype: torch.dtype) -> TensorType:
    return TensorType(torch.Size(), (), dtype)


def _number(value: Any) -> Any:
    """A Python number that a float64 holds exactly."""
    if issubclass(type(value), float) and math.isfinite(value):
        return float(value)
    if type(value) is int and abs(value) < _MAX_EXACT:
        return value
    raise _UnusualError


def _is_plain_slice(item: Any) -> bool:
    return type(item) is slice and all(x is None or type(x) is int for x in (item.start, item.stop, item.step))


def _full_index(index: Any, rank: int) -> tuple[Any, ...]:
    """An index of ints and slices, with its `...` spelled out."""
    items = index if type(index) is tuple else (index,)
    for place, item in enumerate(items):
        if item is ...:
            return _full_index((*items[:place], *[_WHOLE] * (rank + 1 - len(items)), *items[place + 1 :]), rank)
        if type(item) is not int and not _is_plain_slice(item):
            raise _UnusualError
    return items


def _is_pure(node: fx.Node) -> bool:
    """Whether records on both sides of a node can belong to one era."""
    if isinstance(node.target, OpOverload):
        return not mutates(node)
    return node.op != "call_function" or getattr(node.target, "__module__", None) == operator.getitem.__module__


@functools.lru_cache(1024, typed=True)
def _pointwise_form(op: Any, types: tuple[Any, ...], *args: Any) -> Form:
    """The operands are floats, and scalars or vectors of one size. A scalar's dtype counts only among scalars."""
    shape, _, dtype = max(types, key=lambda x: (len(x.shape), x.dtype.itemsize))
    return Form(Kind.POINTWISE, op, args, result=TensorType(shape, (1,) * len(shape), dtype))


@dataclasses.dataclass
class _Input:
    record: Record
    tensor: Tensor

    @functools.cached_property
    def meta(self) -> Tensor:
        return tracing.meta_view(self.tensor)


class Deferral:
    """The records of one graph that is being traced. `call` takes the calls that can be deferred."""

    def __init__(self, fakes: Mapping[int, Tensor], blocks: list[Block], grad_mode: GradModeTracker) -> None:
        self._fakes, self._blocks, self._grad_mode = fakes, blocks, grad_mode
        self._tracer = tracing.plain_tracer()
        self._fake = tracing.FakeMaker(current_fake_mode())
        self._markers: dict[Block, fx.Node] = {}
        self._proxies: dict[Record, fx.Proxy] = {}
        self._forms: dict[Hashable, Form] = {}
        self._sites: dict[Hashable, Site] = {}
        self._inputs: dict[int, _Input] = {}
        """The tensors with nodes that the open block uses, by their ids."""
        self._block: Any = None
        """The open block. A rehearsal has none, and keeps no records."""
        self._last: Any = tracing.last_node(self._tracer.graph)
        self._era, self._links = object(), 0
        self._expanded: Mapping[Record, fx.Node] | None = None
        self._handlers: dict[Any, Callable[..., Any]] = {
            Tensor.__getitem__: self._pick,
            Tensor.unbind: self._unbind,
            torch.unbind: self._unbind,
            torch.scalar_tensor: self._constant,
            **{func: functools.partial(self._pointwise, spelling) for func, spelling in POINTWISE.items()},
            **{func: functools.partial(self._ask, func) for func in QUESTIONS},
            **{op: functools.partial(self._link, op) for op in run_packers},
        }
        tracing.call_before_lookups(self._tracer, self._expose)

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
        """The result of a call, or None if it must go through PyTorch."""
        handler = self._handlers.get(func)
        if handler is None or torch.is_grad_enabled() != self._grad_mode.recorded or not tracing.has_plain_dispatch():
            return None
        if context.rehearsal is not None:
            self._block = None
        elif not tracing.is_only_tracer(self._tracer):
            return None
        with tracing.without_function_modes():
            try:
                return handler(*args, **kwargs) if kwargs else handler(*args)
            except (_UnusualError, TypeError):
                return None

    def _open(self) -> None:
        """See that the open block is the last thing in the graph."""
        graph = self._tracer.graph
        if context.rehearsal is not None:
            return self._inputs.clear()
        if self._block is not None and tracing.last_node(graph) is self._last:
            return None
        node = tracing.last_node(graph)
        while node is not self._last and node.op != "placeholder" and _is_pure(node):
            node = node.prev
        self._era = self._era if node is self._last else object()
        self._block = Block(self._era)
        with tracing.without_dispatch_modes():
            token = self._fake(torch.empty(0, dtype=torch.get_default_dtype(), device="meta"))
        self._last = tracing.add_call(self._tracer, records.DEFERRED, ([], len(self._blocks)), {}, token)
        self._blocks.append(self._block)
        self._markers[self._block] = self._last
        return self._inputs.clear()

    def _traced(self, tensor: Any) -> Any:
        """The plain fake that the trace knows a tensor as."""
        if type(tensor) is not FakeTensor:
            tensor = self._fakes.get(id(tensor)) if isinstance(tensor, Tensor) else None
        if tensor is None or not (
            "_record" in tensor.__dict__ or id(tensor) in self._inputs or tracing.is_plain_fake(tensor)
        ):
            raise _UnusualError
        return tensor

    def _operand(self, tensor: Any, *, may_be_known: bool = False) -> Record:
        """The record of what `_traced` gave. A block must be open."""
        record = tensor.__dict__.get("_record")
        if record is not None and (self._block is None or record.block.era is self._era):
            return record
        if tensor.constant is not None and not may_be_known:
            raise _UnusualError
        if id(tensor) not in self._inputs:
            record = Record(records.INPUT, (), _type_of(tensor), None, self._block)
            if self._block is not None:
                if (node := tracing.traced_node(self._tracer, tensor, may_be_known=may_be_known)) is None:
                    raise _UnusualError
                self._block.inputs[record] = node
            self._inputs[id(tensor)] = _Input(record, tensor)
        return self._inputs[id(tensor)].record

    def _meta(self, tensor: Any, record: Record) -> Tensor:
        """The meta tensor of an operand. Call it without modes."""
        return self._inputs[id(tensor)].meta if record.form is records.INPUT else tensor._meta

    def _site(self) -> Site:
        key = user_line(), *self._tracer.module_stack
        if key not in self._sites:
            self._sites[key] = Site(key[0], tracing.module_stack(self._tracer))
        return self._sites[key]

    def _stand_in(self, form: Form, operands: tuple[Any, ...], meta: Tensor, kind: Any, site: Any = None) -> Tensor:
        fake = self._fake(meta)
        if self._block is not None:
            fake._record, fake._meta = Record(form, operands, kind, site or self._site(), self._block), meta
            self._block.records.append(fake._record)
        return fake

    def _fresh(self, form: Form, operands: tuple[Any, ...]) -> Tensor:
        with tracing.without_dispatch_modes():
            return self._stand_in(form, operands, form.result.meta(), form.result)  # type: ignore[union-attr]

    def _ask(self, question: Callable[..., Any], tensor: Any, *args: Any) -> Any:
        return question(self._traced(tensor), *args)

    def _pick(self, tensor: Any, index: Any) -> Tensor:
        tensor = self._traced(tensor)
        items, picked = (index,), 1
        if type(index) is not int:
            items = _full_index(index, tensor.ndim)
            picked = list(map(type, items)).count(int)
            is_sliced = picked + items.count(_WHOLE) < len(items)
            if tensor.ndim - picked != 1 if is_sliced else not picked:
                raise _UnusualError
        self._open()
        source = self._operand(tensor)
        with tracing.without_dispatch_modes():
            try:
                meta = self._meta(tensor, source)[items]
            except (IndexError, ValueError):
                raise _UnusualError from None
            kind = _scalar_type(source.type.dtype) if picked == len(source.type.shape) else _type_of(meta)
            if kind.shape == source.type.shape:
                raise _UnusualError
            return self._stand_in(records.PICK, (source, items), meta, kind)

    def _unbind(self, tensor: Any, dim: Any = 0) -> tuple[Tensor, ...]:
        tensor = self._traced(tensor)
        if type(dim) is not int or not 0 <= dim < tensor.ndim or not tensor.shape[dim]:
            raise _UnusualError
        self._open()
        source = self._operand(tensor)
        parts = Record(records.UNBIND, (source, dim), None, site := self._site(), self._block)
        if self._block is not None:
            self._block.records.append(parts)
        with tracing.without_dispatch_modes():
            metas = self._meta(tensor, source).unbind(dim)
            kind = _type_of(metas[0])
            return tuple(self._stand_in(records.ITEM, (parts, k), meta, kind, site) for k, meta in enumerate(metas))

    def _constant(self, value: Any, *, dtype: Any) -> Tensor:
        if dtype is not torch.float64:
            raise _UnusualError
        operands = (_number(value),)
        self._open()
        return self._fresh(_FLOAT64, operands)

    def _pointwise(self, spelling: Spelling, *args: Any) -> Tensor:
        given, signature, shapes = [], "", set[Any]()
        for value in args:
            if type(value) is float or not isinstance(value, Tensor):
                given.append(_number(value))
                signature += "n"
                continue
            given.append(tensor := self._traced(value))
            shape, _, dtype = tensor._record.type if "_record" in tensor.__dict__ else _type_of(tensor)
            if len(shape) > 1 or dtype not in _FLOATS or is_counter(tensor):
                raise _UnusualError
            shapes.update(shape)
            signature += "T"
        if signature not in spelling.signatures or len(shapes) > 1:
            raise _UnusualError
        self._open()
        if spelling.first:
            given[0] = self._apply(spelling.first, (...,), given[:1])
        if spelling.keeps_number:
            return self._apply(spelling.op, (..., given[1]), given[:1])
        return self._apply(spelling.op, (...,) * len(given), given)

    def _apply(self, op: Any, args: tuple[Any, ...], given: Sequence[Any]) -> Tensor:
        operands = tuple([self._operand(x) if type(x) is FakeTensor else x for x in given])
        types = tuple([x.type for x in operands if type(x) is Record])
        return self._fresh(_pointwise_form(op, types, *args), operands)

    def _link(self, op: Any, *args: Any) -> Tensor:
        given = [x if type(x) is list or not isinstance(x, Tensor) else self._traced(x) for x in args]
        self._open()
        key, operands = [op], []
        for value in given:
            if type(value) is FakeTensor:
                operands.append(self._operand(value, may_be_known=True))
                key.append(operands[-1].type)
            elif type(value) is list and _INT.issuperset(map(type, value)):
                key.append(tuple(value))
            elif type(value) in _CONSTANTS:
                key.append((type(value), value))
            else:
                raise _UnusualError
        form = self._forms.get(signature := tuple(key))
        if form is None:
            form = self._forms[signature] = _checked_form(op, given, operands)
        self._links += self._block is not None
        return self._fresh(form, tuple(operands))

    def _expose(self, tensor: Any) -> None:
        """Give a stand-in of this graph a node, right after its block. It is then no stand-in any more."""
        record = getattr(tensor, "__dict__", {}).get("_record")
        if record is None or record.block not in self._markers:
            return
        del tensor._record
        meta = tensor.__dict__.pop("_meta")
        if self._expanded is not None:
            tracing.track(self._tracer, tensor, self._expanded[record])
            return
        block, owner = record.block, record
        while owner.form.kind in _VIEWS:
            owner = owner.operands[0]
        with tracing.without_function_modes(), tracing.without_dispatch_modes():
            if owner.form.kind is not Kind.INPUT:
                owner.block.storages[owner] = meta.as_strided(owner.type.shape, owner.type.stride, 0)
            value = self._fake(meta)
        shape, stride, dtype = record.type
        args = self._markers[block], len(block.exposed), list(shape), list(stride), dtype
        with self._tracer.graph.inserting_after(self._markers[block]):
            node = tracing.add_call(self._tracer, records.DEFERRED_VALUE, args, {}, value)
        node.meta["nn_module_stack"] = dict(self._markers[block].meta["nn_module_stack"])
        block.exposed.append(record)
        self._proxies[record] = tracing.track(self._tracer, tensor, node)

    def finish(self, *, may_pack: bool) -> None:
        """End the graph's records. Unless there may be a run to pack, each gets its node now."""
        for block, marker in self._markers.items():
            marker.update_arg(0, list(block.inputs.values()))
        if may_pack and self._links >= records.MIN_RUN:
            return
        expander = Expander(self._tracer.graph, self._blocks)
        expander.run()
        self._expanded = expander.nodes
        for record, proxy in self._proxies.items():
            proxy.node = expander.nodes[record]


_FLOAT64 = Form(
    Kind.CONSTANT,
    torch.ops.aten.scalar_tensor.default,
    (...,),
    {"dtype": torch.float64, "device": torch.device("cpu"), "pin_memory": False},
    _scalar_type(torch.float64),
)


def _checked_form(op: Any, given: Sequence[Any], operands: Sequence[Record]) -> Form:
    """The form of a call that the op's fake kernel accepts."""
    args = [... if type(x) is FakeTensor else list(x) if type(x) is list else x for x in given]
    with tracing.without_dispatch_modes():
        try:
            result = tracing.fake_kernel(op)(*Form(Kind.LINK, op, args).filled([x.type.meta() for x in operands]))
        except Exception:
            raise _UnusualError from None
    return Form(Kind.LINK, op, args, result=_type_of(result))
