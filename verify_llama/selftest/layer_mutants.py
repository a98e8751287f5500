"""llama_impl with a fault in one layer, to measure the comparison of activations on a real checkpoint."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

from llama_impl import loading
from verify_llama.contract.case import Case


def _scale_norm_weight(layer: Any) -> None:
    layer.post_attention_layernorm.weight.mul_(1.05)


def _reverse_rope(layer: Any) -> None:
    def negate_sine(module: Any, inputs: Any) -> Any:
        x, position, cache = inputs
        return x, position._replace(rotation=(position.rotation[0], -position.rotation[1])), cache

    layer.self_attn.register_forward_pre_hook(negate_sine)


def _scale_scores(layer: Any) -> None:
    layer.self_attn.q_proj.weight.mul_(1.25)


def _replace_silu_with_gelu(layer: Any) -> None:
    mlp = layer.mlp
    mlp.forward = lambda x: mlp.down_proj(F.gelu(mlp.gate_proj(x)) * mlp.up_proj(x))


LAYER_MUTANTS = {
    "norm": _scale_norm_weight,
    "rope": _reverse_rope,
    "attention": _scale_scores,
    "ffn": _replace_silu_with_gelu,
}


def with_layer_fault(component: str, layer: int) -> Callable[[Case], Any]:
    def load(case: Case) -> Any:
        model = loading.load_model(case.checkpoint, loading.resolve_dtype(case.dtype), torch.device(case.device))
        LAYER_MUTANTS[component](model.layers[layer])
        return lambda tokens: model(torch.from_numpy(tokens).to(case.device))

    return load
