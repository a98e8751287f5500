"""A compact PyTorch LLaMA, and the readers for its checkpoints and tokenizers."""

from typing import TYPE_CHECKING, Any

from llama_impl.config import Config
from llama_impl.errors import InputError

if TYPE_CHECKING:
    from llama_impl.inference import LLaMA

__all__ = ["Config", "InputError", "LLaMA"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that reading a checkpoint does not cost an import of torch.
    if name == "LLaMA":
        from llama_impl.inference import LLaMA

        return LLaMA
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
