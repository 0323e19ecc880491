import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bridge
from tests.helpers import only_in_interop, run_python


def assert_passes(*arguments):
    done = run_python("tests/runtime/on_mesh.py", *arguments, JAX_PLATFORMS="cpu")
    assert done.returncode == 0, done.stderr


def test_four_devices_equal_one_and_hold_their_shares():
    assert_passes("network,register,complaints")


@only_in_interop
def test_four_devices_with_every_kind_of_op():
    assert_passes("training,more_registers,more_batches,shots")


@only_in_interop
def test_two_processes_equal_one_device():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    checks = "network,training,batch,register,more_registers"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda process: assert_passes(checks, port, process), range(2)))


@only_in_interop
def test_the_programs_for_a_gpu_agree_with_plain_jax(tmp_path):
    assert not run_python("-m", "scripts.gpu.emit", tmp_path, "--qubits", 12, "--gradient-qubits", 5).returncode
    done = run_python(tmp_path / "check.py", JAX_PLATFORMS="cpu")
    assert done.returncode == 0, done.stderr
    assert "gradient on 5 qubits" in done.stdout and "value on 12 qubits" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"devices": [torch.device("cpu")]}, "distinct JAX devices"), ({"split": "rows"}, "cannot split 'rows'")],
)
def test_a_mesh_refuses_bad_arguments(arguments, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.Mesh(**arguments)
