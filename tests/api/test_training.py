import copy

import pytest
import torch
from torch import nn

import bridge
from bridge.runtime import compiler
from dialects import quantum as qu
from tests.helpers import run_python


def hybrid():
    circuit = nn.Sequential(qu.nn.AngleEmbedding(3), qu.nn.BasicEntanglingLayers(3, 2), qu.nn.ExpvalZ())
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), circuit, nn.Linear(3, 2)).double()


def test_a_hybrid_model_trains_as_in_eager():
    eager = hybrid()
    compiled = bridge.compile(copy.deepcopy(eager))
    x, y = torch.randn(2, 6, 4, dtype=torch.float64)
    for model in (eager, compiled):
        model.get_parameter("3.bias").requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            (model(x).square().sum() + model(y).sum()).backward()
            optimizer.step()
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=0, atol=1e-10)
    assert compiled.get_parameter("3.bias").grad is None
    assert not compiled.get_buffer("1.running_mean").requires_grad
    assert "quantum.rx_backward" in compiled.backward.mlir()

    twin = copy.deepcopy(compiled).eval()
    with torch.no_grad():
        compiled.get_parameter("0.weight").zero_()
        result = twin(x)
    assert compiled.training
    assert not result.requires_grad
    torch.testing.assert_close(result, eager.eval()(x), rtol=0, atol=1e-10)


def test_a_weight_changed_before_backward_is_an_error_as_in_eager():
    model = bridge.compile(nn.Linear(2, 2))
    loss = model(torch.ones(2, requires_grad=True)).sum()
    with torch.no_grad():
        model.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


DISTRIBUTED = """
import copy, sys, torch, bridge
from tests.api.test_training import hybrid

def train(rank):
    torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
    torch.manual_seed(0)
    eager, batches = hybrid(), torch.randn(2, 5, 4, dtype=torch.float64)
    shared = torch.nn.parallel.DistributedDataParallel(bridge.compile(copy.deepcopy(eager)))
    for _ in range(2):
        shared(batches[rank]).square().sum().backward()
        (sum(eager(batch).square().sum() for batch in batches) / 2).backward()
    gradients = [[parameter.grad for parameter in model.parameters()] for model in (shared, eager)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-10)
    torch.distributed.destroy_process_group()
    print("averaged")

if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


def test_distributed_data_parallel_averages_the_gradients(tmp_path):
    done = run_python("-c", DISTRIBUTED, tmp_path / "rendezvous", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    assert done.stdout.count("averaged") == 2, done.stderr


def test_training_compiles_no_plain_program_until_a_call_needs_it(monkeypatch):
    built, build = [], compiler.XlaProgram
    monkeypatch.setattr(compiler, "XlaProgram", lambda *args, **kwargs: built.append(args) or build(*args, **kwargs))
    compiled, x = bridge.compile(lambda x: (x * 0.37).sin()), torch.arange(3.0, requires_grad=True)
    compiled(x).sum().backward()
    torch.testing.assert_close(x.grad, 0.37 * (x * 0.37).cos())
    assert len(built) == 2
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), (x * 0.37).sin())
    assert len(built) == 3
