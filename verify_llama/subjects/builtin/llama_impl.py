"""`--impl llama_impl`, and its fast paths `:compiled`, `:triton`, `:int8`, `:compiled_int8` and `:triton_int8`."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from llama_impl import loading, model
from llama_impl.config import Config
from llama_impl.kernels import cpu
from llama_impl.quantization import int8 as int8_scheme
from llama_impl.runtime import build_decode_step
from llama_impl.runtime.decoder import Decoder
from llama_impl.sampling import compute_token_probabilities
from llama_impl.tokenizer import find_tokenizer, load_tokenizer
from verify_llama.contract.case import Case
from verify_llama.contract.limits import Limits
from verify_llama.contract.parts import Parts
from verify_llama.subjects.builtin.training import Step, build_step
from verify_llama.subjects.discovery import SubjectDefinition

# A compiled subject generates machine code for each model shape, so it runs only these probes, which all decode.
DECODING_PROBES = (
    "cache-from-one", "window-steps", "cache-pages", "rope-llama3", "padded-rope", "whole-production",
    "whole-options",
)  # fmt: skip
# Triton's interpreter takes about a second for each token, so it runs only these.
INTERPRETER_PROBES = (
    "norm-odd-steps", "ffn-odd-steps", "cache-from-one", "steps-one-group", "padded-rope", "whole-stretched",
)  # fmt: skip
COMPILE_TIMEOUT_SECONDS = 600
Forward = Callable[..., Tensor]


def load(case: Case) -> Forward:
    return _build_forward(case)


def compiled(case: Case) -> Forward:
    return _build_forward(case, compile=True)


def int8(case: Case) -> Forward:
    return _build_forward(case, quantize="int8")


def compiled_int8(case: Case) -> Forward:
    return _build_forward(case, compile=True, quantize="int8")


def triton(case: Case) -> Forward:
    return _build_forward(case, compile="triton")


def triton_int8(case: Case) -> Forward:
    return _build_forward(case, compile="triton", quantize="int8")


def _build_forward(case: Case, compile: bool | str = False, quantize: str | None = None) -> Forward:
    """The same code path as `LLaMA.generate`."""
    device = torch.device(case.device)
    transformer = loading.load_model(case.checkpoint, loading.resolve_dtype(case.dtype), device, quantize)
    step = build_decode_step(transformer, compile)
    decoder: Decoder

    def forward(tokens: np.ndarray, start_pos: int, padding: np.ndarray | None = None) -> Tensor:
        nonlocal decoder
        if start_pos == 0:
            padding_lengths = None if padding is None else torch.from_numpy(padding).to(device)
            decoder = Decoder(transformer, len(tokens), padding_lengths, step)
        decoder.truncate_cache(start_pos)
        return decoder(torch.from_numpy(tokens).to(device))

    return forward


@cache
def _build_weightless_modules() -> tuple[Any, Any]:
    """The model's own norm and FFN, built once. Each call assigns its weights as plain tensors."""
    with torch.random.fork_rng(devices=[]):
        norm_module, ffn = model.RMSNorm(1, 0.0), model.FeedForward(Config(2, 1, 1, 1, 1, 2, 1))
        ffn.gate_proj, ffn.up_proj, ffn.down_proj = (cpu.Linear(1, 1, bias=False) for _ in range(3))
    for module in (norm_module, ffn.gate_proj, ffn.up_proj, ffn.down_proj):
        del module.weight
    return norm_module, ffn


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    module = _build_weightless_modules()[0]
    vars(module).update(weight=weight, eps=eps)  # nn.Module's __setattr__ and __call__ would show in the benchmark
    return module.forward(x)


def rope(x: Tensor, positions: Tensor, config: Config) -> Tensor:
    return model.apply_rope(x, *model.rope_rotation(config, positions[None]))


def attention(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    slots = torch.arange(k.shape[2] - q.shape[2], k.shape[2], device=q.device)
    return model.attend(q, k, v, model.attention_mask(slots, k.shape[2], window, slots.new_zeros(1)))


def swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    module = _build_weightless_modules()[1]
    module.gate_proj.weight, module.up_proj.weight, module.down_proj.weight = gate, up, down
    return module(x)


def train(case: Case) -> Step:
    """The model has no position ids, so each packed document is its own forward call."""
    transformer = loading.load_model(case.checkpoint, loading.resolve_dtype(case.dtype), torch.device(case.device))

    def compute_loss(tokens: Tensor, labels: Tensor, position_ids: Tensor) -> Tensor:
        if position_ids[:, 1:].all():
            logits = transformer(tokens)
        else:
            documents = tokens.flatten().tensor_split((position_ids.flatten() == 0).nonzero()[1:, 0].tolist())
            logits = torch.cat([transformer(document[None])[0] for document in documents]).unflatten(0, tokens.shape)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())

    return build_step(transformer, compute_loss, {name: name.removeprefix("model.") for name in case.checkpoint.shapes})


def tokenizer(directory: Path) -> Callable[[str], Any]:
    file = find_tokenizer(directory)
    assert file is not None
    return load_tokenizer(file).encode


def dequantize_int8(name: str, weight: Tensor) -> Tensor:
    values, scales = int8_scheme.quantize_weight(weight)
    return values * scales.float()[:, None]


def _build_int8_parts(load: Callable[[Case], Forward]) -> Parts:
    return Parts(padded=load, quantize=dequantize_int8)


PARTS = Parts(
    norm, rope, attention, swiglu, padded=load, tokenizer=tokenizer, sampler=compute_token_probabilities, train=train
)
_INT8, _COMPILED = Limits(weight_bits=8), (DECODING_PROBES, COMPILE_TIMEOUT_SECONDS)
_TRITON = (INTERPRETER_PROBES if os.environ.get("TRITON_INTERPRET") == "1" else (), COMPILE_TIMEOUT_SECONDS)
SUBJECTS = {
    "load": SubjectDefinition(load, Limits(rollback=True), PARTS),
    "int8": SubjectDefinition(int8, _INT8, _build_int8_parts(int8)),
    "compiled": SubjectDefinition(compiled, Limits(rollback=True), Parts(padded=compiled), *_COMPILED),
    "compiled_int8": SubjectDefinition(compiled_int8, _INT8, _build_int8_parts(compiled_int8), *_COMPILED),
    # One token in each call, so that every probe runs through the kernels and none through eager prefill.
    "triton": SubjectDefinition(triton, Limits(max_chunk=1, rollback=True), Parts(padded=triton), *_TRITON),
    "triton_int8": SubjectDefinition(
        triton_int8, replace(_INT8, max_chunk=1), _build_int8_parts(triton_int8), *_TRITON
    ),
}
