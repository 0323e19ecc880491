import torch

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
