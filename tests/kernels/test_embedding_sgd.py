"""The in-place update of the embedding tables."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lecture_code import kernels
from lecture_code.lab.accuracy import assert_as_accurate
from tests.cards import assume_card


def draw(samples, sizes, dim, dtype, device):
    ids = torch.randint(-(2**62), 2**62, (samples, len(sizes)), device=device)
    return (
        torch.randn(samples, dim, device=device).to(dtype),
        torch.randn(sum(sizes), dim, device=device),
        ids,
    )


def eager_step(dense, table, ids, sizes, grad_out):
    dense, table = dense.detach().requires_grad_(), table.detach().requires_grad_()
    kernels.embedding_interaction_reference(dense, table, ids, sizes, pad_to=16).backward(grad_out)
    return dense.grad, table.detach() - table.grad


def check_step(dense, table, ids, sizes, step=kernels.embedding_interaction_sgd_):
    out, vectors = kernels.embedding_interaction_forward(dense, table, ids, sizes, pad_to=16)
    grad_out = torch.randn_like(out)
    eager = eager_step(dense, table, ids, sizes, grad_out)
    exact = eager_step(dense.double(), table.double(), ids, sizes, grad_out.double())
    grad_dense = step(table, ids, sizes, vectors, grad_out, learning_rate=1)
    assert_as_accurate(grad_dense, eager[0], exact[0], "dense.grad")
    assert_as_accurate(table, eager[1], exact[1], "table")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("tables", "dim"), [(26, 16), (40, 35)])
def test_one_step_at_rate_1_with_colliding_ids(tables, dim, dtype, device, monkeypatch):
    """With a GPU's tiles, later programs run after earlier ones have changed their rows."""
    assume_card(monkeypatch)
    sizes = [(1, 2, 5, 1000)[table % 4] for table in range(tables)]
    check_step(*draw(23, sizes, dim, dtype, device), sizes)


@settings(max_examples=10)
@given(
    samples=st.integers(0, 9),
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=35),
    dim=st.integers(1, 40),
)
def test_any_shape(samples, sizes, dim, device):
    check_step(*draw(samples, sizes, dim, torch.bfloat16, device), sizes)


def test_a_huge_batchs_tiny_updates_are_not_rounded_away(device):
    """Each sample moves a weight of the small table by a fraction of an ulp."""
    sizes = [3, 20_000, 2]
    dense, table, ids = draw(4096, sizes, 4, torch.float32, device)
    table[20:-2] *= 1e-6  # A large table's weights are small.
    out, vectors = kernels.embedding_interaction_forward(dense, table, ids, sizes, pad_to=16)
    grad_out, before = torch.full_like(out, 1e-8), table.double()
    expected = eager_step(dense.double(), before, ids, sizes, grad_out.double())[1] - before
    kernels.embedding_interaction_sgd_(table, ids, sizes, vectors, grad_out, learning_rate=1)
    for move, exact in zip((table - before).split(sizes), expected.split(sizes), strict=True):
        assert (move - exact).norm() < 0.05 * exact.norm()


def test_a_strided_table_is_updated_where_it_lies(device):
    dense, table, ids = draw(9, [3, 4], 5, torch.bfloat16, device)
    memory = torch.zeros(5, 14, device=device)
    check_step(dense, memory.T[::2].copy_(table), ids, [3, 4])
    assert not memory[:, 1::2].any()


def test_the_most_extreme_ids_hash_as_in_eager(device):
    dense, table, _ = draw(4, [7], 3, torch.bfloat16, device)
    check_step(dense, table, torch.tensor([[2**63 - 1], [-(2**63)], [-1], [-2]], device=device), [7])


def test_under_torch_compile(device):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    step = torch.compile(kernels.embedding_interaction_sgd_, fullgraph=True, backend=backend)
    check_step(*draw(9, [3, 4], 5, torch.bfloat16, device), [3, 4], step)


def test_a_sparse_gradient_equals_the_dense_one(device):
    dense, table, ids = draw(9, [3, 40], 5, torch.float32, device)
    table.requires_grad_()
    full, sparse = (
        torch.autograd.grad(
            kernels.embedding_interaction(dense, table, ids, [3, 40], sparse_gradient=s).sum(), table
        )
        for s in (False, True)
    )
    assert sparse[0].is_sparse
    torch.testing.assert_close(sparse[0].to_dense(), full[0])


def test_bad_input_is_named_and_leaves_the_table_alone(device):
    dense, table, ids = draw(9, [3, 4], 5, torch.float32, device)
    out, vectors = kernels.embedding_interaction_forward(dense, table, ids, [3, 4])
    good = {"table": table, "ids": ids, "cardinalities": [3, 4], "vectors": vectors, "grad_out": out}
    before = table.clone()
    for name, bad in [
        ("table", table.half()),
        ("table", table[:1].expand_as(table)),
        ("table", table[1:]),
        ("ids", ids[1:]),
        ("vectors", vectors[:, 1:]),
        ("grad_out", out[:, 1:]),
        ("grad_out", out.half()),
        ("learning_rate", "fast"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"{name} must"):
            kernels.embedding_interaction_sgd_(**good | {"learning_rate": 1} | {name: bad})
    assert torch.equal(table, before)
