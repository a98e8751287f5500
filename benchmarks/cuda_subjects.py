"""Correct subjects for check_cuda.sh. As a script, it writes the benchmark's configs into a directory."""

import json
import sys
from pathlib import Path

from torch.nn.attention import SDPBackend, sdpa_kernel

import verify_llama
from verify_llama.subjects.builtin.transformers import load

LIMITS = verify_llama.Limits(stateful_dynamic_rope=True)


def load_with_cudnn(case):
    """cuDNN attention, for every call that it supports."""
    forward = load(case)

    def forward_with_cudnn(tokens, start_pos):
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
            return forward(tokens, start_pos)

    return forward_with_cudnn


def load_with_liger(case):
    from liger_kernel.transformers import apply_liger_kernel_to_llama, apply_liger_kernel_to_mistral

    apply_liger_kernel_to_llama()
    apply_liger_kernel_to_mistral()
    return load(case)


if __name__ == "__main__":
    from cuda_targets import LLAMA_2_7B, LLAMA_3_2_1B

    from llama_impl.checkpoint.hugging_face_config import build_hf_config

    for name, config in (("7b", LLAMA_2_7B), ("1b", LLAMA_3_2_1B)):
        Path(sys.argv[1], f"{name}.json").write_text(json.dumps(build_hf_config(config)))
