import re

import numpy as np
import pytest
import torch

import bridge
from dialects import dsp
from tests.helpers import ROOT, assert_matches_eager, blamed_code, filecheck


def chain(signal, first, second):
    return dsp.decimate(dsp.fir(dsp.fir(signal, first), second), 3)


def test_two_filters_fuse_and_match_numpy():
    inputs = [torch.randn(size, dtype=torch.float64) for size in (20, 3, 4)]
    compiled = assert_matches_eager(chain, *inputs, target="xla")
    expected = np.convolve(np.convolve(*inputs[:2]), inputs[2])[:20:3]
    np.testing.assert_allclose(compiled(*inputs), expected, rtol=0, atol=1e-12)
    checks = """
        CHECK:      %[[TAPS:.*]] = "dsp.fir"(%{{.*}}, %second) {{.*}} -> tensor<6xf64>
        CHECK-NEXT: "dsp.fir"(%signal, %[[TAPS]])
        CHECK-NEXT: "dsp.decimate"(%{{.*}}) {factor = 3 : i64}
    """
    filecheck(compiled.mlir("optimized"), checks)


def test_a_filter_whose_result_is_used_twice_stays():
    def both(signal, taps):
        once = dsp.fir(signal, taps)
        return once, dsp.fir(once, taps)

    compiled = assert_matches_eager(both, torch.randn(2, 9), torch.randn(3))
    assert compiled.mlir("optimized") == compiled.mlir()


def test_the_verifier_names_the_line():
    with pytest.raises(bridge.BridgeError, match="a vector of taps") as caught:
        bridge.export(lambda signal: dsp.fir(signal, signal), (torch.randn(2, 9),))
    assert "dsp.fir(signal, signal)" in blamed_code(caught.value)


def test_the_tutorial_builds_this_dialect():
    blocks = re.findall(r"```python title=dsp\n(.*?)```", (ROOT / "docs/dialect-tutorial.md").read_text(), re.DOTALL)
    source = (ROOT / "dialects/dsp/__init__.py").read_text()
    assert "".join("".join(blocks).split()) == "".join(source.split())
