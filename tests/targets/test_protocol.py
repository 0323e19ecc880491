"""A target that is defined here, through the protocol alone, serves every way in."""

import pytest
import torch

import bridge
from bridge.api import printing
from bridge.runtime.executable import Executable, Signature
from bridge.runtime.mailbox import CpuExecutable
from bridge.targets import Target, named_targets
from dialects import quantum as qu


class Counted(Executable):
    def __init__(self, module, calls):
        super().__init__(Signature.of(module))
        self.inner, self.calls = CpuExecutable(module), calls

    def execute(self, inputs, seed):
        self.calls.append(self)
        return self.inner.execute([x.contiguous() for x in inputs], seed)


class Counting(Target):
    def __init__(self):
        self.calls = []

    def compile(self, program):
        return Counted(program.module("stablehlo"), self.calls)


def test_calls_gradients_checks_and_writes():
    def program(x, count, index):
        count.add_(1)
        return x.sin()[index].sum()

    target, count = Counting(), torch.zeros(())
    compiled, x = bridge.compile(program, target=target), torch.randn(3, requires_grad=True)
    compiled(x, count, torch.tensor([1])).backward()
    torch.testing.assert_close(x.grad, x.cos() * torch.tensor([0, 1, 0]))
    with pytest.raises(IndexError):
        compiled(x, count, torch.tensor([3]))
    assert (count.item(), len(target.calls), len(set(target.calls))) == (1, 3, 2)


def test_by_name_with_dynamic_sizes_and_under_torch_compile(monkeypatch, tmp_path):
    target, x = Counting(), torch.randn(5)
    monkeypatch.setitem(named_targets, "counting", lambda: target)
    exported = bridge.export(lambda x: x + 1, (torch.ones(3),), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.testing.assert_close(exported.compile("counting")(x), x + 1)
    options = {"target": "counting", "dump_dir": tmp_path}
    torch.testing.assert_close(torch.compile(lambda x: x * 2, backend=bridge.dynamo.backend, options=options)(x), x * 2)
    assert {path.stem for path in tmp_path.rglob("*.mlir")} == {"hybrid", "optimized", "stablehlo"}
    assert len(target.calls) == 2
    with pytest.raises(bridge.BridgeError, match="takes no dynamic IR"):
        bridge.parse(exported.mlir()).compile("counting")(x)
    with pytest.raises(bridge.BridgeError, match=r"use one of cpu, xla, cuda.*counting"):
        bridge.compile(torch.sin, target="countin")


def test_a_dialects_stage_wins_over_one_added_later(monkeypatch):
    for stage in ("qasm", "later"):
        monkeypatch.setitem(printing.STAGES, stage, lambda printer, stage: "ours")
    exported = bridge.export(lambda: qu.measure(qu.h(qu.alloc(1), 0), 0)[1])
    assert exported.mlir("qasm").startswith("OPENQASM")
    assert exported.mlir("later") == "ours"
