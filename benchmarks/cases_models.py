"""Cases that run whole models: gradients, batching, sampling and fine-tuning."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from harness import OURS, PEER, TORCH, Case, Contenders, Step, peer, torch_device
from torch import Tensor, nn
from torch.func import functional_call

from torch2jax import torch2jax, wrap_module

Model = Callable[[], tuple[nn.Module, Tensor]]


def to_jax(tree: Any) -> Any:
    return jax.tree.map(lambda t: jnp.array(t.detach().cpu().numpy()), tree)


def transformer() -> tuple[nn.Module, Tensor]:
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers, nn.Linear(256, 10)), torch.randn(8, 64, 256)


def convnet() -> tuple[nn.Module, Tensor]:
    layers = [m for n in (3, 64, 64, 64, 64) for m in (nn.Conv2d(n, 64, 3, padding=1), nn.Tanh())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)), torch.randn(16, 3, 32, 32)


def mlp() -> tuple[nn.Module, Tensor]:
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)), torch.randn(1024, 16)


def built(model: Model) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    net, x = model()
    return net.to(torch_device()), x.to(torch_device())


def gradient(model: Model) -> Contenders:
    def plain() -> Step:
        net, x = built(model)
        params = dict(net.named_parameters())

        def step() -> Any:
            loss = net(x).square().mean()
            grads = torch.autograd.grad(loss, params.values())
            return loss, dict(zip(params, grads, strict=True))

        return step

    def jitted(f: Callable[..., jax.Array], params: Any, x: Tensor) -> Step:
        step = jax.jit(jax.value_and_grad(lambda params, x: jnp.mean(f(params, x) ** 2)))
        return functools.partial(step, params, to_jax(x))

    def ours() -> Step:
        net, x = built(model)
        apply, params, state = wrap_module(net)
        return jitted(lambda params, x: apply(params, state, x)[0], params, x)

    def theirs() -> Step:
        net, x = built(model)
        params = {name: p.detach() for name, p in net.named_parameters()}
        return jitted(peer()(functools.partial(functional_call, net), params, x), to_jax(params), x)

    return {OURS: ours, PEER: theirs, TORCH: plain}


def mapped() -> Contenders:
    net, x = built(mlp)
    net.requires_grad_(False)
    return {
        OURS: lambda: functools.partial(jax.jit(jax.vmap(torch2jax(net))), to_jax(x)),
        PEER: lambda: functools.partial(jax.jit(jax.vmap(peer()(net, x[0]))), to_jax(x)),
        TORCH: lambda: functools.partial(torch.vmap(net), x),
    }


def hmc(chains: int = 32, leapfrog_steps: int = 10, size: float = 0.02) -> Contenders:
    """One transition of each chain, on the posterior of a logistic regression."""
    torch.manual_seed(0)
    features = torch.randn(200, 10).to(torch_device())
    signs = torch.randn(200).sign().to(torch_device())

    def log_density(w: Tensor) -> Tensor:
        return nn.functional.logsigmoid(signs * (features @ w)).sum() - w.square().sum() / 2

    def sampler(f: Callable[[jax.Array], jax.Array]) -> Step:
        evaluate = jax.value_and_grad(f)

        def leapfrog(_: Any, point: Any) -> Any:
            w, momentum, _, slope = point
            momentum += size / 2 * slope
            value, slope = evaluate(w := w + size * momentum)
            return w, momentum + size / 2 * slope, value, slope

        def transition(key: jax.Array, w: jax.Array) -> jax.Array:
            first, second = jax.random.split(key)
            start = (w, jax.random.normal(first, w.shape), *evaluate(w))
            end = jax.lax.fori_loop(0, leapfrog_steps, leapfrog, start)
            before, after = (value - p @ p / 2 for _, p, value, _ in (start, end))
            return jnp.where(jnp.log(jax.random.uniform(second)) < after - before, end[0], w)

        keys = jax.random.split(jax.random.key(0), chains)
        return functools.partial(jax.jit(jax.vmap(transition)), keys, jnp.zeros((chains, 10)))

    return {
        OURS: lambda: sampler(torch2jax(log_density)),
        PEER: lambda: sampler(peer()(log_density, features[0])),
    }


def distilgpt2() -> tuple[nn.Module, Tensor]:
    from transformers import AutoModelForCausalLM

    # Without dropout, so that the contenders can be checked against each other.
    net = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    net.config.use_cache = False
    return net, torch.randint(net.config.vocab_size, (4, 64))


def torch_adamw(model: Model, fused: bool | None = None) -> Step:
    net, ids = built(model)
    trained = [p for p in net.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, weight_decay=0.01, fused=fused)

    def step() -> Tensor:
        loss = net(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def optax_adamw(loss_fn: Callable[..., jax.Array], params: Any, *constants: Any) -> Step:
    """Minimises `loss_fn(params, *constants)`."""
    import optax

    optimizer = optax.adamw(1e-5, weight_decay=0.01)
    carried = [params, optimizer.init(params)]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, moments: Any, *constants: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(params, *constants)
        updates, moments = optimizer.update(grads, moments, params)
        return loss, optax.apply_updates(params, updates), moments

    def step() -> jax.Array:
        loss, *carried[:] = jax.block_until_ready(update(*carried, *constants))
        return loss

    return step


def wrapped_adamw(model: Model) -> Step:
    net, ids = built(model)
    apply, params, state = wrap_module(net)

    def loss_fn(params: Any, state: Any, ids: jax.Array) -> jax.Array:
        return apply(params, state, ids, labels=ids)[0].loss

    return optax_adamw(loss_fn, params, state, to_jax(ids))


def finetuning() -> Contenders:
    def theirs() -> Step:
        net, ids = built(distilgpt2)
        params = {name: p.detach() for name, p in net.named_parameters()}
        f = peer()(lambda p, ids: functional_call(net, p, ids, {"labels": ids}).loss, params, ids)
        return optax_adamw(f, to_jax(params), to_jax(ids))

    return {
        OURS: lambda: wrapped_adamw(distilgpt2),
        PEER: theirs,
        TORCH: lambda: torch_adamw(distilgpt2),
    }


def against_fused_adamw() -> Contenders:
    return {
        OURS: lambda: wrapped_adamw(distilgpt2),
        TORCH: lambda: torch_adamw(distilgpt2, fused=True),
    }


CASES = {
    "transformer": Case("transformer gradient", lambda: gradient(transformer), (TORCH,)),
    "convnet": Case("convnet gradient", lambda: gradient(convnet), (TORCH,)),
    "vmap": Case("vmap of an MLP, 1,024 rows", mapped, (TORCH,)),
    "hmc": Case("HMC transition, 32 chains", hmc, (PEER,)),
    "finetune": Case("distilgpt2 AdamW step", finetuning, (TORCH,), download=True),
    "finetune_fused": Case(
        "distilgpt2 AdamW step, torch's fused=True", against_fused_adamw, (TORCH,), download=True
    ),
}
