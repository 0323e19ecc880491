"""The reference for capture's shortcuts: every call goes through PyTorch's tracer."""

import contextlib

import pytest

from bridge.capture.modes import recording


@contextlib.contextmanager
def without_shortcuts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recording, "NodeCache", contextlib.nullcontext)
        patch.setattr(recording, "plain_tracer", lambda: None)
        yield
