"""Run real models from transformers through `bridge.compile`, and compare them with eager PyTorch.

Each model runs in a process of its own, so that its peak memory can be read.
"""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
from typing import Any

import torch
import transformers

import bridge
from bridge import ext

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "GPT2LMHeadModel"),
    "bert-base-uncased": ("google-bert/bert-base-uncased", "BertModel"),
    "t5-small": ("google-t5/t5-small", "T5ForConditionalGeneration"),
    "resnet-50": ("microsoft/resnet-50", "ResNetForImageClassification"),
    "vit-base-patch16-224": ("google/vit-base-patch16-224", "ViTForImageClassification"),
    "gpt-j": (None, "GPTJForCausalLM"),
    "smollm2-135m": ("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM"),
    "llama": (None, "LlamaForCausalLM"),
    "qwen2": (None, "Qwen2ForCausalLM"),
    "qwen3": (None, "Qwen3ForCausalLM"),
    "mixtral": (None, "MixtralForCausalLM"),
    "convnext": (None, "ConvNextForImageClassification"),
}
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
_DECODER = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 99, "bos_token_id": 0, "eos_token_id": 0}
_GROUPED = {**_LAYERS, "num_key_value_heads": 1, "vocab_size": 99}
SMALL_CONFIGS: dict[str, dict[str, Any]] = {
    "distilgpt2": _DECODER,
    "bert-base-uncased": {**_LAYERS, "vocab_size": 99},
    "t5-small": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 99},
    "resnet-50": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
    "vit-base-patch16-224": {**_LAYERS, "image_size": 32},
    "gpt-j": {**_DECODER, "rotary_dim": 4},
    "smollm2-135m": {**_GROUPED, "num_hidden_layers": 1, "tie_word_embeddings": True},
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": {**_GROUPED, "head_dim": 8},
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "convnext": {
        "hidden_sizes": [8, 16],
        "depths": [1, 2],
        "num_stages": 2,
        "image_size": 32,
        "layer_scale_init_value": 1.0,
    },
}
TOLERANCE = 1e-4
"""Of a result's largest magnitude. XLA and PyTorch add float32 numbers in different orders, layer after layer."""
MAX_MEMORY = 2.5
MIB = 2**20


def build(name: str, *, small: bool) -> torch.nn.Module:
    repository, class_name = MODELS[name]
    kind = getattr(transformers, class_name)
    if small or repository is None:
        return kind(kind.config_class(**SMALL_CONFIGS[name])).eval()
    return kind.from_pretrained(repository, dtype=torch.float32).eval()


def inputs_for(model: Any, batch: int = 2, length: int = 16) -> dict[str, torch.Tensor]:
    """Images, or token sequences of which the last is padded."""
    if model.main_input_name == "pixel_values":
        side = getattr(model.config, "image_size", 224 if len(getattr(model.config, "depths", ())) > 2 else 32)
        return {"pixel_values": torch.randn(batch, 3, side, side)}
    tokens, mask = torch.randint(model.config.vocab_size, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    decoder = {"decoder_input_ids": tokens.flip(1)} if model.config.is_encoder_decoder else {}
    return {"input_ids": tokens, "attention_mask": mask, **decoder}


def tensors_in(result: Any) -> list[torch.Tensor]:
    """Every tensor of a model's result, those in its cache too."""
    found = []
    for leaf in ext.pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif hasattr(leaf, "__dict__") and not isinstance(leaf, type):
            found += tensors_in(vars(leaf))
    return found


def largest_error(ours: Any, eager: Any) -> float:
    pairs = list(zip(tensors_in(ours), tensors_in(eager), strict=True))
    if type(ours) is not type(eager) or any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
        return float("inf")
    return torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs if b.numel()]).max().item()


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@torch.no_grad()
def check(name: str) -> bool:
    """Print one row of the table."""
    torch.manual_seed(0)
    warm_up = build(name, small=True)
    bridge.compile(warm_up)(**inputs_for(warm_up))
    libraries = _peak_memory()
    model = build(name, small=False)
    inputs, compiled = inputs_for(model), bridge.compile(model)
    for _ in range(4):
        result = compiled(**inputs)
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    ratio = (_peak_memory() - libraries) / size
    error, is_real = largest_error(result, model(**inputs)), MODELS[name][0] is not None
    holds = error < TOLERANCE and not compiled.callbacks and (ratio < MAX_MEMORY or not is_real)
    memory = f"{size / MIB:.0f} | {libraries / MIB:.0f} | {ratio:.2f}" if is_real else "- | - | -"
    print(f"| {name} | {error:.1e} | {memory} | {'ok' if holds else 'FAILED'} |", flush=True)
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODELS, help="check this model, in this process")
    if name := parser.parse_args().only:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        return 0 if check(name) else 1
    print("| model | error | weights, MiB | libraries, MiB | peak / weights | |")
    print("|---|---|---|---|---|---|", flush=True)
    return max(abs(subprocess.run([sys.executable, __file__, "--only", name]).returncode) for name in MODELS)


if __name__ == "__main__":
    sys.exit(main())
