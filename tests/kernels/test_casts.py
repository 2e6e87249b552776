"""Several tensors rounded in one launch, and the operands that cuBLAS gets."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lecture_code.kernels.parts.casts import cast_all
from lecture_code.kernels.parts.cublas import compact


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@settings(max_examples=6)
@given(rows=st.lists(st.integers(0, 700), min_size=3, max_size=3))
def test_each_tensor_is_rounded_as_torch_does(rows, dtype, device):
    tensors = [torch.randn(count, 129, device=device) for count in rows]
    tensors += [tensors[0].T, tensors[1][:, 5], torch._neg_view(tensors[2])]
    torch.testing.assert_close(cast_all(tensors, dtype), [x.to(dtype) for x in tensors], rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(3, 5), (5, 2**30), (2**30, 5)], ids=str)
@pytest.mark.parametrize("turned", [False, True])
def test_only_far_rows_are_copied(shape, turned):
    far = torch.empty_strided(shape, (1, 2**31) if turned else (2**31, 1), device="meta")
    assert compact(far).shape == shape and max(compact(far).stride()) == 5
    near = torch.empty(7, 10**6, device="meta")[:, :9]
    assert compact(near) is near
