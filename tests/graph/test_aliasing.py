import itertools
import random

import numpy as np
import pytest
import torch

import bridge
from bridge.graph.aliasing import overlap, overlapping


def test_overlap_is_that_of_the_elements():
    chooser, memory = random.Random(0), torch.arange(60)
    views = []
    for _ in range(60):
        shape, strides = ([chooser.randrange(limit) for _ in range(2)] for limit in (4, 9))
        views.append(memory.as_strided(shape, strides, chooser.randrange(24)))
    for a, b in itertools.combinations(views, 2):
        expected = bool(set(a.flatten().tolist()) & set(b.flatten().tolist()))
        assert overlap(a, b) == expected
        assert overlapping([memory[59:], a, b], [0, 2]) == (2 if expected else None)


def test_an_exported_program_refuses_only_real_overlap():
    def program(a, b):
        a.add_(1)
        return a + b

    compiled = bridge.export(program, (torch.ones(2), torch.ones(2))).compile()
    for rows in (torch.zeros(2, 2), torch.zeros(2, 2).T):
        assert compiled(*rows).tolist() == [1, 1]
        assert rows.tolist() == [[1, 1], [0, 0]]
    array = np.zeros(3, np.float32)
    with pytest.raises(bridge.BridgeError, match="changes a, which shares memory"):
        compiled(torch.from_numpy(array[:2]), torch.from_numpy(array[1:]))
    assert not array.any()
