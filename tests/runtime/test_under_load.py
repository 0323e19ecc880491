import concurrent.futures
import os
import signal
import subprocess
import sys

import torch

import bridge
from bridge.cli.main import main
from dialects import quantum as qu
from tests.helpers import ROOT


def test_eight_threads_call_one_program():
    @bridge.compile
    def turned(x):
        q = bridge.for_loop(14, lambda wire, q: qu.ry(q, x, wire), qu.alloc(14))
        return qu.expval(q, "Z" + "I" * 12 + "Z")

    def work(number):
        x = torch.tensor(number / 100, dtype=torch.float64, requires_grad=number % 2 == 1)
        y = turned(x)
        errors = [y - x.cos() ** 2, *([torch.autograd.grad(y, x)[0] + (2 * x).sin()] if x.requires_grad else [])]
        return max(map(abs, errors))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert max(pool.map(work, range(80))) < 1e-12


def test_threads_that_call_a_module_while_another_captures_it():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())
    inputs = [torch.randn(1 + number // 40, 3) for number in range(160)]
    compiled, expected = bridge.compile(model), [model(x) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(compiled, inputs)), expected)


ENDLESS = """
import torch, bridge
from dialects import quantum as qu

@torch.library.custom_op("endless::announce", mutates_args=())
def announce(x: torch.Tensor) -> None:
    print("running", flush=True)

announce.register_fake(lambda x: None)

def program(x):
    announce(x)
    return qu.expval(bridge.while_loop(lambda q: x > 0, lambda q: qu.x(q, 0), qu.alloc(1)), "Z")
"""


def test_ctrl_c_ends_a_run(tmp_path):
    (tmp_path / "endless.py").write_text(ENDLESS)
    command = [sys.executable, "-m", "bridge", "run", "endless.py:program", "--input", "1.0"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "running\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()


def test_timings_name_each_stage(capsys):
    assert main(["run", f"{ROOT}/examples/lih_energy.py:hartree_fock_energy", "--timings"]) == 0
    stages = [line.split(" s  ")[1] for line in capsys.readouterr().err.splitlines()]
    assert {"capture", "rules", "quantum-to-native", "XLA"} <= set(stages)
