import pytest
import torch

import bridge
from scripts.models import MODELS, build, inputs_for, largest_error

TOLERANCE = 1e-5  # Of a result's largest magnitude, in float32.


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_small_configs_match_eager(name):
    model = build(name, small=True)
    inputs, compiled = inputs_for(model), bridge.compile(model)
    assert largest_error(compiled(**inputs), model(**inputs)) < TOLERANCE and not compiled.callbacks


@torch.no_grad()
def test_a_decoder_with_a_dynamic_batch_and_length():
    model = build("distilgpt2", small=True)
    shapes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
    exported = bridge.export(model, (), inputs_for(model), dynamic_shapes=shapes)
    assert "tensor<?x?x99xf32>" in exported.mlir("stablehlo")
    inputs = inputs_for(model, 1, 5)
    assert largest_error(exported.compile()(**inputs), model(**inputs)) < TOLERANCE


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, TOLERANCE), (torch.bfloat16, 0.05)])  # 8 bits.
def test_a_mixture_of_experts_trains(dtype, tolerance):
    model = build("mixtral", small=True).to(dtype)
    inputs, compiled, weights = inputs_for(model, 1, 4), bridge.compile(model), list(model.parameters())
    ours, eager = (torch.autograd.grad(f(**inputs).logits.square().sum(), weights) for f in (compiled, model))
    assert largest_error(ours, eager) < tolerance and not compiled.backward.callbacks
