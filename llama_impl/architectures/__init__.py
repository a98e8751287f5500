"""The supported model families: one Architecture record each."""

from llama_impl.architectures.base import Architecture
from llama_impl.architectures.gemma import GEMMA2, GEMMA3_TEXT
from llama_impl.architectures.llama import LLAMA, MISTRAL, MIXTRAL
from llama_impl.architectures.phi3 import PHI3
from llama_impl.architectures.qwen import QWEN2, QWEN3, QWEN3_MOE
from llama_impl.config import Config

ARCHITECTURES = {
    architecture.model_type: architecture
    for architecture in (LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE, PHI3, GEMMA2, GEMMA3_TEXT)
}


def get_architecture(config: Config) -> Architecture:
    return MISTRAL if config.model_type == "llama" and config.sliding_window else ARCHITECTURES[config.model_type]
