"""Attention's bookkeeping: which rows of which head a program works on, and where they lie.

A side of a Triton tensor is a power of two. So a tile of rows is a tuple of pieces that lie side by side: a head
dimension of 64 is one piece, and 80 is 64 + 16, which padding would make 128.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lecture_code.kernels.parts.dropout import as_dropout, dropout_gain
from lecture_code.kernels.parts.tiling.attention import AttentionTiling
from lecture_code.kernels.support import launch


class Heads(NamedTuple):
    """A [batch, heads, rows, head_dim] tensor as a kernel sees it. Any strides will do, so a view costs nothing.

    Triton vectorises a load if it knows the strides to be multiples of 16. In bytes, a row of 40 halves is one too.
    """

    ptr: Any
    batch_bytes: Any
    head_bytes: Any
    row_bytes: Any
    col_stride: Any
    group: Any  # How many of the queries' heads share each of these. It is compiled in.


def group_of(x: Tensor, heads: int) -> int:
    return heads // x.shape[1] if heads else 1


def as_heads(x: Tensor, heads: int) -> Heads:
    batch, head, row, col = x.stride()
    return Heads(
        x, batch * x.itemsize, head * x.itemsize, row * x.itemsize, col, tl.constexpr(group_of(x, heads))
    )


def empty_heads(like: Tensor) -> Tensor:
    """It lies in memory as [batch, rows, heads, head_dim], which is how the projections around attention want it."""
    heads, rows, head_dim = like.shape[1:]
    return like.new_empty_strided(like.shape, (rows * heads * head_dim, head_dim, heads * head_dim, 1))


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    seed: Tensor | None
    dropout_p: float
    causal: bool
    scale: float | None = None
    key_mask: Tensor | None = None
    window: int | None = None

    @property
    def is_masked(self) -> bool:
        return self.key_mask is not None or self.window is not None

    @property
    def masks(self) -> tuple[Tensor | None, int | None]:
        return None if self.key_mask is None else self.key_mask.contiguous(), self.window

    @property
    def group(self) -> int:
        return group_of(self.k, self.q.shape[1])

    @property
    def exp2_scale(self) -> float:
        """The hardware has only 2ˣ, and eˣ = 2^(x log₂e)."""
        return math.log2(math.e) * (self.scale or max(self.q.shape[3], 1) ** -0.5)


def launch_attention(kernel: Any, tiling: AttentionTiling, problem: Problem, *own: Any) -> None:
    """Every attention kernel takes arguments of its own, where a tensor of heads goes as `Heads`, and then these.

    It lists the sizes in `do_not_specialize`, or Triton would compile anew when one is 1 or a multiple of 16.
    """
    q, k, _, seed, dropout_p, causal, *_ = problem
    batch, heads, queries, head_dim = q.shape
    launch(
        kernel, batch * heads * tiling.blocks * tiling.splits if head_dim else 0,
        *(as_heads(x, heads) if isinstance(x, Tensor) and x.ndim == 4 else x for x in own),
        heads, tiling.together, queries, k.shape[2],
        problem.exp2_scale, as_dropout(seed, dropout_p), dropout_gain(dropout_p),
        CAUSAL=causal, HEAD_DIM=head_dim, BLOCK_M=tiling.block_m, BLOCK_N=tiling.block_n,
        FLOAT64=tiling.float64, **tiling.options,
    )  # fmt: skip


@triton.jit
def find_block(
    heads: tl.tensor, blocks: tl.tensor, together: tl.tensor, LAST_FIRST: tl.constexpr
) -> tl.tensor:
    """This program's head, as a number and as a place (batch, head, first row), and which of its blocks it takes.

    Under a causal mask the blocks' work differs. The longest start first, so that short ones fill the gaps at the end.
    Only so many heads run `together`, so that what their programs all read stays in the L2 cache.
    """
    group, turn = tl.program_id(0) // (together * blocks), tl.program_id(0) % (together * blocks)
    heads_left = tl.num_programs(0) // blocks - group * together
    members = tl.minimum(heads_left, together)  # The last group may be smaller.
    # Divided in 32 bits, the head's address would take registers in every thread, and the loop would spill.
    head, block = (group * together + turn % members).to(tl.int64), turn // members
    return head, (head // heads, head % heads, 0), blocks - 1 - block if LAST_FIRST else block


@triton.constexpr_function
def piece_widths(head_dim: int, bits: int) -> tuple[int, int]:
    """Powers of two that cover a head, and are at least the 16 that `tl.dot` wants. The second may be 0.

    float32 is padded: on the float64 tensor cores, Triton would compute the weights once for each piece.
    """
    whole = max(1 << (head_dim - 1).bit_length(), 16)
    rest = max(1 << (head_dim - whole // 2 - 1).bit_length(), 16)
    return (whole // 2, rest) if rest < whole // 2 and bits == 16 else (whole, 0)


@triton.jit
def piece_pointers(
    X: tl.tuple, place: tl.tuple, first: tl.tensor, length: tl.tensor,
    ROWS: tl.constexpr, LEFT: tl.constexpr, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    BYTES: tl.constexpr = X.ptr.dtype.element_ty.primitive_bitwidth // 8
    batch, head, top = place[0].to(tl.int64), place[1].to(tl.int64), tl.cast(place[2] + first, tl.int64)
    corner = X.ptr + batch * (X.batch_bytes // BYTES) + head // X.group * (X.head_bytes // BYTES)
    corner += top * (X.row_bytes // BYTES)
    row, col = tl.arange(0, ROWS)[:, None], tl.arange(LEFT, LEFT + WIDTH)[None, :]
    offsets = row.to(tl.int64) * (X.row_bytes // BYTES) + col.to(tl.int64) * X.col_stride
    return corner + offsets, (row < length - first) & (col < HEAD_DIM)


@triton.jit
def load_rows(
    X: tl.tuple, place: tl.tuple, first: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """ROWS rows of one head, from `first` on. What lies outside is 0, which adds nothing to a product."""
    WIDTHS: tl.constexpr = piece_widths(HEAD_DIM, X.ptr.dtype.element_ty.primitive_bitwidth)
    pointers, inside = piece_pointers(X, place, first, length, ROWS, 0, WIDTHS[0], HEAD_DIM)
    tile = (tl.load(pointers, inside, other=0.0),)
    if WIDTHS[1] > 0:
        pointers, inside = piece_pointers(X, place, first, length, ROWS, WIDTHS[0], WIDTHS[1], HEAD_DIM)
        tile += (tl.load(pointers, inside, other=0.0),)  # type: ignore[assignment]
    return tile


@triton.jit
def store_rows(
    X: tl.tuple, place: tl.tuple, first: tl.tensor, length: tl.tensor, tile: tl.tuple, HEAD_DIM: tl.constexpr
) -> None:
    for i in tl.static_range(len(tile)):
        pointers, inside = piece_pointers(
            X, place, first, length, tile[i].shape[0], i * tile[0].shape[1], tile[i].shape[1], HEAD_DIM
        )
        tl.store(pointers, tile[i], inside)
