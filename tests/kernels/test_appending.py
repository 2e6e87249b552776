"""The kernel that ends a decoding step, against the PyTorch that it stands for."""

import pytest
import torch

from lecture_code.kernels.parts.appending import append_tokens_
from tests.cards import CARDS
from tests.promises.test_other_cards import assert_compiles_and_fits

STEPS, VOCABULARY = 4, 5


def blank(batch, device):
    tokens, count = (
        torch.full((STEPS + 1, batch), 99, device=device),
        torch.zeros(1, dtype=torch.int64, device=device),
    )
    return tokens, count, tokens[0].clone(), torch.zeros(batch, dtype=torch.bool, device=device)


@pytest.mark.parametrize("batch", [1, 32, 71])
def test_it_keeps_each_token_and_which_sequences_have_ended(batch, device):
    tokens, count, latest, ended = state = blank(batch, device)
    is_end = torch.tensor([False, False, True, False, False, True], device=device)
    drawn = torch.randint(-1, VOCABULARY, (STEPS, batch), device=device)
    for done, chosen in enumerate(drawn, 1):
        append_tokens_(*state, chosen, is_end)
        assert (
            count.item() == done and torch.equal(tokens[:done], drawn[:done]) and (tokens[done:] == 99).all()
        )
        assert torch.equal(latest, chosen.clamp(min=0)) and torch.equal(ended, is_end[drawn[:done]].any(0))


@pytest.mark.parametrize("arch", CARDS)
def test_it_compiles(arch):
    chosen, is_end = torch.zeros(1, dtype=torch.int64), torch.zeros(2, dtype=torch.bool)
    assert_compiles_and_fits(lambda: append_tokens_(*blank(1, "cpu"), chosen, is_end), arch)
