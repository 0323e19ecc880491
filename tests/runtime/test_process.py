"""Nothing that a compiled program does changes, hangs or ends the user's process."""

import gc
import math
import tracemalloc

import pytest
import torch

import bridge
from bridge.runtime.memory import cgroup_limits
from tests.helpers import run_python

PRELUDE = """
import os, signal, threading, torch, bridge
from dialects import quantum as qu

def circuit(angle):
    q = qu.alloc(16)
    for wire in range(16):
        q = qu.cnot(qu.ry(q, angle, wire), wire, (wire + 1) % 16)
    return qu.expval_z(q).sum()

torch.set_num_threads(2)
compiled, angle = bridge.compile(circuit), torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
"""


def test_denormals_a_small_stack_and_a_forked_child():
    done = run_python(
        "-c",
        PRELUDE
        + """
slope = lambda: torch.autograd.grad(compiled(angle), angle)[0].item()
expected = slope()
print("denormals", bool((torch.full((10**6,), 1e-40) * 1.0).view(torch.int32).all()))
threading.stack_size(256 << 10)
thread = threading.Thread(target=lambda: print("thread", slope() == expected))
thread.start(), thread.join()
image = torch.randn(8, 8, 64, 64)
convolve = bridge.compile(lambda x: torch.conv2d(x, x[:, :, :3, :3]))
convolved, value = convolve(image), compiled(angle.detach())
print(end="", flush=True)
if not (child := os.fork()):
    signal.alarm(60)
    torch.set_num_threads(1)
    print("child", torch.equal(convolve(image), convolved), bool((compiled(angle.detach()) - value).abs() < 1e-12))
    try:
        bridge.compile(lambda x: x.tan() * os.getpid())(angle)
    except bridge.BridgeError as error:
        print("refused", "spawn" in error.fix, flush=True)
    os._exit(0)
print("status", os.waitpid(child, 0)[1])
""",
    )
    assert done.stdout.split("\n")[:-1] == [
        "denormals True",
        "thread True",
        "child True True",
        "refused True",
        "status 0",
    ]


def test_the_limit_of_a_nested_cgroup(tmp_path):
    files = {
        "proc/self/cgroup": "3:cpu,memory:/old\n0::/jobs/one\n",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "300\n",
        "sys/fs/cgroup/jobs/one/memory.max": "max\n",
        "sys/fs/cgroup/jobs/memory.max": "200\n",
        "sys/fs/cgroup/others/memory.max": "100\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_limits(tmp_path) == [300, 200]


MAIN = "func.func @main(%x: tensor<i64>) -> tensor<i64> {{\n{}\nreturn %y : tensor<i64>\n}}\n"
CALL = "%y = func.call @{}(%x) : (tensor<i64>) -> tensor<i64>"
SUM = "%y = stablehlo.reduce(%all init: %x) applies stablehlo.add across dimensions = [0, 1] : ({}, tensor<i64>) -> tensor<i64>"  # noqa: E501
LOOP = """%step = tensor.extract %x[] : tensor<i64>
%zero = arith.constant 0 : i64
%ten = arith.constant 10 : i64
%y = scf.for %i = %zero to %ten step %step iter_args(%sum = %x) -> tensor<i64> : i64 {
  %next = stablehlo.add %sum, %x : tensor<i64>
  scf.yield %next : tensor<i64>
}"""


def filled(kind):
    return f"%all = stablehlo.constant dense<1> : {kind}\n" + SUM.format(kind)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MAIN.format(CALL.format("f")) + "func.func private @f(tensor<i64>) -> tensor<i64>", "@f has no body"),
        (MAIN.format(CALL.format("main")), "@main is recursive"),
        (MAIN.format(CALL.format("f")) + MAIN.replace("main", "f").format(CALL.format("main")), "is recursive"),
        (MAIN.format(filled("tensor<4294967296x4294967296xi64>")), "too large"),
        (MAIN.format(filled("tensor<16777216x16777216xi64>")), "needs 2 PiB"),
        (MAIN.format(LOOP), "must be positive, but is 0"),
    ],
)
def test_ir_that_would_end_or_hang_the_process_is_refused(text, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.parse(text).compile()(torch.tensor(0))


def test_a_loop_takes_its_step_at_run_time():
    assert bridge.parse(MAIN.format(LOOP)).compile()(torch.tensor(5)) == 15


FIRST_GRADIENT = """
import sys, bridge
assert "torch" not in sys.modules
import torch
from dialects import quantum as qu
angle = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
turn = lambda angle: bridge.for_loop(2, lambda _, q: qu.rx(q, angle, 0), qu.alloc(1))
bridge.compile(lambda angle: qu.expval(turn(angle), "Z") * torch.ones(9000))(angle)[0].backward()
print(angle.grad.item(), *{"jax", "scipy"} & sys.modules.keys())
"""


def test_a_first_gradient_imports_neither_jax_nor_scipy():
    done = run_python("-c", FIRST_GRADIENT, fresh=True)
    assert done.returncode == 0, done.stderr
    gradient, *imported = done.stdout.split()
    assert (float(gradient), imported) == (pytest.approx(-2 * math.sin(0.6), abs=1e-12), [])


def test_calls_leave_nothing_for_the_collector_to_free():
    compiled, x = bridge.compile(torch.sin), torch.ones(2)
    compiled(x)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(2000):
            compiled(x)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept < 2000 * 16  # Less than the smallest object for each call.
