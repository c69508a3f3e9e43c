"""Cases for language models: LoRA, decoding with a cache, and the cost of a new shape.

Run as a script, it prints the memory that FSDP needs on each device, with and without `scan=`.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from cases_models import built, distilgpt2, to_jax, torch_adamw, wrapped_adamw
from harness import OURS, TORCH, Case, Contenders, Step, cache_name, torch_device
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from report import table
from torch import Tensor, nn

from torch2jax import torch2jax, wrap_module


def with_lora() -> tuple[nn.Module, Tensor]:
    from peft import LoraConfig, get_peft_model

    net, ids = distilgpt2()
    config = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(net, config).eval(), ids


def lora() -> Contenders:
    return {OURS: lambda: wrapped_adamw(with_lora), TORCH: lambda: torch_adamw(with_lora)}


def llama(layers: int, width: int, tokens: tuple[int, int]) -> tuple[Any, Tensor]:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        use_cache=False,
    )
    return LlamaForCausalLM(config).eval(), torch.randint(256, tokens)


def decoding() -> Contenders:
    """Keys and values for 4 layers, 4 rows, 4,096 positions and a width of 256 take 128 MB."""
    key = cache_name()

    def prefilled() -> tuple[Any, Tensor, Any]:
        from transformers import StaticCache

        net, ids = built(lambda: llama(4, 256, (4, 8)))
        return net, ids, StaticCache(config=net.config, max_cache_len=4096)

    def plain() -> Step:
        net, ids, cache = prefilled()

        @torch.no_grad()
        def step(ids: Tensor = ids[:, :1]) -> Tensor:
            return net(ids, **{key: cache}, use_cache=True).logits

        step(ids)
        return step

    def ours() -> Step:
        net, ids, cache = prefilled()
        apply, params, state = wrap_module(net)

        def forward(weights: Any, ids: jax.Array, cache: Any) -> Any:
            out, _ = apply(*weights, ids, **{key: cache}, use_cache=True)
            return out.logits, out[key]

        carried = [forward((params, state), to_jax(ids), cache)[1]]
        decode, token = jax.jit(forward, donate_argnums=2), to_jax(ids[:, :1])

        def step() -> jax.Array:
            logits, carried[0] = decode((params, state), token, carried[0])
            return logits

        return step

    return {OURS: ours, TORCH: plain}


def new_length() -> Contenders:
    """Each of our steps traces, compiles and runs a gradient for a length that it has not seen."""
    net, ids = built(lambda: llama(12, 64, (4, 1024)))
    length = [32]

    def plain() -> Tensor:
        loss = net(ids[:, : length[0]], labels=ids[:, : length[0]]).loss
        torch.autograd.grad(loss, list(net.parameters()))
        return loss

    def ours() -> Step:
        apply, params, state = wrap_module(net)
        gradient = jax.jit(jax.value_and_grad(lambda p, s, x: apply(p, s, x, labels=x)[0].loss))
        tokens = ids.cpu().int().numpy()

        def step() -> jax.Array:
            length[0] += 1
            return gradient(params, state, tokens[:, : length[0]])[0]

        return step

    return {OURS: ours, TORCH: lambda: plain}


def tracing_a_gru() -> Contenders:
    """Our step only traces, each time for a new batch size. torch's is one real call."""
    net = nn.GRU(8, 8, 2).to(torch_device())
    f, rows = torch2jax(net), itertools.count(1)

    def trace() -> jax.Array:
        out, _ = jax.eval_shape(f, jax.ShapeDtypeStruct((500, next(rows), 8), jnp.float32))
        return jnp.array(len(out))

    def call() -> Tensor:
        return torch.tensor(len(net(torch.ones(500, 1, 8, device=torch_device()))[0]))

    return {OURS: lambda: trace, TORCH: lambda: call}


def fsdp_megabytes(kind: AxisType, scan: str | None) -> tuple[float, float]:
    """The size of a model, and XLA's temporary memory for its gradient on each of 4 devices."""
    mesh = jax.make_mesh((4,), ("data",), (kind,))

    def last_axis(name: str, like: jax.ShapeDtypeStruct) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(*[None] * (like.ndim - 1), "data"))

    with torch.device("meta"):
        net, _ = llama(16, 256, (4, 32))
    apply, params, state = wrap_module(
        net, scan=scan, shardings=last_axis, batch_axes=0, shard_scalars="mean"
    )
    rows = NamedSharding(mesh, PartitionSpec("data"))
    gradient = jax.jit(
        jax.grad(lambda p, s, x: apply(p, s, x, labels=x)[0].loss),
        out_shardings={key: p.sharding for key, p in params.items()},
    )
    with jax.set_mesh(mesh):
        lowered = gradient.lower(params, state, jax.ShapeDtypeStruct((4, 32), "i4", sharding=rows))
    memory: Any = lowered.compile().memory_analysis()
    return sum(4 * p.size for p in params.values()) / 2**20, memory.temp_size_in_bytes / 2**20


CASES = {
    "lora": Case("distilgpt2 LoRA step", lora, (TORCH,), download=True),
    "decode": Case("a token with a 128 MB cache", decoding, (TORCH,)),
    "new_length": Case("a new length, 12-layer Llama", new_length, (TORCH,)),
    "trace_gru": Case("tracing nn.GRU for 500 steps", tracing_a_gru, (TORCH,)),
}

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    lines = []
    for kind in (AxisType.Explicit, AxisType.Auto):
        (model, whole), (_, scanned) = (fsdp_megabytes(kind, s) for s in (None, "model.layers"))
        lines.append([kind.name, *(f"{size:.1f}" for size in (model, whole, scanned))])
    print(table(["Mesh axes", "Model, MB", "One call, MB a device", "scan=, MB a device"], lines))
