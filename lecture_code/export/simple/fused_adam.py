"""m = beta1 m + (1 - beta1) g;  v = beta2 v + (1 - beta2) g²;  param -= lr m̂ / (sqrt(v̂) + eps)

m̂ and v̂ are m / (1 - beta1^step) and v / (1 - beta2^step). One launch updates up to 4,096 float32 tensors: they are
cut into chunks, and each program looks its chunk up in a table of addresses. It takes no `grad_scale` or
`copies`.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lecture_code.export.simple.parts.checks import (
    expect_between,
    expect_floats,
    expect_one_of,
    expect_shape,
)


@triton.jit
def adam_kernel(
    table_ptr: tl.tensor, factors_ptr: tl.tensor, tensors: tl.tensor, rate1: tl.tensor, rate2: tl.tensor,
    eps: tl.tensor, decay: tl.tensor, shrink: tl.tensor, TENSORS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """A row of the table holds a tensor's first chunk, its size, and four addresses. A rate is 1 - beta."""
    tensor = tl.arange(0, TENSORS)
    first_chunks = tl.load(table_ptr + 6 * tensor, tensor < tensors, other=2**40)
    mine = tl.max(tl.where(first_chunks <= tl.program_id(0), tensor, 0))
    row_ptr = table_ptr + 6 * mine
    step_size, correction = tl.load(factors_ptr + 2 * mine), tl.load(factors_ptr + 2 * mine + 1)

    at = (tl.program_id(0) - tl.load(row_ptr)) * CHUNK + tl.arange(0, CHUNK)
    mask = at < tl.load(row_ptr + 1)
    param_ptr = tl.load(row_ptr + 2).to(tl.pointer_type(tl.float32)) + at
    grad_ptr = tl.load(row_ptr + 3).to(tl.pointer_type(tl.float32)) + at
    m_ptr = tl.load(row_ptr + 4).to(tl.pointer_type(tl.float32)) + at
    v_ptr = tl.load(row_ptr + 5).to(tl.pointer_type(tl.float32)) + at

    param, m, v = tl.load(param_ptr, mask), tl.load(m_ptr, mask), tl.load(v_ptr, mask)
    grad = tl.load(grad_ptr, mask) + decay * param
    m += rate1 * (grad - m)
    v += rate2 * (grad * grad - v)
    tl.store(m_ptr, m, mask)
    tl.store(v_ptr, v, mask)
    tl.store(param_ptr, shrink * param - step_size * m / (tl.sqrt(v) / correction + eps), mask)


def expect_adam_lists(
    params: Sequence[Tensor], grads: Sequence[Tensor], exp_avgs: Sequence[Tensor], exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
) -> None:  # fmt: skip
    expect_between("the number of params", len(params), 1, 4096)
    lists = {
        "params": params,
        "grads": grads,
        "exp_avgs": exp_avgs,
        "exp_avg_sqs": exp_avg_sqs,
        "steps": steps,
    }
    for name, tensors in lists.items():
        expect_one_of(f"the number of {name}", len(tensors), len(params))
        for tensor, param in zip(tensors, params, strict=True):
            if not isinstance(tensor, Tensor) or not tensor.is_contiguous() or tensor.is_neg():
                raise ValueError(f"{name} must hold contiguous tensors, and no negated view")
            expect_floats(**{"params[0]": params[0], name: tensor.view(-1)})
            expect_one_of(f"the dtype of {name}", tensor.dtype, torch.float32)
            expect_shape(name, tensor, () if name == "steps" else param.shape)
    written = [*params, *exp_avgs, *exp_avg_sqs, *steps]
    if len({tensor.data_ptr() for tensor in written}) < len(written):
        raise ValueError("params, exp_avgs, exp_avg_sqs and steps must not hold a tensor twice")


@torch.compiler.disable  # torch.compile then runs it as it is.
@torch.no_grad()
def fused_adam_(
    params: Sequence[Tensor], grads: Sequence[Tensor], exp_avgs: Sequence[Tensor], exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor], *, lr: float | Tensor = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8, weight_decay: float = 0.0, decoupled_weight_decay: bool = False,
    grad_scale: Tensor | None = None, copies: Sequence[Tensor] | None = None,
) -> None:  # fmt: skip
    """One step, written over `params`, the moments and `steps`. With `decoupled_weight_decay` it is AdamW's."""
    expect_adam_lists(params, grads, exp_avgs, exp_avg_sqs, steps)
    for name, number in ("lr", lr), ("eps", eps), ("weight_decay", weight_decay):
        expect_between(name, number, 0.0, 1e30)
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"betas must be two numbers, got {betas!r}")
    beta1, beta2 = betas
    expect_between("betas[0]", beta1, 0.0, 1 - 1e-9)
    expect_between("betas[1]", beta2, 0.0, 1 - 1e-9)
    expect_one_of("grad_scale", grad_scale, None)
    expect_one_of("copies", copies, None)

    rows, factors, chunks = [], [], 0
    for *four, step in zip(params, grads, exp_avgs, exp_avg_sqs, steps, strict=True):
        count = step.add_(1).item()  # This waits for the GPU.
        factors.append([lr / (1 - beta1**count), (1 - beta2**count) ** 0.5])
        rows.append([chunks, four[0].numel(), *(tensor.data_ptr() for tensor in four)])
        chunks += triton.cdiv(four[0].numel(), 1024)
    decay, shrink = (0.0, 1.0 - lr * weight_decay) if decoupled_weight_decay else (float(weight_decay), 1.0)
    adam_kernel[(chunks,)](
        torch.tensor(rows, device=params[0].device), params[0].new_tensor(factors), len(rows),
        1.0 - beta1, 1.0 - beta2, float(eps), decay, shrink, TENSORS=triton.next_power_of_2(len(rows)), CHUNK=1024,
    )  # fmt: skip
    torch.autograd.graph.increment_version(
        [*params, *exp_avgs, *exp_avg_sqs]
    )  # Autograd cannot see a kernel write.
