"""Tiles of the kernels that only DLRM's scheduled step has."""

from torch import Tensor

from lecture_code.kernels.parts.tiling import card_of, dot_side


def recomputing_pays(x: Tensor, second: Tensor) -> bool:
    """Whether to leave a first layer's output unstored. The tiles are a Hopper card's, which the batch must fill.

    A program of the backward pass holds the gradients of all of the `second` layer's outputs.
    """
    card, (rows, inputs), (outputs, hidden) = card_of(x), x.shape, second.shape
    fits = card.is_hopper and x.itemsize == 2 and inputs <= 16 and outputs <= 256
    return fits and outputs % 16 == hidden % 16 == 0 and hidden >= 128 and rows >= 120 * card.sms


def two_layers_blocks(x: Tensor, second: Tensor, backward: bool) -> dict[str, int]:
    blocks = {"BLOCK_ROWS": 64, "BLOCK_IN": dot_side(x.shape[1]), "BLOCK_OUT": dot_side(len(second))}
    hidden, warps = (128, 8) if backward else (64, 4)
    return blocks | {"BLOCK_HIDDEN": hidden, "num_warps": warps, "num_stages": 3}
