"""The work in the GPU table. Each has random weights, so nothing is downloaded.

A workload takes a contender's name and whether to use toy sizes, and returns a `Work`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from harness import OURS, PEER, TORCH, Step, cache_name, peer, torch_device
from torch import Tensor, nn
from torch.func import functional_call

from torch2jax import t2j, torch2jax, wrap_module

GRAPH, FUSED, TORCH_GRAPH = "cuda_graph=True", "fuse=True", "torch's CUDA graph"
OPTIONS: dict[str, dict[str, Any]] = {OURS: {}, GRAPH: {"cuda_graph": True}, FUSED: {"fuse": True}}
EVERY = (TORCH, TORCH_GRAPH, OURS, GRAPH, PEER)


@dataclasses.dataclass
class Work:
    step: Step  # Its first result is a number, on which the contenders should agree.
    calls: int = 1  # The tokens or loop steps in one `step`.
    xla_bytes: int = 0


def to_jax(tensor: Tensor) -> jax.Array:
    return t2j((tensor.int() if tensor.dtype == torch.int64 else tensor).detach().clone())


def compiled(fn: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, int]:
    """The program, and the bytes that XLA needs for it. XLA's own peak cannot be reset."""
    program = jax.jit(fn, **options).lower(*args).compile()
    sizes = program.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return program, held + sizes.temp_size_in_bytes


def in_torch(name: str, step: Step) -> Step:
    """`step`, or a replay of it. As a capture needs steps before it, the first result is kept."""
    if name == TORCH:
        return step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        first, *_ = [step().clone() for _ in range(3)]
    with torch.cuda.graph(graph, stream=stream):
        step()

    def replay(_owner_of_the_tensors: Step = step) -> Tensor:
        graph.replay()
        return first

    return replay


# Training, with AdamW and bfloat16 autocast


class Loss(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.net(inputs, labels=labels.long()).loss


def gpt2(toy: bool) -> tuple[nn.Module, Tensor, Tensor]:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 8} if toy else {}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(vocab_size=16 if toy else 50304, use_cache=False, **rates, **sizes)
    ids = torch.randint(config.vocab_size, (2, 8) if toy else (8, 1024))
    return GPT2LMHeadModel(config), ids, ids


def bert(toy: bool) -> tuple[nn.Module, Tensor, Tensor]:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 8, "vocab_size": 16}
    config = BertConfig(
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        problem_type="single_label_classification",
        **(sizes | {"max_position_embeddings": 8} if toy else {}),
    )
    ids = torch.randint(config.vocab_size, (2, 8) if toy else (16, 128))
    return BertForSequenceClassification(config), ids, torch.randint(2, ids.shape[:1])


def resnet(toy: bool) -> tuple[nn.Module, Tensor, Tensor]:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]} if toy else {}
    config = ResNetConfig(
        num_labels=4 if toy else 1000, problem_type="single_label_classification", **sizes
    )
    images = torch.randn((2, 3, 8, 8) if toy else (128, 3, 224, 224))
    return ResNetForImageClassification(config), images, torch.randint(4, images.shape[:1])


def training(model: Callable[[bool], Any], name: str, toy: bool) -> Work:
    import optax

    device = torch_device()
    with device:
        net, *batch = model(toy)
    net = Loss(net).train()
    autocast = functools.partial(torch.autocast, device.type, torch.bfloat16)

    if name in (TORCH, TORCH_GRAPH):
        capturable = name == TORCH_GRAPH
        adamw = torch.optim.AdamW(net.parameters(), 1e-5, fused=True, capturable=capturable)

        def step() -> Tensor:
            adamw.zero_grad()
            with autocast():
                loss = net(*batch)
            loss.backward()
            adamw.step()
            return loss.detach()

        return Work(in_torch(name, step))

    if name == PEER:
        weights = {key: p.detach() for key, p in net.named_parameters()}
        examples = [t.int() if t.dtype == torch.int64 else t for t in batch]
        f = peer()(autocast()(lambda p, *batch: functional_call(net, p, batch)), weights, *examples)
        params, state = jax.tree.map(to_jax, weights), {}

        def apply(params: Any, state: Any, *batch: jax.Array) -> Any:
            return f(params, *batch), state

    else:
        apply, params, state = wrap_module(net, autocast=jnp.bfloat16, **OPTIONS[name])
        net.to("meta")
    optimizer = optax.adamw(1e-5, weight_decay=0.01)

    def update(params: Any, state: Any, moments: Any, *batch: jax.Array) -> Any:
        (loss, state), grads = jax.value_and_grad(apply, has_aux=True)(params, state, *batch)
        updates, moments = optimizer.update(grads, moments, params)
        return loss, optax.apply_updates(params, updates), state, moments

    carried, arrays = [params, state, optimizer.init(params)], list(map(to_jax, batch))
    program, nbytes = compiled(update, *carried, *arrays, donate_argnums=(0, 1, 2))

    def jax_step() -> jax.Array:
        loss, *carried[:] = program(*carried, *arrays)
        return loss

    return Work(jax_step, xla_bytes=nbytes)


# Decoding


def llama(toy: bool) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
    sizes = dict(zip(names, (16, 16, 16, 1) if toy else (128256, 2048, 8192, 16), strict=True))
    heads = {"num_attention_heads": 2 if toy else 32, "num_key_value_heads": 1 if toy else 8}
    with torch_device():
        net = LlamaForCausalLM(LlamaConfig(**sizes, **heads, tie_word_embeddings=True))
    return net.bfloat16().eval().requires_grad_(False)


def decoding(name: str, toy: bool) -> Work:
    """A prompt, and then one token at a time. The result is the prompt's largest logit."""
    from transformers import StaticCache

    net, count, key = llama(toy), 4 if toy else 64, cache_name()
    prompt = torch.randint(16, (1, 4 if toy else 32), device=torch_device())
    new_cache = functools.partial(StaticCache, config=net.config, max_cache_len=16 if toy else 512)
    settings, cache = {"use_cache": True, "logits_to_keep": 1}, new_cache()

    def logits_after(ids: Tensor) -> Tensor:
        if ids.shape[1] > 1:
            cache.reset()
        return net(ids, **{key: cache}, **settings).logits.float()

    if name in (TORCH, TORCH_GRAPH):
        token = logits_after(prompt).argmax(-1)
        next_token = in_torch(name, lambda: token.copy_(logits_after(token).argmax(-1)))

        def step() -> Tensor:
            logits = logits_after(prompt)
            token.copy_(logits.argmax(-1))
            for _ in range(count):
                next_token()
            return logits.max()

        return Work(step, count + 1)

    if name == PEER:  # It takes only arrays, so the cache stays in torch.
        by_length = {
            ids.shape[1]: peer()(logits_after, ids.int()) for ids in (prompt, prompt[:, :1])
        }
        weights: Any = ()

        def forward(weights: Any, ids: jax.Array, cache: Any) -> Any:
            return by_length[ids.shape[1]](ids), ()

    else:
        apply, *weights = wrap_module(net, **OPTIONS[name])
        net.to("meta")

        def forward(weights: Any, ids: jax.Array, cache: Any) -> Any:
            out, _ = apply(*weights, ids, **{key: cache}, **settings)
            return out.logits.astype(jnp.float32), out[key]

    def generate(weights: Any, prompt: jax.Array) -> Any:
        first = forward(weights, prompt, new_cache())
        last = jax.lax.fori_loop(
            0, count, lambda _, c: forward(weights, c[0].argmax(-1), c[1]), first
        )
        return first[0].max(), last[0]

    ids = to_jax(prompt)
    program, nbytes = compiled(generate, weights, ids)
    return Work(lambda: program(weights, ids)[0], count + 1, nbytes)


# Functions


def policy(name: str, toy: bool, draws: bool) -> Work:
    rows, width, count = (4, 8, 4) if toy else (1024, 256, 200)
    with torch_device():
        layers = [(nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh()) for _ in range(4)]
        net = nn.Sequential(*sum(layers, ())).requires_grad_(False)
        start = torch.randn(rows, width)

    def act(x: Tensor) -> Tensor:
        # The noise is faint, so that contenders with other random numbers still agree.
        return net(x) + 1e-4 * torch.randn_like(x) if draws else net(x)

    if name in (TORCH, TORCH_GRAPH):
        loop = functools.partial(functools.reduce, lambda x, _: act(x), range(count), start)
        return Work(in_torch(name, lambda: loop().square().mean()), count)

    f = peer()(act, start) if name == PEER else torch2jax(act, **OPTIONS[name])

    def rollout(x: jax.Array) -> jax.Array:
        def step(x: jax.Array, key: jax.Array) -> Any:
            return (f(x, rng=key) if draws and name != PEER else f(x)), None

        keys = jax.random.split(jax.random.key(0), count)
        return jnp.square(jax.lax.scan(step, x, keys)[0]).mean()

    x = to_jax(start)
    program, nbytes = compiled(rollout, x)
    return Work(lambda: program(x), count, nbytes)


def attention(name: str, toy: bool) -> Work:
    shape = (1, 2, 8, 8) if toy else (2, 16, 4096, 64)
    qkv = [torch.randn(shape, device=torch_device(), dtype=torch.bfloat16) for _ in range(3)]

    def loss(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).float().square().mean()

    if name in (TORCH, TORCH_GRAPH):

        def step() -> Tensor:
            leaves = [t.detach().requires_grad_() for t in qkv]
            torch.autograd.grad(value := loss(*leaves), leaves)
            return value.detach()

        return Work(in_torch(name, step))

    f = peer()(loss, *qkv) if name == PEER else torch2jax(loss, **OPTIONS[name])
    arrays = list(map(to_jax, qkv))
    program, nbytes = compiled(jax.value_and_grad(f, (0, 1, 2)), *arrays)
    return Work(lambda: program(*arrays)[0], xla_bytes=nbytes)


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    make: Callable[[str, bool], Work]
    contenders: tuple[str, ...] = EVERY


WORKLOADS = {
    "gpt2": Workload("GPT-2, a training step at 8 x 1,024", functools.partial(training, gpt2)),
    "bert": Workload("BERT-base, a training step at 16 x 128", functools.partial(training, bert)),
    "resnet": Workload("ResNet-50, a training step on 128", functools.partial(training, resnet)),
    "decode": Workload("a Llama of 1B, each token", decoding),
    "policy": Workload("a policy in `scan`, each step", functools.partial(policy, draws=False)),
    "policy_rng": Workload("the policy with `rng=`", functools.partial(policy, draws=True)),
    "attention": Workload("attention's gradient at 4,096 positions", attention, (*EVERY, FUSED)),
}
