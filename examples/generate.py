"""Generates text from a pretrained PyTorch language model, in one jitted JAX loop.

The model is DistilGPT2 by Hugging Face. Greedy decoding is checked against its own `generate`.
"""

import argparse
import functools
import inspect
import time
from typing import Any

import jax
import jax.numpy as jnp
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

from torch2jax import wrap_module

MODEL = "distilbert/distilgpt2"


def make_generator(model: Any, count: int) -> Any:
    """A function from a prompt, a key and a temperature to `count` new tokens for each row."""
    apply, params, state = wrap_module(model)
    # transformers 5.27 renamed the cache, both as an argument and in the result.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    @jax.jit
    def generate(weights: Any, prompt: jax.Array, key: jax.Array, temperature: float) -> jax.Array:
        def next_token(tokens: jax.Array, cache: Any, key: jax.Array) -> Any:
            out, _ = apply(*weights, tokens, use_cache=True, logits_to_keep=1, **{name: cache})
            # The largest noisy logit is a sample at this temperature. At 0 it is the greedy choice.
            noise = temperature * jax.random.gumbel(key, out.logits.shape)
            return (out.logits + noise).argmax(-1), out[name]

        def step(carry: Any, key: jax.Array) -> Any:
            token, cache = next_token(*carry, key)
            return (token, cache), token[:, 0]

        keys = jax.random.split(key, count)
        cache = StaticCache(config=model.config, max_cache_len=prompt.shape[1] + count)
        first, cache = next_token(prompt, cache, keys[0])  # The prefill.
        _, rest = jax.lax.scan(step, (first, cache), keys[1:])
        return jnp.concatenate([first, rest.T], axis=1)

    # The weights are arguments of the jitted function. Closed over, they would be compiled into it.
    return functools.partial(generate, (params, state))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The lighthouse keeper climbed the stairs and")
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.tokens < 1 or not args.prompt:
        parser.error("give a prompt, and ask for at least one token")

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    generate = make_generator(model, args.tokens)
    ids = tokenizer(args.prompt, return_tensors="pt").input_ids
    prompt, key = ids.numpy(), jax.random.key(args.seed)

    sampled = generate(prompt, key, args.temperature)[0].tolist()
    print(f"Sampled: {args.prompt + tokenizer.decode(sampled)!r}")
    start = time.perf_counter()
    greedy = generate(prompt, key, 0.0)[0].tolist()
    seconds = time.perf_counter() - start
    print(f"Greedy: {args.prompt + tokenizer.decode(greedy)!r}")
    print(f"{args.tokens / seconds:.1f} tokens a second, once compiled")

    expected = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=args.tokens,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
    )[0, ids.shape[1] :].tolist()
    # `generate` stops at the end-of-text token. The loop has a fixed length.
    if greedy[: len(expected)] != expected:
        raise SystemExit(f"torch's generate gives {tokenizer.decode(expected)!r} instead.")
    print(f"All {len(expected)} greedy tokens match torch's generate.")


if __name__ == "__main__":
    main()
