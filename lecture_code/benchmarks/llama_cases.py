"""A step of fine-tuning a Llama through transformers and PEFT. The weights are random."""

import importlib
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from lecture_code import hardware
from lecture_code.benchmarks.steps import Batch, Borrower, StepCase, package_files

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES: dict[str, dict[str, Any]] = {
    name: dict(zip(_SIZES, sizes, strict=True), tie_word_embeddings=tied)
    for name, sizes, tied in [
        ("135M", (49152, 576, 1536, 30, 9, 3), True),  # SmolLM2's
        ("1B", (128256, 2048, 8192, 16, 32, 8), True),  # Llama 3.2's
        ("8B", (128256, 4096, 14336, 32, 32, 8), False),  # Llama 3's
    ]
}
# At the usual 0.02, so many wide layers of random weights amplify rounding until the baselines' gradients disagree.
SHAPES["8B"]["initializer_range"] = 0.0075  # A layer then has the gain that it has in the 135M model.
Shape = Mapping[str, Any]
LossOf = Callable[[Tensor], Tensor]

# The contenders of a case share their frozen weights, or five copies of the largest would not fit.
_BASES = weakref.WeakValueDictionary[str, nn.Module]()


def _empty_model(shape: Shape) -> Any:
    import transformers  # It takes seconds, and only these cases need it.
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    # Under its own name, SDPA gets a dense mask when it is compiled or captured, which slows every contender.
    transformers.AttentionInterface.register("sdpa_without_mask", sdpa_attention_forward)
    config = transformers.LlamaConfig(**shape, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="sdpa_without_mask", dtype=torch.bfloat16
    )


def adapted_model(shape: Shape) -> tuple[Any, int]:
    """With rank 16 on all seven layers, in bfloat16, which is quicker for PEFT. Also the bytes that it borrows."""
    import peft

    base: Any = _BASES.get(str(shape))
    borrowed = sum(weight.nbytes for weight in base.parameters()) if base else 0
    if base is None:
        torch.manual_seed(0)
        with hardware.device():
            base = _BASES[str(shape)] = _empty_model(shape)
    with torch.device("meta"):
        model = _empty_model(shape)
    model.load_state_dict(base.state_dict(), assign=True)
    model.model.rotary_emb = base.model.rotary_emb
    vars(model)["lender"] = base  # This keeps it alive, without making it a submodule.
    torch.manual_seed(1)
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # At 0, A would have no gradient to check.
            nn.init.normal_(parameter, std=0.01)
    return model.train(), borrowed


# ---- Ways to run it ----


def plain(model: Any) -> LossOf:
    return lambda ids: model(input_ids=ids, labels=ids).loss


def patched(model: Any) -> LossOf:
    from lecture_code.models import llama

    return plain(llama.patch(model))


def compiled(model: Any) -> LossOf:
    """Only the loss is returned, so the compiler need not make the logits in float32."""
    return torch.compile(plain(model), dynamic=False)


def with_liger(model: Any, **parts: bool) -> LossOf:
    """Liger also changes transformers' module, which the other contenders share. So that lasts only for a call."""
    apply = importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama
    names = vars(importlib.import_module("transformers.models.llama.modeling_llama"))
    with mock.patch.dict(names):
        apply(model=model.get_base_model(), **parts)
        rotary = names["apply_rotary_pos_emb"]

    def loss_of(ids: Tensor) -> Tensor:
        own, names["apply_rotary_pos_emb"] = names["apply_rotary_pos_emb"], rotary
        try:
            return plain(model)(ids)
        finally:
            names["apply_rotary_pos_emb"] = own

    return loss_of


def mixed(model: Any) -> LossOf:
    """Liger's loss, and each decoder layer compiled."""
    loss_of = with_liger(model, rope=False, rms_norm=False, swiglu=False)
    for layer in model.get_base_model().model.layers:
        layer.compile(dynamic=False)
    return loss_of


def fine_tuning(shape: Shape, prepare: Callable[[Any], LossOf], capture: bool = False) -> Borrower:
    model, borrowed = adapted_model(shape)
    loss_of, adapters = prepare(model), [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-5, fused=True, capturable=capture)

    def gradients(ids: Tensor) -> Tensor:
        optimizer.zero_grad()
        (loss := loss_of(ids)).backward()
        return loss.detach()

    def step(ids: Tensor) -> Tensor:
        loss = gradients(ids)
        optimizer.step()
        return loss

    def probe(ids: Tensor) -> Mapping[str, Tensor]:
        return {"loss": gradients(ids), "gradients": torch.cat([each.grad.flatten() for each in adapters])}

    return Borrower(step, probe, capture, borrowed)


def _draw_tokens(shape: Shape, batch: int, length: int) -> list[Batch]:
    torch.manual_seed(2)
    return [(torch.randint(shape["vocab_size"], (batch, length), device=hardware.device()),)]


def step_case(name: str, shape: Shape, batch: int, length: int, graphed: bool = False) -> StepCase:
    contender = partial(partial, fine_tuning, shape, capture=graphed)
    return StepCase(
        name=f"llama_{name.lower()}_{batch}x{length}" + ("_graphed" if graphed else ""),
        group="llama",
        title=f"Llama {name} with LoRA, a step of {batch}×{length}",
        draw=partial(_draw_tokens, shape, batch, length),
        peers={"eager": contender(plain), "torch.compile": contender(compiled)},
        # Liger's loss waits for the GPU, so it cannot be captured.
        rivals={} if graphed else {"Liger": contender(with_liger), "mix": contender(mixed)},
        ours=contender(patched),
        tolerance=0.1,
        sources=package_files("benchmarks/llama_cases.py", "models/llama/patching.py"),
        timer="graph" if graphed else "wall",
        dtype=torch.bfloat16,
    )


CASES = (
    step_case("1B", SHAPES["1B"], 4, 2048),
    step_case("1B", SHAPES["1B"], 1, 512),
    step_case("135M", SHAPES["135M"], 8, 1024),
    step_case("1B", SHAPES["1B"], 1, 512, graphed=True),
    step_case("135M", SHAPES["135M"], 8, 1024, graphed=True),
    step_case("8B", SHAPES["8B"], 2, 2048),
)
