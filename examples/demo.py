"""Runs a pretrained PyTorch sentiment model inside jax.jit, and asks JAX which words mattered.

The model is DistilBERT by Hugging Face, fine-tuned on the Stanford Sentiment Treebank.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from torch2jax import t2j, torch2jax

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "The soup was cold and the waiter was rude.",
    "A wonderful book that I finished in one night.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    sentences = parser.parse_args().sentences

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).requires_grad_(False)
    batch = tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
    embeddings, mask = model.get_input_embeddings()(batch.input_ids), batch.attention_mask

    classify = torch2jax(model)  # From here on, the model is a JAX function.

    def margin(embeddings: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = classify(inputs_embeds=embeddings, attention_mask=mask).logits
        return jnp.sum(logits[:, 1] - logits[:, 0]), logits

    # The model runs where its arguments are: on a GPU, if JAX has one.
    device = jax.devices()[0]
    arguments = jax.device_put((t2j(embeddings), t2j(mask)), device)
    gradient, logits = jax.jit(jax.grad(margin, has_aux=True))(*arguments)
    print(f"Ran on {device}.")

    weights = np.linalg.norm(gradient, axis=-1)
    for row, probabilities in enumerate(jax.nn.softmax(logits)):
        label = model.config.id2label[int(probabilities.argmax())]
        print(f"\n{sentences[row]}\n{label} ({probabilities.max():.2%})")
        show_words(batch.tokens(row), weights[row], tokenizer.all_special_tokens)

    # The same in plain torch.
    expected = model(inputs_embeds=embeddings.requires_grad_(), attention_mask=mask).logits
    (expected[:, 1] - expected[:, 0]).sum().backward()
    print()
    check("logits", logits, expected)
    check("gradients", gradient, embeddings.grad)


def show_words(tokens: list[str], weights: Any, hidden: list[str]) -> None:
    words = [(t, w) for t, w in zip(tokens, weights, strict=True) if t not in hidden]
    for token, weight in words:
        print(f"{token:>14} {'#' * round(40 * weight / max(w for _, w in words))}")


def check(name: str, actual: jax.Array, expected: torch.Tensor) -> None:
    reference = expected.detach().numpy()
    np.testing.assert_allclose(actual, reference, rtol=1e-3, atol=1e-4)
    print(f"The {name} match plain torch: largest difference {abs(actual - reference).max():.1e}")


if __name__ == "__main__":
    main()
