"""The course's kernels in transformers' Llama, Mistral, Qwen2 and Qwen3."""

from lecture_code.models.llama.patching import patch, unfused, unpatch

__all__ = ["patch", "unfused", "unpatch"]
