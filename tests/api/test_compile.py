import torch

import bridge
from tests.helpers import assert_matches_eager, filecheck


def test_mlp_matches_eager_with_weights_as_arguments():
    nn = torch.nn
    model = nn.Sequential(
        nn.Linear(3, 5), nn.ReLU(inplace=True), nn.LayerNorm(5), nn.GELU(), nn.Linear(5, 2), nn.Softmax(-1)
    )
    compiled = assert_matches_eager(model, torch.randn(4, 3))
    filecheck(
        compiled.mlir(), 'CHECK: @main(%input: tensor<4x3xf32>, {{.*}}: tensor<5x3xf32> {bridge.weight = "0.weight"}'
    )


def test_as_strided_reads_the_memory_of_a_transposed_input():
    compiled, x = bridge.compile(lambda x: x.as_strided((4,), (1,)) * 1), torch.arange(6.0).view(2, 3).t()
    assert compiled(x.contiguous()).tolist() == [0, 3, 1, 4]
    assert compiled(x).tolist() == [0, 1, 2, 3]
