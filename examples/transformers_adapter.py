"""transformers 5, loaded from `case.path`. Start here for any library that reads a Hugging Face directory."""

import torch
from transformers import AutoModelForCausalLM

from verify_llama import Limits

LIMITS = Limits(stateful_dynamic_rope=True)


def load(case):
    return build_forward(load_model(case))


def load_model(case):
    config = case.config
    if config.sliding_window and (config.attention_bias or config.mlp_bias):
        raise NotImplementedError("transformers has a window only in Mistral, and biases only in Llama")
    if config.hidden_size % config.num_attention_heads:
        raise NotImplementedError("transformers requires a hidden size that is a multiple of the head count")
    return AutoModelForCausalLM.from_pretrained(case.path, dtype=case.dtype).to(case.device)


def build_forward(model):
    cache = None

    def forward(tokens, start_pos):
        nonlocal cache
        input_ids = torch.from_numpy(tokens).to(model.device)
        output = model(input_ids, cache=cache if start_pos else None, use_cache=True)
        cache = output.cache
        return output.logits

    return forward
