"""Export a decoder as a bundle of prefill and decode, and generate from it in a process that has no transformers."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import bridge


def export_decoder(model, positions):
    """A bundle whose two entries give the next token's logits, and share the weights and a cache of this length."""
    import transformers

    config = model.config
    cache = transformers.StaticCache(config, positions)
    cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, model.device)

    def step(tokens):
        return model(tokens, past_key_values=cache, logits_to_keep=1).logits[:, -1]

    prompt, length = torch.zeros(1, 2, dtype=torch.int64), torch.export.Dim("length", max=positions - 1)
    return bridge.bundle(
        prefill=bridge.export(step, (prompt,), dynamic_shapes=[{1: length}]),
        decode=bridge.export(step, (prompt[:, :1],)),
    )


def generate(path, prompt, count):
    """Greedy decoding, with nothing but the file."""
    model = bridge.load(path)
    tokens = [model.prefill(torch.tensor([prompt])).argmax(-1, keepdim=True)]
    while len(tokens) < count:
        tokens.append(model.decode(tokens[-1]).argmax(-1, keepdim=True))
    assert "transformers" not in sys.modules
    return torch.cat(tokens, 1)[0].tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--bundle", help="generate from this file; the prompt is then a JSON list of tokens")
    given = parser.parse_args()
    if given.bundle:
        return print(generate(given.bundle, json.loads(given.prompt), given.tokens))
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32).eval()
    prompt = tokenizer(given.prompt).input_ids
    settings = {"max_new_tokens": given.tokens, "do_sample": False, "eos_token_id": None}
    expected = model.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()
    with tempfile.TemporaryDirectory() as folder:
        export_decoder(model, len(prompt) + given.tokens).save(path := Path(folder, "decoder.hlob"))
        print(f"the bundle takes {path.stat().st_size / 2**20:.0f} MiB")
        flags = ["--bundle", path, "--prompt", json.dumps(prompt), "--tokens", str(given.tokens)]
        tokens = json.loads(subprocess.check_output([sys.executable, __file__, *flags]))
    assert tokens == expected
    return print(f"eager's {len(tokens)} tokens: {tokenizer.decode(tokens)!r}")


if __name__ == "__main__":
    main()
