"""A process has room for one device, so all that needs one runs in checks.py."""

import json

import pytest

import bridge
from tests.device.checks import CHECKS
from tests.helpers import run_python


@pytest.fixture(scope="module")
def outcomes():
    done = run_python("-m", "tests.device.checks")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", CHECKS)
def test_on_the_device(outcomes, name):
    assert outcomes[name] is None, outcomes[name]


@pytest.mark.parametrize("name", ["cpu", "cuda", "xla", "meta", "hip", "sum", "nn", "leaf", "to"])
def test_a_name_that_pytorch_has_is_refused(name):
    with pytest.raises(bridge.BridgeError, match="already uses the name"):
        bridge.register_device(name)


@pytest.mark.parametrize("name", ["", "CUDA", "a:0", "npu2", "my device", "class", None])
def test_a_malformed_name_is_refused(name):
    with pytest.raises(bridge.BridgeError, match="not a name for a device"):
        bridge.register_device(name)


def test_an_unknown_target_is_refused():
    with pytest.raises(bridge.BridgeError, match="no target 'nowhere'"):
        bridge.register_device("abc", target="nowhere")


def test_the_example():
    done = run_python("examples/device.py")
    assert done.returncode == 0, done.stderr
    assert "a tensor on xyz:0" in done.stdout and "; 0 fell back" in done.stdout
