"""Continues a batch of prompts. On a GPU a step is one CUDA graph, and the host seldom waits for it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lecture_code.kernels.parts.appending import append_tokens_
from lecture_code.kernels.sample import check_sampling, seeded_sample
from lecture_code.kernels.support import FLOAT_DTYPES
from lecture_code.models.decoding.graphs import capture

FIRST_ROOM = 512  # Steps. The cache then doubles, and each size is captured once.
STEPS_BETWEEN_LOOKS = 16  # Whether all have ended is worth a wait for the GPU only so often.
LEAST_TO_CAPTURE = 3


class Decoder(Protocol):
    """A model with its cache. Its methods return logits, [batch, vocabulary]."""

    can_capture: bool

    def prefill(self, ids: Tensor, mask: Tensor, room: int) -> Tensor:
        """Read the prompts, which are padded on the left, and leave room for so many steps."""

    def reserve(self, steps: int) -> None:
        """Make room for so many steps in all. A graph that was captured before is then stale."""

    def step(self, tokens: Tensor) -> Tensor:
        """Read one more token of each sequence."""


class Sampling(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None
    generator: torch.Generator | None


class Ends(NamedTuple):
    tokens: Sequence[int]  # Any of these ends a sequence,
    filler: int  # which is then filled with this.


class _Progress:
    """All that changes from step to step, on the device."""

    def __init__(self, logits: Tensor, sampling: Sampling, ends: Ends, room: int) -> None:
        (batch, vocabulary), device, generator = logits.shape, logits.device, sampling.generator
        self.sampling, self.filler = sampling, ends.filler
        self.count = torch.zeros(1, dtype=torch.int64, device=device)
        self.seed = self.count
        if sampling.temperature:
            source = generator.device if generator else device
            self.seed = torch.randint(2**62, (1,), generator=generator, device=source).to(device)
        # `sample` gives -1 for logits that are no distribution. That is the last entry, and ends the sequence too.
        self.is_end = torch.zeros(vocabulary + 1, dtype=torch.bool, device=device)
        self.is_end[[-1, *(token for token in ends.tokens if 0 <= token < vocabulary)]] = True
        self.ended = torch.zeros(batch, dtype=torch.bool, device=device)
        self.latest, self.tokens = self.count.new_empty(batch), self.count.new_empty(room + 1, batch)

    def reserve(self, steps: int) -> None:
        more = self.tokens.new_empty(steps + 1 - len(self.tokens), len(self.latest))
        self.tokens = torch.cat([self.tokens, more])

    def choose(self, logits: Tensor) -> None:
        temperature, top_k, top_p, _ = self.sampling
        logits = logits if logits.dtype in FLOAT_DTYPES else logits.float()
        chosen = seeded_sample(
            logits, self.seed, self.count, temperature=temperature, top_k=top_k, top_p=top_p
        )
        append_tokens_(self.tokens, self.count, self.latest, self.ended, chosen, self.is_end)

    def result(self, count: int) -> Tensor:
        """A sequence that had ended ran on with the others. That part is filled here, or cut off."""
        tokens = self.tokens[:count].T
        ends = self.is_end[tokens]
        is_past = ends.cumsum(1) > ends
        if ((tokens < 0) & ~is_past).any():
            raise ValueError("the model's logits hold a NaN, or nothing but -inf, so no token can be drawn")
        return tokens.masked_fill(is_past, self.filler)[:, : count - int(is_past.all(0).sum())]


def check_request(max_new_tokens: int, sampling: Sampling) -> Sampling:
    if type(max_new_tokens) is not int or max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must be an integer from 0 up, got {max_new_tokens!r}")
    if not (sampling.generator is None or isinstance(sampling.generator, torch.Generator)):
        raise TypeError(
            f"generator must be a torch.Generator or None, got {type(sampling.generator).__name__}"
        )
    return Sampling(*check_sampling(*sampling[:3]), sampling.generator)


def decode(
    decoder: Decoder, ids: Tensor, mask: Tensor, max_new_tokens: int, sampling: Sampling, ends: Ends
) -> Tensor:
    """`ids`, followed by new tokens until every sequence has ended. `mask` is False at the padding."""
    if max_new_tokens == 0 or len(ids) == 0:
        return ids.long()
    steps, order = (
        max_new_tokens - 1,
        mask.byte().argsort(dim=1, stable=True),
    )  # The prompt gives the first token.
    order, room = order[:, -int(mask.sum(1).max()) :], min(steps, FIRST_ROOM)
    with torch.cuda.device(ids.device) if ids.is_cuda else contextlib.nullcontext():
        logits = decoder.prefill(ids.where(mask, 0).long().gather(1, order), mask.gather(1, order), room)
        progress = _Progress(logits, sampling, ends, room)
        progress.choose(logits)

        def step() -> None:
            progress.choose(decoder.step(progress.latest))

        graphed, done = decoder.can_capture and ids.is_cuda, 0
        run: Callable[[], None] = step
        while done < steps:
            if ends.tokens and done % (STEPS_BETWEEN_LOOKS if graphed else 1) == 0 and progress.ended.all():
                break
            if done == room:
                room, run = min(2 * room, steps), step
                decoder.reserve(room)
                progress.reserve(room)
            run()
            done += 1
            if graphed and run is step and room - done >= LEAST_TO_CAPTURE:
                run = capture(step, ids.device)
        return torch.cat([ids.long(), progress.result(done + 1)], dim=1)


def checked_mask(ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    if attention_mask is None:
        mask = torch.ones_like(ids, dtype=torch.bool)
    elif not isinstance(attention_mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, got {type(attention_mask).__name__}")
    elif attention_mask.shape != ids.shape:
        raise ValueError(
            f"attention_mask must have shape {list(ids.shape)} like ids, got {list(attention_mask.shape)}"
        )
    elif not ((mask := attention_mask.to(ids.device) == 1) | (attention_mask.to(ids.device) == 0)).all():
        raise ValueError("attention_mask must be 1 at each token and 0 at the padding, but has other values")
    if ids.shape[1] == 0 or not mask.any(1).all():
        raise ValueError(
            "each prompt must hold at least one token; to start from nothing, pass a text's first token"
        )
    return mask


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients meanwhile. Each module then gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
