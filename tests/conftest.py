import gc

import pytest
import torch


def pytest_configure(config):
    # It gives PyTorch's trace log a handler, and export and Dynamo then print every graph and stack for it.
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
def _seeded():
    torch.manual_seed(0)
