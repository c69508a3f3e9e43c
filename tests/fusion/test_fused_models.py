"""Real models fuse with no operator left in torch, and their gradients are torch's."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from fused_support import strict
from support import close, normal, tensor
from torch import distributions as d
from torch import nn

from torch2jax import tree_t2j, wrap_module

pytestmark = pytest.mark.slow
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def assert_like_torch(net, pick, *args, **kwargs):
    apply, params, state = wrap_module(net, fuse="strict")

    def loss(params, args, kwargs):
        out, new = apply(params, state, *args, **kwargs)
        return jnp.sin(pick(out)).sum(), new

    (value, new), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(params, args, kwargs)
    args, kwargs = jax.tree.map(tensor, (args, kwargs))
    expected = pick(net(*args, **kwargs)).sin().sum()
    weights = dict(net.named_parameters())
    wanted = torch.autograd.grad(expected, weights.values(), materialize_grads=True)
    close([value, grads], [expected, dict(zip(weights, wanted, strict=True))], 2e-4)
    if new:
        close(new, dict(net.named_buffers()), 1e-4)


@pytest.mark.parametrize("name", ["Llama", "Bert"])
def test_language_models(name):
    transformers = pytest.importorskip("transformers")
    extra = {"num_key_value_heads": 1, "use_cache": False} if name == "Llama" else {}
    config = getattr(transformers, f"{name}Config")(vocab_size=20, **SIZES, **extra)
    net = getattr(transformers, "LlamaForCausalLM" if name == "Llama" else "BertForMaskedLM")(
        config
    )
    tokens = np.arange(10).reshape(2, 5) + 3
    mask = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    assert_like_torch(net.eval(), lambda out: out.logits, tokens, attention_mask=mask)


def test_a_classifier_with_labels():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=20, num_labels=3, **SIZES)
    net, tokens = transformers.BertForSequenceClassification(config), np.arange(10).reshape(2, 5)
    assert_like_torch(net.eval(), lambda out: out.loss, tokens, labels=np.array([2, 0]))


def test_decoding_with_a_static_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(vocab_size=20, num_key_value_heads=1, **SIZES)
    net, tokens = transformers.LlamaForCausalLM(config).eval(), np.arange(10).reshape(2, 5)
    name = "cache" if "cache" in inspect.signature(net.forward).parameters else "past_key_values"
    cache = transformers.StaticCache(config=config, max_cache_len=8)
    with torch.no_grad():
        net(tensor(tokens[:, :3]), **{name: cache}, use_cache=True)
    apply, params, state = wrap_module(net, fuse="strict")

    def step(cache, token):
        out, _ = apply(params, state, token[:, None], **{name: cache}, use_cache=True)
        return out[name], out.logits[:, 0]

    logits = jax.lax.scan(step, tree_t2j(cache), tokens[:, 3:].T)[1]
    close(logits, net(tensor(tokens)).logits[:, 3:].transpose(0, 1), 1e-4)


def test_vit():
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(image_size=8, patch_size=4, **SIZES)
    net = transformers.ViTForImageClassification(config)
    assert_like_torch(net, lambda out: out.logits, normal(2, 3, 8, 8))


def test_resnet_in_training():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic"
    )
    net = transformers.ResNetForImageClassification(config).train()
    assert_like_torch(net, lambda out: out.logits, normal(4, 3, 16, 16))


def test_a_zuko_flow():
    zuko = pytest.importorskip("zuko")

    class Density(nn.Module):
        def __init__(self):
            super().__init__()
            self.flow = zuko.flows.NSF(3, 2, transforms=1, hidden_features=[8], bins=4)

        def forward(self, x, context):
            return self.flow(context).log_prob(x)

    assert_like_torch(Density(), lambda out: out, normal(5, 3), normal(5, 2, seed=1))


def test_log_densities():
    def log_densities(p, x):
        a, b, unit, count = p[0], p[1], x.sigmoid(), torch.tensor([0.0, 2, 1])
        mixture = d.MixtureSameFamily(d.Categorical(logits=p), d.Normal(p, p.flip(0)))
        terms = [
            *(kind(a, b).log_prob(x) for kind in (d.Normal, d.Cauchy, d.Laplace, d.Gumbel)),
            *(kind(a, b).log_prob(unit) for kind in (d.Beta, d.Gamma, d.LogNormal, d.Weibull)),
            d.StudentT(3 * a, b, a).log_prob(x),
            d.Poisson(p).log_prob(count),
            d.Binomial(3, logits=x).log_prob(count),
            d.Bernoulli(logits=x).log_prob(count % 2),
            d.Categorical(p).log_prob(count),
            d.Dirichlet(p).log_prob(x.softmax(0)),
            d.MultivariateNormal(p, p.outer(p) + torch.eye(3)).log_prob(x),
            d.TransformedDistribution(d.Normal(a, b), d.SigmoidTransform()).log_prob(unit),
            mixture.log_prob(x),
        ]
        return torch.stack([term.sum() for term in terms])

    p, x, f = jnp.array([0.7, 1.3, 2.1]), normal(3), strict(log_densities)
    found = jax.jit(lambda *args: (f(*args), jax.jacrev(f, (0, 1))(*args)))(p, x)
    leaves = tensor(p), tensor(x)
    close(
        found,
        (log_densities(*leaves), torch.autograd.functional.jacobian(log_densities, leaves)),
        1e-4,
    )


def regularised():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.25))


def assert_one_training_step(net, x, out, gradient_of_bias, running_mean):
    """The loss was the sum of `out`. Its zeros show the mask."""
    mask = tensor(out) != 0
    assert 0.5 < mask.float().mean() < 0.95
    close(out, net[:2](tensor(x)) * mask / 0.75)
    close([gradient_of_bias, running_mean], [mask.sum(0) / 0.75, net[1].running_mean], 1e-4)


def test_the_nnx_adapter():
    nnx = pytest.importorskip("flax.nnx")
    from torch2jax.nnx import TorchModule

    net, x = regularised(), normal(16, 3)
    model = TorchModule(net, rngs=nnx.Rngs(0), fuse="strict")
    loss = lambda model: (lambda out: (out.sum(), out))(model(x))
    grads, out = nnx.jit(nnx.grad(loss, has_aux=True))(model)
    after = regularised()
    model.write_back(after)
    assert_one_training_step(net, x, out, grads["params"]["1.bias"][...], after[1].running_mean)


def test_the_equinox_adapter():
    eqx = pytest.importorskip("equinox")
    from torch2jax.equinox import TorchModule

    net, x = regularised(), normal(16, 3)
    model, state = eqx.nn.make_with_state(TorchModule)(net, fuse="strict")

    def loss(model, state):
        out, state = model(x, state, key=jax.random.key(0))
        return out.sum(), (out, state)

    grads, (out, state) = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))(model, state)
    after = regularised()
    model.write_back(after, state)
    assert_one_training_step(net, x, out, grads.params["1.bias"], after[1].running_mean)
