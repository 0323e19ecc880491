import textwrap
from xml.etree import ElementTree

import pytest
import torch

import bridge
from bridge.cli.main import main
from dialects import quantum as qu
from tests.helpers import ROOT


def program(x):
    q = qu.cnot(qu.ry(qu.h(qu.h(qu.alloc(3), 1), 1), x, 0), 0, 2)
    q, bit = qu.measure(q, 0)
    q = bridge.cond(bit, lambda q: qu.adjoint(qu.s)(q, 2), lambda q: qu.rx(q, 0.5, 1), (q,))
    return qu.expval(bridge.for_loop(3, lambda i, q: qu.z(q, i), q), "IIZ")


def test_text_shows_measurements_branches_loops_and_counts():
    expected = """
                               if m0      else           end  for 3      end
        q0 ─RY(θ)─────●──M→m0────╫─────────╫──────────────╫─────╫────Z?───╫───────
                      │          ║         ║              ║     ║    │    ║
        q1 ───H────H──┼──────────╫─────────╫────RX(0.5)───╫─────╫────Z?───╫───────
                      │          ║         ║              ║     ║    │    ║
        q2 ───────────⊕──────────╫────S†───╫──────────────╫─────╫────Z?───╫───⟨Z⟩─

        as written: 7 gates, depth 4 (1 cnot, 2 h, 1 rx, 1 ry, 1 s, 1 z)
        optimized:  5 gates, depth 4 (1 cnot, 1 rx, 1 ry, 1 s, 1 z)
    """
    drawing = qu.draw(bridge.export(program, (torch.tensor(0.3),)))
    assert str(drawing) == textwrap.dedent(expected).strip("\n")


def test_the_command_draws_a_picture(tmp_path, capsys):
    teleport = f"{ROOT}/examples/teleport.py:teleport"
    assert main(["draw", teleport, "--input", "0.3", "-o", str(tmp_path / "circuit.svg")]) == 0
    texts = [element.text for element in ElementTree.parse(tmp_path / "circuit.svg").iter() if element.text]
    assert {"RY(θ)", "M→m0", "if m1", "⟨Z⟩"} <= set(texts)
    assert main(["draw", teleport, "--input", "0.3"]) == 0
    assert "as written: 7 gates, depth 4" in capsys.readouterr().out
    assert main(["draw", teleport, "--input", "0.3", "-o", str(tmp_path / "circuit.bmp")]) == 1
    assert not (tmp_path / "circuit.bmp").exists()


def test_a_classical_program_has_no_circuit():
    with pytest.raises(bridge.BridgeError, match="no quantum register"):
        qu.draw(bridge.export(torch.sin, (torch.ones(2),)))
