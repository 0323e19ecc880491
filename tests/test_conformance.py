"""A quick slice of `make conformance`, and checks that the comparison can fail."""

import os

import pytest
import torch

from scripts.conformance import __main__ as runner
from scripts.conformance.comparison import compare
from scripts.conformance.judge import Outcome, judge
from scripts.conformance.report import write_tables
from scripts.conformance.samples import samples_of

SLICE = {
    "float32": """
        addbmm cdist fft.irfftn frexp histc index_reduce.mean linalg.lu linalg.qr masked_scatter mode
        nn.functional.fractional_max_pool2d nonzero_static searchsorted special.zeta
        special.legendre_polynomial_p _segment_reduce.offsets
    """,
    "float64": "linalg.cholesky logcumsumexp matrix_exp",
    "complex64": "fft.fft2 linalg.solve nn.functional.conv1d",
    "float64.grad": "fft.rfft",
    "int64": "gcd kthvalue scatter_reduce.mean",
    "bool": "cummax scatter_add",
    "float16": "nn.functional.layer_norm",
    "bfloat16": "softmax",
    "uint8": "pow",
}
REFUSED = {
    "bincount": "depends on the data",
    "as_strided.partial_views": "storage_offset",
}


@pytest.mark.parametrize(("dtype", "name"), [(dtype, name) for dtype in SLICE for name in SLICE[dtype].split()])
def test_an_entry_matches(dtype, name):
    outcome = judge(name, dtype, 2)
    assert outcome.verdict == "match", outcome.detail


@pytest.mark.parametrize("name", REFUSED)
def test_a_known_gap_is_refused_with_its_reason(name):
    outcome = judge(name, "int64", 2)
    assert outcome.verdict == "refused"
    assert REFUSED[name] in outcome.detail


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (torch.clone, "match"),
        (lambda x: x + 5e-5, "inexact"),
        (lambda x: x + 0.01, "wrong"),
        (torch.Tensor.double, "wrong"),
    ],
)
def test_the_comparison_sees_differences(change, verdict):
    (sample,), expected = samples_of("neg", torch.float32, 1), torch.ones(3)
    assert compare(sample, torch.float32, [change(expected)], [expected], is_random=False)[0] == verdict


def test_a_crash_is_reported_and_the_run_goes_on(monkeypatch):
    monkeypatch.setattr(runner, "judge", lambda *job: os._exit(1) if job[0] == "dies" else Outcome(*job, "match"))
    outcomes = runner.isolated([("dies", "bool", 1), ("lives", "bool", 1)])
    assert [outcome.verdict for outcome in outcomes] == ["crash", "match"]


def test_the_tables_replace_the_old_ones(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("a\n<!-- coverage: written by `make conformance` -->\nstale\n<!-- end of coverage -->\nb\n")
    write_tables(page, [Outcome("add", "bool", 1, "match"), Outcome("eig", "bool", 1, "refused")], "command")
    text = page.read_text()
    assert "stale" not in text
    assert "50.0%" in text
    assert "| refused | bool | `eig` |" in text
