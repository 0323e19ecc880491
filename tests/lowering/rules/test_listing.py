"""`hlo-bridge ops`."""

import pytest

from bridge.cli.main import main


def test_it_lists_the_primitive_set_with_signatures(capsys):
    assert main(["ops"]) == 0
    listing = capsys.readouterr().out
    assert "aten::mm(Tensor self, Tensor mat2) -> Tensor\n" in listing
    assert "aten::gelu" not in listing


@pytest.mark.parametrize(
    ("name", "handling"),
    [
        ("aten.mm.default", "primitive"),
        ("torch.ops.aten.gelu.default", "decomposed by PyTorch"),
        ("torch.topk", "decomposed by hlo-bridge"),
        ("aten::add_.Tensor", "in place: rewritten as aten.add.Tensor"),
        ("nonzero", "refused: its result's shape depends on the data"),
        ("_fused_adam.default", "refused: it has no rule"),
        ("aten.add.Scalar", "shorthand"),
    ],
)
def test_it_says_how_an_op_is_handled(name, handling, capsys):
    assert main(["ops", name]) == 0
    assert capsys.readouterr().out.splitlines()[1].strip().startswith(handling)


def test_a_misspelt_name_gets_a_suggestion(capsys):
    assert main(["ops", "convolutoin"]) == 1
    assert "did you mean aten.convolution" in capsys.readouterr().err
