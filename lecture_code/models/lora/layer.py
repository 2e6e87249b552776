"""A linear layer with an adapter."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lecture_code.kernels.lora_linear import MAX_RANK, lora_linear, lora_linear_reference
from lecture_code.kernels.parts.dispatch import needs_grad
from lecture_code.kernels.parts.dropout import check_dropout
from lecture_code.kernels.support import FLOAT_DTYPES, check_number


class LoRALinear(nn.Module):
    """`base(x) + alpha / rank * dropout(x) Aᵀ Bᵀ`. B starts at 0, so it starts out as `base`.

    `base` is an `nn.Linear`, or transformers' `Conv1D`. This layer shares its weight, its bias and its hooks, and never
    changes or freezes them. A and B are kept in `dtype`, by default float32 as in PEFT, and are rounded to the
    weight's dtype for each call. `fused` may be changed at any time.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    merged_weight: Tensor | None
    transposed = False  # A Conv1D keeps its weight as [inputs, outputs], and so does its adapted layer.

    def __init__(
        self, base: Any, *, rank: int = 8, alpha: float = 8, dropout_p: float = 0.0,
        dtype: torch.dtype = torch.float32, fused: bool = True,
    ) -> None:  # fmt: skip
        super().__init__()
        _check_base(base)
        for name, found in ("base", base.weight.dtype), ("dtype", dtype):
            if found not in FLOAT_DTYPES:
                raise TypeError(f"{name} must be float32, float16 or bfloat16, got {found}")
        if type(rank) is not int or not 1 <= rank <= MAX_RANK:
            raise ValueError(f"rank must be an integer from 1 to {MAX_RANK}, got {rank!r}")
        if not math.isfinite(check_number("alpha", alpha)):
            raise ValueError(f"alpha must be finite, got {alpha}")
        self.transposed = _is_conv1d(base)
        self.out_features, self.in_features = self._as_linears(base.weight).shape
        self.rank, self.alpha, self.dropout_p, self.fused = (
            rank,
            float(alpha),
            check_dropout(dropout_p),
            fused,
        )
        self.weight, self.bias = base.weight, base.bias
        bound = max(self.in_features, 1) ** -0.5
        self.lora_a = nn.Parameter(
            self.weight.new_empty(rank, self.in_features, dtype=dtype).uniform_(-bound, bound)
        )
        self.lora_b = nn.Parameter(self.weight.new_zeros(self.out_features, rank, dtype=dtype))
        self.register_buffer("merged_weight", None, persistent=False)
        self.register_load_state_dict_post_hook(_merge_again)
        _share_hooks(self, base)
        self.train(base.training)
        _watch_saving()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _watch_saving()

    def _as_linears(self, weight: Tensor) -> Tensor:
        return weight.T if self.transposed else weight

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def merged(self) -> bool:
        return self.merged_weight is not None

    def forward(self, x: Tensor) -> Tensor:
        if self.merged_weight is not None:
            return F.linear(x, self.inference_weight(), self.bias)
        lora_a: Tensor = self.lora_a
        lora_b: Tensor = self.lora_b
        # The kernels round float32 as they load it, which spares two launches each way.
        if lora_a.dtype != torch.float32 and not torch.is_autocast_enabled(x.device.type):
            lora_a, lora_b = lora_a.to(self.weight.dtype), lora_b.to(self.weight.dtype)
        return (lora_linear if self.fused else lora_linear_reference)(
            x, self._as_linears(self.weight), self.bias, lora_a, lora_b,
            scale=self.scale, dropout_p=self.dropout_p if self.training else 0.0,
        )  # fmt: skip

    def inference_weight(self) -> Tensor:
        """The merged weight, [outputs, inputs]. A backward pass that wants to train this layer through it raises."""
        assert self.merged_weight is not None
        weight, sources = self._as_linears(self.merged_weight), (self.weight, self.lora_a, self.lora_b)
        return _Untrainable.apply(weight, *sources) if needs_grad(*sources) else weight

    @torch.no_grad()
    def adapted_weight(self) -> Tensor:
        """`W + scale * B A`, rounded once, and laid out as `weight` is."""
        left, right = (self.lora_a.T, self.lora_b.T) if self.transposed else (self.lora_b, self.lora_a)
        with torch.autocast(self.weight.device.type, enabled=False):
            total = torch.addmm(self.weight.float(), left.float(), right.float(), alpha=self.scale)
        return total.to(self.weight.dtype)

    def merge(self) -> None:
        """From now on run one plain matmul, for inference. It takes a second weight, so that no bit of W is lost."""
        self.merged_weight = self.adapted_weight()

    def unmerge(self) -> None:
        self.merged_weight = None

    def without_adapter(self, merge: bool = False) -> nn.Module:
        """A layer of the base's kind, with the adapter's effect if `merge`."""
        plain: Any
        with torch.device("meta"):
            if self.transposed:
                from transformers.pytorch_utils import Conv1D

                plain = Conv1D(self.out_features, self.in_features)
            else:
                plain = nn.Linear(self.in_features, self.out_features)
        plain.weight = nn.Parameter(self.adapted_weight(), requires_grad=False) if merge else self.weight
        plain.bias, plain.holds_adapter = self.bias, merge
        _share_hooks(plain, self)
        return plain.train(self.training)

    def extra_repr(self) -> str:
        shape = f"{self.in_features} -> {self.out_features}"
        return f"{shape}, rank={self.rank}, alpha={self.alpha:g}, merged={self.merged}"


def _merge_again(layer: LoRALinear, _keys: object) -> None:
    if layer.merged:
        layer.merge()


def _is_conv1d(layer: nn.Module) -> bool:
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _check_base(base: Any) -> None:
    if type(base).__module__.startswith("peft."):
        raise TypeError(
            "it has an adapter of PEFT's already; start from the base model, and call load_adapters"
        )
    # A subclass may compute something else, or be passed by: nn.MultiheadAttention never calls its out_proj.
    if not (type(base) is nn.Linear or _is_conv1d(base)):
        raise TypeError(f"base must be a plain nn.Linear or Conv1D, got {type(base).__name__}")
    tensors = dict(base.named_parameters()) | dict(base.named_buffers())
    left_behind = [
        name for name in (*tensors, *dict(base.named_children())) if name not in ("weight", "bias")
    ]
    left_behind += [
        name for name, value in vars(base).items() if name == "forward" or ("state_dict" in name and value)
    ]
    if left_behind or type(base.weight) is not nn.Parameter:
        extra = f"its own {left_behind[0]}" if left_behind else f"a {type(base.weight).__name__} for a weight"
        raise TypeError(f"base must be a plain nn.Linear or Conv1D, but it has {extra}")


def _share_hooks(layer: nn.Module, source: nn.Module) -> None:
    """The very tables, and not copies, so that a hook's handle can still remove it."""
    vars(layer).update({k: v for k, v in vars(source).items() if "_hook" in k and "state_dict" not in k})


def _watch_saving() -> None:
    from lecture_code.models.lora.whole_models import extend_save_pretrained  # It imports this file.

    extend_save_pretrained()


@torch.library.custom_op("lecture_code::train_merged_layer", mutates_args=())
def _refuse_to_train(grad: Tensor, like: Tensor) -> Tensor:
    """An operator, so that `torch.compile` leaves the error for the backward pass."""
    raise RuntimeError(
        "a merged layer cannot be trained: call lora.unmerge_adapters(model) first. "
        "For the gradients of inputs alone, call model.requires_grad_(False)"
    )


_refuse_to_train.register_fake(lambda _, like: torch.empty_like(like))


class _Untrainable(torch.autograd.Function):
    """Ties the merged weight to what it was made from, which would otherwise get no gradient, and no error."""

    @staticmethod
    def forward(ctx: Any, merged: Tensor, *sources: Tensor) -> Tensor:
        ctx.save_for_backward(*sources)
        return merged.view_as(merged)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(_refuse_to_train(grad, source) for source in ctx.saved_tensors)
