"""A plain PyTorch LLaMA in small methods, which mutants and correct variants replace one at a time.

It shares nothing with llama_impl, the oracle or the fault catalog.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from verify_llama.contract.case import Case


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """16-bit products are slow on most CPUs, so there they are accumulated in float32 and rounded, as on a GPU."""
    if a.is_cpu and a.element_size() == 2:
        return matmul(a.float(), b.float(), None if bias is None else bias.float()).to(a.dtype)
    return a @ b if bias is None else F.linear(a, b.T, bias)


class Model:
    """The class is the adapter: `Model(case)` loads, and calling it is `forward`."""

    def __init__(self, case: Case) -> None:
        self.config: Any = type("Config", (), dict(case.config))
        self.dtype, self.device = getattr(torch, case.dtype), case.device
        self.weights = self.load(case)
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}
        self.layer, self.start_pos, self.token_count = -1, 0, 0

    def load(self, case: Case) -> dict[str, Tensor]:
        return case.weights("hf")

    def __call__(self, tokens: np.ndarray, start_pos: int) -> Tensor:
        self.start_pos, self.token_count = start_pos, tokens.shape[1]
        if start_pos == 0:
            self.reset()
        x = self.embed(torch.from_numpy(tokens).to(self.device))
        for index in self.get_layer_order():
            self.layer = index
            x = self.run_layer(x)
        self.layer = -1
        return self.run_head(self.norm(x, "model.norm"))

    def reset(self) -> None:
        self.cache = {}

    def get_layer_order(self) -> list[int]:
        return list(range(self.config.num_hidden_layers))

    def embed(self, tokens: Tensor) -> Tensor:
        return self.weights["model.embed_tokens.weight"][tokens]

    def run_head(self, x: Tensor) -> Tensor:
        return self.linear(x, "lm_head")

    def linear(self, x: Tensor, name: str) -> Tensor:
        return matmul(x, self.weights[f"{name}.weight"].T, self.weights.get(f"{name}.bias"))

    def project(self, x: Tensor, name: str) -> Tensor:
        return self.linear(x, f"model.layers.{self.layer}.{name}_proj")

    def apply_attention_norm(self, x: Tensor) -> Tensor:
        return self.norm(x, f"model.layers.{self.layer}.input_layernorm")

    def apply_ffn_norm(self, x: Tensor) -> Tensor:
        return self.norm(x, f"model.layers.{self.layer}.post_attention_layernorm")

    def run_layer(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.apply_attention_norm(x))
        return x + self.ffn(self.apply_ffn_norm(x))

    def get_eps(self) -> float:
        return self.config.rms_norm_eps

    def normalize(self, x: Tensor) -> Tensor:
        return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.get_eps())

    def norm(self, x: Tensor, name: str) -> Tensor:
        return self.normalize(x).to(x.dtype) * self.weights[f"{name}.weight"]

    def apply_activation(self, gate: Tensor) -> Tensor:
        return F.silu(gate)

    def apply_gate(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.apply_activation(gate) * up

    def ffn(self, x: Tensor) -> Tensor:
        return self.project(self.apply_gate(self.project(x, "mlp.gate"), self.project(x, "mlp.up")), "mlp.down")

    def get_theta(self) -> float:
        return self.config.rope_theta

    def get_scaling(self) -> dict[str, Any]:
        return self.config.rope_scaling or {"rope_type": None}

    def get_length(self) -> int:
        return self.start_pos + self.token_count

    def compute_inverse_frequencies(self) -> Tensor:
        head_dim, base, scaling = self.config.head_dim, self.get_theta(), self.get_scaling()
        if scaling["rope_type"] == "dynamic":
            length_ratio = max(self.get_length() / self.config.max_position_embeddings, 1)
            base *= (scaling["factor"] * (length_ratio - 1) + 1) ** (head_dim / (head_dim - 2))
        inverse = 1 / base ** (torch.arange(0, head_dim, 2, device=self.device).float() / head_dim)
        if scaling["rope_type"] in (None, "dynamic"):
            return inverse
        unscaled_fraction: Any = 0
        if scaling["rope_type"] == "llama3":
            rotation_count = scaling["original_max_position_embeddings"] * inverse / math.tau
            unscaled_fraction = (
                (rotation_count - scaling["low_freq_factor"])
                / (scaling["high_freq_factor"] - scaling["low_freq_factor"])
            ).clamp(0, 1)
        if scaling["rope_type"] == "yarn":
            low, high = (
                head_dim
                * math.log(scaling["original_max_position_embeddings"] / math.tau / scaling[beta])
                / math.log(base)
                / 2
                for beta in ("beta_fast", "beta_slow")
            )
            low, high = (math.floor(low), math.ceil(high)) if scaling["truncate"] else (low, high)
            low, high = max(low, 0), min(high, head_dim - 1)
            unscaled_fraction = 1 - (
                (torch.arange(head_dim // 2, device=self.device) - low) / (high - low or 0.001)
            ).clamp(0, 1)
        return inverse * unscaled_fraction + inverse / scaling["factor"] * (1 - unscaled_fraction)

    def compute_attention_factor(self) -> float:
        scaling = self.get_scaling()
        if scaling["rope_type"] != "yarn":
            return 1
        log = math.log(max(scaling["factor"], 1)) / 10
        numerator, denominator = (
            (scaling["mscale"], scaling["mscale_all_dim"])
            if "mscale" in scaling and "mscale_all_dim" in scaling
            else (1, 0)
        )
        return scaling.get("attention_factor", (1 + numerator * log) / (1 + denominator * log))

    def get_positions(self) -> Tensor:
        return torch.arange(self.start_pos, self.start_pos + self.token_count, device=self.device).float()

    def compute_angles(self) -> Tensor:
        return self.get_positions()[:, None] * self.compute_inverse_frequencies()

    def compute_cos_sin(self) -> tuple[Tensor, Tensor]:
        angles = self.compute_angles()
        return (angles.cos() * self.compute_attention_factor()).to(self.dtype), (
            angles.sin() * self.compute_attention_factor()
        ).to(self.dtype)

    def rotate(self, x: Tensor) -> Tensor:
        (cos, sin), (a, b) = self.compute_cos_sin(), x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)

    def rotate_qkv(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.rotate(q), self.rotate(k), v

    def update_cache(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.layer in self.cache:
            k, v = (torch.cat([old, new], 2) for old, new in zip(self.cache[self.layer], (k, v), strict=True))
        self.cache[self.layer] = k, v
        return k, v

    def repeat_kv(self, x: Tensor) -> Tensor:
        return x.repeat_interleave(self.config.num_attention_heads // x.shape[1], 1)

    def get_window(self) -> int | None:
        return self.config.sliding_window

    def build_mask(self, key_count: int) -> Tensor:
        """[token_count, key_count]; the new tokens are the last keys."""
        unmasked = torch.ones(self.token_count, key_count, dtype=torch.bool, device=self.device)
        causal, window = unmasked.tril_(key_count - self.token_count), self.get_window()
        return causal.triu_(key_count - self.token_count - window + 1) if window else causal

    def get_scale(self) -> float:
        return self.config.head_dim**-0.5

    def compute_scores(self, q: Tensor, k: Tensor) -> Tensor:
        return matmul(q, k.transpose(2, 3)).mul_(self.get_scale())

    def apply_mask(self, scores: Tensor) -> Tensor:
        return scores.masked_fill_(~self.build_mask(scores.shape[-1]), -math.inf)

    def softmax(self, scores: Tensor) -> Tensor:
        return scores.softmax(-1, dtype=torch.float32).to(self.dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return matmul(self.softmax(self.apply_mask(self.compute_scores(q, k))), v)

    def merge_heads(self, heads: Tensor) -> Tensor:
        return heads.transpose(1, 2).flatten(2)

    def attention(self, x: Tensor) -> Tensor:
        q, k, v = self.rotate_qkv(
            *(self.project(x, f"self_attn.{n}").unflatten(2, (-1, self.config.head_dim)).transpose(1, 2) for n in "qkv")
        )
        k, v = self.update_cache(k, v)
        return self.project(self.merge_heads(self.attend(q, self.repeat_kv(k), self.repeat_kv(v))), "self_attn.o")


def build_variant(name: str, only_layer: int | None = None, base: type[Model] = Model, **methods: Any) -> type[Model]:
    """`base` with `methods` replaced, in every layer or in `only_layer` (-1 is the last). LIMITS may be among them."""
    if unknown := sorted(methods.keys() - {*dir(base), "LIMITS"}):
        raise ValueError(f"variant {name!r} replaces {unknown}, but {base.__name__} has no such method")

    def confine_to_layer(method_name: str) -> Any:
        def call_method(self: Model, *arguments: Any) -> Any:
            target = self.config.num_hidden_layers - 1 if only_layer == -1 else only_layer
            return (methods[method_name] if self.layer == target else getattr(base, method_name))(self, *arguments)

        return call_method

    return type(name, (base,), methods if only_layer is None else {key: confine_to_layer(key) for key in methods})
