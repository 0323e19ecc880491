import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bridge
from tests.helpers import run_python

SCRIPT = "tests/runtime/on_mesh.py"


def assert_each_device_holds_its_share(done):
    assert done.returncode == 0, done.stderr
    shares = [float(line) for line in done.stdout.splitlines()[-2:]]
    # A quarter, and what every device holds whole: weights, tables and results.
    assert len(shares) == 2 and max(shares) < 0.3, shares


def test_four_devices_equal_one_and_a_missing_gpu_is_named():
    assert_each_device_holds_its_share(run_python(SCRIPT, JAX_PLATFORMS="cpu"))


@pytest.mark.skipif("TWO_PROCESSES" not in os.environ, reason="`make interop` runs this")
def test_two_processes_equal_one_device():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(lambda process: run_python(SCRIPT, port, process, JAX_PLATFORMS="cpu"), range(2)):
            assert_each_device_holds_its_share(done)


def test_a_mesh_takes_only_jax_devices():
    with pytest.raises(bridge.BridgeError, match="distinct JAX devices"):
        bridge.Mesh([torch.device("cpu")])
