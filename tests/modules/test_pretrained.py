"""Fine-tuning pretrained models from JAX, against the same steps in plain torch."""

import copy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import close, normal, run_python, tensor
from torch import nn

from torch2jax import wrap_module, write_back

pytestmark = pytest.mark.filterwarnings("error::torch2jax.errors.StateWarning")
GPT2, RESNET = "distilbert/distilgpt2", "microsoft/resnet-50"
STEPS = 2


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def fine_tune(model, rate, **batch):
    """Trains `model` from JAX and a copy in torch. Compares them, and returns the copy."""
    optax = pytest.importorskip("optax")
    apply, params, state = wrap_module(model)
    optimizer = optax.sgd(rate, momentum=0.9)
    opt_state = optimizer.init(params)

    def loss_fn(params, state, batch):
        out, state = apply(params, state, train=True, **batch)
        return out.loss, state

    def step(params, state, opt_state, batch):
        (loss, state), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, state, batch)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), state, opt_state, loss

    step = jax.jit(step, donate_argnums=(0, 1, 2))
    reference = copy.deepcopy(model).train()
    torch_optimizer = torch.optim.SGD(reference.parameters(), rate, momentum=0.9)
    for _ in range(STEPS):
        params, state, opt_state, loss = step(params, state, opt_state, batch)
        expected = reference(**as_tensors(batch)).loss
        torch_optimizer.zero_grad()
        expected.backward()
        torch_optimizer.step()
        close(loss, expected, 1e-3)

    # The steps are small beside the weights, so the error is measured against the step.
    before, after = dict(model.named_parameters()), dict(reference.named_parameters())
    assert params.keys() == after.keys()
    with torch.no_grad():
        for name, value in params.items():
            moved, rounding = (after[name] - before[name]).norm(), 1e-6 * after[name].norm()
            assert (tensor(value) - after[name]).norm() <= 0.01 * moved + rounding, name
    write_back(model, params, state)
    return reference.eval()


def as_tensors(batch):
    return {k: tensor(v).long() if v.dtype == np.int32 else tensor(v) for k, v in batch.items()}


def reloaded(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def token_ids(transformers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    return jnp.array([tokenizer("The lamp on the reef is lit at six.").input_ids], jnp.int32)


@pytest.mark.download
def test_distilgpt2_fine_tunes(transformers, tmp_path):
    no_dropout = dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, **no_dropout)
    ids = token_ids(transformers)
    batch = as_tensors(dict(input_ids=ids, labels=ids))
    initial_loss = model(**batch).loss.item()

    reference = fine_tune(model, 1e-3, input_ids=ids, labels=ids)

    loaded = reloaded(model, tmp_path)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    out = loaded(**batch)
    close(out.logits, reference(**batch).logits, 1e-3)
    assert out.loss.item() < initial_loss


@pytest.mark.download
def test_distilgpt2_output_and_cache_leave_jit(transformers):
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(GPT2), token_ids(transformers)
    apply, params, state = wrap_module(model)
    assert "transformer.wte.weight" in params and "lm_head.weight" not in params
    prefix, last = ids[:, :-1], ids[:, -1:]

    out, _ = jax.jit(apply)(params, state, prefix, labels=prefix)
    expected = model(**as_tensors(dict(input_ids=prefix, labels=prefix)))
    assert type(out) is type(expected) and list(out) == list(expected)
    close([out.loss, out["logits"]], [expected.loss, expected.logits], 1e-4)
    assert type(out.past_key_values) is type(expected.past_key_values)
    entries = lambda out: [(layer.keys, layer.values) for layer in out.past_key_values.layers]
    close(entries(out), entries(expected), 1e-4)

    # The cache goes back in for the next token.
    following, _ = jax.jit(apply)(params, state, last, past_key_values=out.past_key_values)
    close(following.logits, model(tensor(ids).long()).logits[:, -1:], 1e-3)


@pytest.mark.download
def test_resnet50_fine_tunes(transformers, tmp_path):
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    activations = [m for m in model.modules() if isinstance(m, nn.ReLU)]
    assert activations
    for activation in activations:
        activation.inplace = True
    counter = model.resnet.embedder.embedder.normalization.num_batches_tracked
    initial_count = int(counter)
    images = normal(2, 3, 64, 64)

    reference = fine_tune(model, 1e-4, pixel_values=images, labels=jnp.array([3, 281], jnp.int32))

    assert int(counter) == initial_count + STEPS
    close(dict(model.named_buffers()), dict(reference.named_buffers()), 1e-3)
    logits = reloaded(model, tmp_path)(tensor(images)).logits
    close(logits, model(tensor(images)).logits)
    # The optimisers round differently. In plain torch, one ulp in the weights moves these by 0.01.
    close(logits, reference(tensor(images)).logits, 0.05)


def test_orbax_round_trip(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    make_net = lambda: nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))
    net, fresh, x = make_net(), make_net(), normal(8, 4)
    net(tensor(x))  # It moves the running statistics.
    _, *saved = wrap_module(net)
    apply, *like = wrap_module(fresh)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "checkpoint", saved)
        checkpointer.wait_until_finished()
        params, state = checkpointer.restore(tmp_path / "checkpoint", like)

    close(apply(params, state, x, train=False)[0], net.eval()(tensor(x)))
    write_back(fresh, params, state)
    close(fresh.state_dict(), net.state_dict(), 0)


def test_hidden_states_of_a_model_that_has_never_run(transformers):
    sizes = dict(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8)
    model = transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)).eval()
    apply, params, state = wrap_module(model)
    ids = jnp.array([[1, 2, 3]], jnp.int32)
    outs = [apply(params, state, ids, output_hidden_states=True)[0] for _ in range(2)]
    expected = model(tensor(ids).long(), output_hidden_states=True).hidden_states
    close([out.hidden_states for out in outs], [expected] * 2)


@pytest.mark.download
@pytest.mark.slow
@pytest.mark.host
def test_the_generation_example(transformers):
    """The script compares its tokens with those of `generate`, on its second call."""
    script = Path(__file__).parents[2] / "examples" / "generate.py"
    done = run_python(script.read_text(), "--tokens", "6", timeout=500)
    assert done.returncode == 0, done.stderr
    assert "All 6 greedy tokens match" in done.stdout
    assert "StateWarning" not in done.stderr and "PerformanceWarning" not in done.stderr
