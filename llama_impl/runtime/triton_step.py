"""The CUDA decode step: five Triton launches for each layer, replayed as one CUDA graph."""

import copy
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from llama_impl.errors import InputError
from llama_impl.kernels.triton import Matrix, Norm, StepState, attend_to_cache, project_rows, rms_norm
from llama_impl.model import KVCache, RMSNorm, Transformer, rope_rotation
from llama_impl.runtime.cuda_graph import GraphRecorder
from llama_impl.runtime.decoder import BoundStep

MAX_HEAD_DIM = 512  # the attention kernel's smallest tiles must fit in shared memory


class TritonLayer:
    """One layer's weights in the form that the kernels read. They share storage with the eager modules."""

    def __init__(self, layer: Any, window: int | None) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.attention_norm, self.ffn_norm = _get_norm(layer.input_layernorm), _get_norm(layer.post_attention_layernorm)
        self.qkv = _fuse_projections(attention.q_proj, attention.k_proj, attention.v_proj)
        self.gate_up = _fuse_projections(mlp.gate_proj, mlp.up_proj)
        self.output, self.down = _get_matrix(attention.o_proj), _get_matrix(mlp.down_proj)
        self.qk_norms = (_get_norm(attention.q_norm), _get_norm(attention.k_norm)) if attention.qk_norm else None
        self.window = window

    def __call__(self, x: Tensor, cache: KVCache, state: StepState) -> Tensor:
        qkv = project_rows(x, self.qkv, self.attention_norm)
        x = project_rows(attend_to_cache(qkv, *cache, state, self.window, self.qk_norms), self.output, residual=x)
        return project_rows(project_rows(x, self.gate_up, self.ffn_norm, swiglu=True), self.down, residual=x)


class TritonStep:
    """The position is read on the device, so one graph serves every position and reads only the keys in use."""

    def __init__(self, model: Transformer) -> None:
        config, weight = model.config, model.norm.weight
        if triton.knobs.runtime.interpret:
            if weight.dtype == torch.bfloat16:
                raise InputError("Triton's interpreter does not support bfloat16; use float32 or float16")
        elif not weight.is_cuda:
            raise InputError(f"the Triton step requires a CUDA device or TRITON_INTERPRET=1, got {weight.device.type}")
        if config.head_dim > MAX_HEAD_DIM:
            raise InputError(f"the Triton step supports head_dim <= {MAX_HEAD_DIM}, got {config.head_dim}")
        self._model = model
        self._layers = [TritonLayer(layer, window) for layer, window in zip(model.layers, model.windows, strict=True)]
        self._prefill_model = _copy_with_fused_norms(model)
        self._recorder = None if triton.knobs.runtime.interpret else GraphRecorder(weight.device)

    def bind(self, cache: list[KVCache], padding: Tensor | None) -> BoundStep:
        model, (batch_size, kv_head_count, capacity, _) = self._model, cache[0].keys.shape
        zeros = partial(torch.zeros, dtype=torch.int64, device=cache[0].keys.device)
        # Each position is a batch row of its own, so dynamic scaling sees the length that it has in that step.
        cos, sin = rope_rotation(model.config, torch.arange(capacity, device=cache[0].keys.device)[:, None])
        counters = zeros(batch_size * kv_head_count, dtype=torch.int32)
        state = StepState(zeros(1), zeros(batch_size) if padding is None else padding.clone(), cos, sin, counters)
        static_tokens = zeros(batch_size, 1)

        def compute_logits() -> Tensor:
            x = model.embed_tokens(static_tokens)[:, 0]
            for layer, layer_cache in zip(self._layers, cache, strict=True):
                x = layer(x, layer_cache, state)
            return project_rows(x, _get_matrix(model.lm_head), _get_norm(model.norm))[:, None]

        run_kernels = self._recorder.wrap_function(compute_logits, batch_size) if self._recorder else compute_logits

        def step(tokens: Tensor, start_pos: int, last_only: bool) -> Tensor:
            with torch.cuda.device_of(tokens):  # Triton launches on the current device
                if tokens.shape[1] > 1:
                    return self._prefill_model(tokens, start_pos, cache, padding, last_only)
                static_tokens.copy_(tokens)
                state.slot.fill_(start_pos)
                return run_kernels()

        return step


def _copy_with_fused_norms(model: Transformer) -> Transformer:
    """A model with the same weight tensors whose norms are one launch each. Prefill keeps torch's other kernels."""
    fused_model = copy.deepcopy(model, {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()})
    for module in fused_model.modules():
        if isinstance(module, RMSNorm):
            vars(module)["forward"] = partial(rms_norm, norm=_get_norm(module))
    return fused_model


def _get_norm(module: Any) -> Norm:
    return Norm(module.weight, module.eps)


def _get_matrix(module: Any) -> Matrix:
    return Matrix(module.weight, getattr(module, "weight_scale", None), module.bias)


def _fuse_projections(*modules: Any) -> Matrix:
    """Concatenate the rows of several projections. Each module keeps a view of its rows, so memory does not grow."""
    fused: list[Any] = []
    for tensors in zip(*map(_get_matrix, modules), strict=True):
        fused.append(None if tensors[0] is None else torch.cat([tensor.data for tensor in tensors]))
        if fused[-1] is not None:
            for tensor, view in zip(tensors, fused[-1].split([len(tensor) for tensor in tensors]), strict=True):
                tensor.data = view
    return Matrix(*fused)
