import contextlib
import gc

import pytest
import torch

pytest.register_assert_rewrite("tests.saving.corpus")

from tests.saving.corpus import round_trips  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--round-trips", action="store_true", help="save and load every program that the tests make")


def pytest_configure(config):
    config.addinivalue_line("markers", "frees_programs: nothing may keep this test's programs, not even to save them")
    # This plugin gives PyTorch's trace log a handler, for which export and Dynamo print every graph and stack.
    config.pluginmanager.set_blocked("logging-plugin")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would go over the millions of objects that the imports made.


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory, worker_id):
    """One disk cache for the run, which starts empty. The workers and their children share it."""
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str((folder if worker_id == "master" else folder.parent) / "cache"))
        yield


@pytest.fixture(autouse=True)
def _round_trips(request, tmp_path_factory):
    everything = request.config.getoption("--round-trips")
    with contextlib.ExitStack() as stack:
        if not request.node.get_closest_marker("frees_programs"):
            stack.enter_context(round_trips(request.node.nodeid, tmp_path_factory, everything=everything))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
