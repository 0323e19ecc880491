"""Whatever `save` writes, `load` opens: the programs that other tests make are saved and read back afterwards.

Each run takes the last program of a fixed share of the tests. `make round-trips` takes every program of every test.
"""

import contextlib
import functools
import warnings
import zlib

import pytest
import torch

import bridge
from bridge.api.saved import read_saved
from bridge.ir.context import mlir_context
from bridge.ir.walk import walk
from bridge.lowering.routes import with_classical_lowered
from bridge.ops.effects import EFFECTS
from bridge.ops.registry import definition_for

ONE_TEST_IN = 64


def _outline(module):
    """What the encoding must keep: each op with its operands' origins and its types, and the dialects' attributes."""
    numbers, lines = {}, []
    for op in walk(module):
        if op.name != "stablehlo.tuple":  # Lists of tensors are packed again.
            operands = [
                numbers.setdefault(value, len(numbers)) for value in op.operands if "tuple" not in str(value.type)
            ]
            numbers |= {result: len(numbers) + k for k, result in enumerate(op.results)}
            attributes = {} if op.name.startswith(("stablehlo.", "func.")) else dict(op.attributes.items())
            lines.append((op.name, operands, list(op.results.types), attributes))
    return lines


def assert_reads_back(exported, path):
    """For a program that has been saved to `path`."""
    loaded = read_saved(path)
    assert [(p.shape, p.dtype) for p in loaded.parameters] == [(p.shape, p.dtype) for p in exported.parameters]
    assert list(loaded.convention.tensors) == list(exported.convention.tensors)
    weights = {name: weight.detach() for name, weight in exported.weights.items()}
    torch.testing.assert_close(loaded.weights, weights, rtol=0, atol=0, equal_nan=True)
    with mlir_context():
        original = with_classical_lowered(exported._stages.module("optimized"))
        if any(definition_for(op) and op.name not in EFFECTS for op in walk(original)):
            assert _outline(loaded._stages.module("hybrid")) == _outline(original)
    return loaded


@contextlib.contextmanager
def round_trips(test_name, tmp_path_factory, *, everything):
    if not everything and zlib.crc32(test_name.encode()) % ONE_TEST_IN:
        yield
        return
    made, initialize = [], bridge.Exported.__init__

    @functools.wraps(initialize)
    def recording(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        made.append(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bridge.Exported, "__init__", recording)
        yield
    path = tmp_path_factory.getbasetemp() / "round-trip.hlob"
    for exported in made if everything else made[-1:]:
        with warnings.catch_warnings(action="ignore"):
            try:
                exported.save(path)
            except bridge.BridgeError as error:  # Many tests make programs that cannot be lowered.
                assert "no portable form" not in error.cause or "dense_resource" in exported.mlir()
                continue
            assert_reads_back(exported, path)
