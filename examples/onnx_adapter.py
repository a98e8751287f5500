"""A transformers model, exported to ONNX with its KV cache and run in ONNX Runtime. `--config` exports it once.

verify-llama check --impl examples/onnx_adapter.py --config HuggingFaceTB/SmolLM2-135M
"""

import tempfile

import numpy as np
import onnxruntime
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import verify_llama

# Tracing would freeze the frequencies of dynamic scaling, and the mask below has no window.
LIMITS = verify_llama.Limits(unsupported=["dynamic", "window"], rollback=True)


class CachedModel(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, positions, mask, past):
        cache = DynamicCache()
        for layer in range(self.model.config.num_hidden_layers):
            cache.update(past[layer, 0], past[layer, 1], layer)
        logits = self.model(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])


def build_inputs(tokens, past):
    keys = np.arange(past.shape[-2] + tokens.shape[1])
    positions = keys[past.shape[-2] :]
    mask = np.where(keys <= positions[:, None], np.float32(0), np.finfo(np.float32).min)
    return {"tokens": tokens, "positions": positions[None], "mask": mask[None, None], "past": past}


def load(case):
    config = case.config

    def create_cache(batch_size, length):
        shape = config.num_hidden_layers, 2, batch_size, config.num_key_value_heads, length, config.head_dim
        return np.zeros(shape, np.float32)

    model = AutoModelForCausalLM.from_pretrained(case.path, dtype=torch.float32, attn_implementation="eager")
    example = build_inputs(np.zeros((2, 3), np.int64), create_cache(2, 5))
    axes = {"tokens": [0, 1], "positions": [1], "mask": [2, 3], "past": [2, 4]}
    axes = {name: {axis: f"{name}_{axis}" for axis in indices} for name, indices in axes.items()}
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/model.onnx"
        inputs = tuple(map(torch.from_numpy, example.values()))
        torch.onnx.export(CachedModel(model).eval(), inputs, path, input_names=[*axes], dynamic_axes=axes, dynamo=False)
        session, past = onnxruntime.InferenceSession(path), None

    def forward(tokens, start_pos):
        nonlocal past
        past = past[..., :start_pos, :] if start_pos else create_cache(len(tokens), 0)
        logits, past = session.run(None, build_inputs(tokens, past))
        return logits

    return forward
