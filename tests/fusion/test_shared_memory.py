"""A fused function loses no write, and invents none, whichever tensors share memory."""

import os
import random
import warnings

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from emitted import assert_like_torch
from support import close

from torch2jax import torch2jax
from torch2jax._fusion import layouts
from torch2jax._fusion.capture import capture
from torch2jax._fusion.untraceable import Untraceable
from torch2jax.errors import PerformanceWarning

pytestmark = pytest.mark.host
X = torch.arange(1.0, 7.0).reshape(2, 3)


def assert_fused_like_torch(fn, *inputs):
    """Operators without an XLA form may run in torch, but the function as a whole may not."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", PerformanceWarning)
        found = torch2jax(fn, fuse=True)(*(x.numpy() for x in inputs))
    for k, (actual, wanted) in enumerate(zip(found, fn(*inputs), strict=True)):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6, err_msg=f"Result {k}")


def after_batch_norm(x):
    y = F.batch_norm(x.expand(2, 2, 3).contiguous().mT, None, None, training=True)
    y.flatten(1)[:, 0] = 5
    return y


def after_a_power(x):
    y = 2 ** x.t()
    y.flatten()[0] = 0
    return y


def after_floor_division(x):
    y = (x.t() // torch.full((3, 2), 2.0)).sin()
    y.contiguous().add_(100)
    return y


def by_strides(x):
    return (2 ** x.t()).as_strided((2,), (1,))


def foreach(x):
    y = x.clone()
    torch._foreach_mul_([y, y[0]], 2)
    torch._foreach_add_([y[0], y[1]], [y[1], y[0]])
    return y


def unsafe_chunk(x):
    y = x.clone()
    y.unsafe_chunk(2)[0].mul_(2)
    return y


def swap(x):
    y, z = x.clone(), x * 2
    torch.utils.swap_tensors(y, z)
    return y - 3 * z


def out_into_an_empty_view(x):
    y = x.clone()
    torch.add(x[0], 10, out=y[0, :0])
    return y


def test_writes_that_depend_on_strides():
    cases = after_batch_norm, after_a_power, after_floor_division, by_strides
    assert_like_torch(lambda x: [case(x) for case in cases], X)


def test_aliases_that_no_schema_shows():
    cases = foreach, unsafe_chunk, out_into_an_empty_view
    assert_fused_like_torch(lambda x: [case(x) for case in cases], X)


def test_swapped_tensors_are_followed_or_refused():
    for _ in range(2):  # torch refuses to swap the result of a fake kernel that it has not cached.
        try:
            assert_like_torch(lambda x: [swap(x)], X)
        except Untraceable as refusal:
            assert "Cannot swap" in refusal.reason


def test_a_kernel_that_is_too_large_to_run_for_its_strides_is_refused(monkeypatch):
    monkeypatch.setattr(layouts, "_MAX_BYTES", 8)
    with pytest.raises(Untraceable, match="may be a view or a copy") as caught:
        capture(lambda x: [after_a_power(x)], [X])
    assert caught.value.line == after_a_power.__code__.co_firstlineno + 2


@torch.library.custom_op("fusion_tests::double_then_add", mutates_args=["a"])
def double_then_add(a: torch.Tensor, b: torch.Tensor) -> None:
    a.mul_(2).add_(b)


def test_a_custom_operator_may_not_write_to_another_of_its_operands():
    with pytest.raises(Untraceable, match="another of its operands shares"):
        capture(lambda x: [double_then_add(x, x[:]), x][1:], [X])


# Random programs. A step gets a tensor `a`, and `b`, which is a copy of some tensor in the shape of
# `a`. Its result, if it has one, joins the tensors. All values stay whole numbers, and so exact.
VIEWS = """
    a.mT; a.transpose(0, -1); a.movedim(0, -1); a[0]; a[..., -1]; a[1:]; a[..., ::2]; a[None]
    a.squeeze(); a.diagonal(0, 0, -1); a.unfold(-1, 1, 2); a.unbind(-1)[0]; a.chunk(2)[-1]
    a.unsafe_chunk(2, -1)[0]; a.narrow(-1, 1, 1); a.detach(); a.data; a.unflatten(-1, (1, -1))
    a.expand(1, *a.shape); a.as_strided((2,), (1,)); a.real"""
VIEWS_OR_COPIES = """
    a.flatten(); a.flatten(1); a.reshape(-1, 2); a.contiguous(); a.ravel()
    a.reshape(a.shape[::-1]); a.mT.contiguous(); a.mT.reshape(-1); a.float(); a.double()
    a.long(); a.to(torch.int16); a[None].contiguous(memory_format=torch.channels_last)
    a.to(memory_format=torch.contiguous_format); a.type_as(b); +a; a.conj(); F.dropout(a, 0.0)"""
COPIES = """
    a + b; b - a; a * 2; 2 ** a.clamp(0, 3); a // 2; a // b.abs().add(1); a % 3; a.clone(); -a
    a > b; torch.where(a > 2, a, b); a.maximum(b); a.flip(0); a.roll(1, -1); a.cumsum(-1)
    a.sum(0); a.sort(0).values; a.tril(); torch.cat([a, b], -1); torch.stack([a, b])
    a.repeat(1, 1, 2); torch.ones_like(a); a[[0, 0]]; a[:, [0]]
    a.index_select(0, torch.tensor([0])); a.masked_fill(b > 3, 1); F.pad(a, (1, 0)); F.relu(a)
    F.hardtanh(a, 0, 4); F.max_pool1d(a, 1); a.amax(-1, keepdim=True)
    a.clamp(-2, 2) @ b.clamp(-2, 2).mT; a.copysign(b + 0.5); a.lerp(b, 1.0)
    a.addcmul(b, b.sign()); F.interpolate(a[None], scale_factor=2)
    torch.slice_scatter(a, b[:1], 0, 0, 1); a.diag_embed()"""
WRITES = """
    a.add_(1); a.mul_(-1); a.sub_(b); a.copy_(b); a.zero_(); a.fill_(7); a.clamp_(1, 4); a.neg_()
    a.__setitem__(0, 9); a.__setitem__((..., -1), b[..., 0]); a[None].__setitem__(b[None] > 2, 5)
    a.tril_(); a.masked_fill_(b > 3, 2); a.index_fill_(0, torch.tensor([0]), 8); a.cumsum_(0)
    a.relu_(); torch.add(b, 3, out=a); torch._foreach_add_([a, a[0]], 1); a.unsqueeze_(0)
    a.transpose_(0, -1); a[None].__setitem__(b[None] > 2, b[None][b[None] > 2] + 1)
    a.fill_diagonal_(3); a.index_add_(0, torch.tensor([0]), b[:1])"""
STEPS = [
    [step.strip() for step in kind.replace("\n", ";").split(";") if step.strip()]
    for kind in (VIEWS, VIEWS_OR_COPIES, COPIES, WRITES)
]
INPUTS = torch.arange(24.0).reshape(2, 3, 4) % 7, torch.arange(12).reshape(4, 3) % 5


def take_step(tensors, step, i, j):
    a, other = tensors[i], tensors[j]
    b = other.flatten()[torch.arange(a.numel()) % other.numel()].view(a.shape)
    result = eval(step, {"torch": torch, "F": F, "a": a, "b": b})
    if isinstance(result, torch.Tensor) and result.numel():
        tensors.append(result)


def run(program, *inputs):
    tensors = [x.clone() for x in inputs]
    for step in program:
        take_step(tensors, *step)
    return tensors


def draw_program(seed):
    """Steps that torch accepts. Most work on the latest tensor, so that they form chains."""
    rng, program = random.Random(seed), []
    while len(program) < 12:
        count = len(run(program, *INPUTS))
        i = count - 1 if rng.random() < 0.7 else rng.randrange(count)
        step = rng.choice(rng.choice(STEPS)), i, rng.randrange(count)
        try:
            tensors = run([*program, step], *INPUTS)
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        if all(t.numel() <= 200 and t.double().abs().max() < 1000 for t in tensors):
            program.append(step)
    return program


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("TORCH2JAX_TEST_PROGRAMS", "12"))))
def test_a_random_program_of_views_and_writes(seed):
    program = draw_program(seed)
    print(*program, sep="\n")
    try:
        assert_fused_like_torch(lambda *inputs: run(program, *inputs), *INPUTS)
    except PerformanceWarning as refusal:
        assert "as_strided" in str(refusal)  # It can reach memory that belongs to no tensor.


def test_a_write_that_follows_strides_in_a_hand_written_backward():
    class Odd(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            y = 2 ** gradient.t()
            y.flatten()[0] = 0  # It is lost if `flatten` copies, which depends on the strides.
            return y.t()

    fn, x = lambda x: (Odd.apply(x) * x).sum(), torch.arange(1.0, 7.0).reshape(2, 3)
    actual = jax.grad(torch2jax(fn, fuse="strict"))(x.numpy())
    close(actual, torch.autograd.grad(fn(x.requires_grad_()), x))
