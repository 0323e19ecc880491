import torch

import bridge
from bridge.support.timing import timing

CAPTURE = ["capture", "inline-modes", "counted-loops", "drop-unused-captures", "expand-inplace", "functionalize"]


def program(x):
    return bridge.for_loop(2, lambda i, c: torch.nn.functional.softplus(c).mul_(2), x).sum()


def test_each_fx_pass_is_dumped_and_timed(tmp_path):
    with timing() as clock:
        derivative = bridge.export(program, (torch.ones(2),), dump_dir=tmp_path).differentiate()
        assert derivative.backward.mlir()
    dumps = {path.name: path.read_text() for path in sorted(tmp_path.glob("*.fx")) if "rewrite-graph" not in path.name}
    stages = [[name[7:-3] for name in dumps if name.startswith(f"00{k}.") and "adjoint" not in name] for k in range(3)]
    assert stages[0] == [*CAPTURE, "outline", "decompose"]
    assert stages[1:] == [["decompose", "forward", "outline", "decompose"], ["backward", "outline", "decompose"]]
    first = dict(zip(stages[0], dumps.values(), strict=False))
    assert "aten.mul_" in first["expand-inplace"] and "aten.mul_" not in first["functionalize"]
    assert "aten.softplus" in first["outline"] and "aten.softplus" not in first["decompose"]
    assert f"f32[2] at {__file__}:" in first["capture"]
    assert sorted(path.name for path in tmp_path.glob("*.mlir")) == [f"00{k}-hybrid.mlir" for k in range(3)]
    assert set(stages[0]) <= clock.seconds.keys()
