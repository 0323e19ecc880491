"""A language model's `generate` through `torch.compile(backend="bridge")`.

With no arguments it is a small GPT-J with random weights. Try `--model distilbert/distilgpt2 --tokens 200`.
"""

import argparse

import torch
import transformers

import bridge  # Only for the statistics: torch.compile finds the backend by itself.


def small_gptj(layers=2):
    config = transformers.GPTJConfig(
        vocab_size=128,
        n_positions=256,
        n_embd=32,
        n_layer=layers,
        n_head=2,
        rotary_dim=8,
        initializer_range=0.5,  # Wide enough for the tokens to depend on the context.
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    return transformers.GPTJForCausalLM(config).eval()


def generate(model, tokens, **settings):
    prompt = torch.tensor([[40, 12, 7, 99, 5]])
    torch.manual_seed(0)
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **lengths, **settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name for transformers' from_pretrained")
    parser.add_argument("--layers", type=int, default=2, help="of the small GPT-J")
    parser.add_argument("--tokens", type=int, default=200, help="with a static cache")
    parser.add_argument("--growing-tokens", type=int, default=200, help="with a cache that grows")
    options = parser.parse_args()
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(options.model).eval() if options.model else small_gptj(options.layers)

    runs = {
        "growing cache, greedy": (options.growing_tokens, {}),
        "static cache, greedy": (options.tokens, {"cache_implementation": "static"}),
        "static cache, sampling": (options.tokens, {"cache_implementation": "static", "do_sample": True}),
    }
    expected = {name: generate(model, tokens, **settings) for name, (tokens, settings) in runs.items()}
    model.forward = torch.compile(model.forward, backend="bridge")
    for name, (tokens, settings) in runs.items():
        before = bridge.dynamo.statistics()
        torch.testing.assert_close(generate(model, tokens, **settings), expected[name])
        print(f"{name}: {tokens} tokens equal eager's, {bridge.dynamo.statistics() - before}")


if __name__ == "__main__":
    main()
