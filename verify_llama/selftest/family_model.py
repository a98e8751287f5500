"""The mutation model with the features of LLaMA's relatives. It reads each family's own Hugging Face tensors."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from verify_llama.contract.case import Case
from verify_llama.selftest.model import Model

MIXTRAL_NAMES = {"block_sparse_moe": "mlp", ".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}


class FamilyModel(Model):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.config = case.config

    def load(self, case: Case) -> dict[str, Tensor]:
        weights = {}
        for name, tensor in super().load(case).items():
            for stored, canonical in MIXTRAL_NAMES.items():
                name = name.replace(stored, canonical)
            weights[name] = tensor
        return weights

    def project(self, x: Tensor, name: str) -> Tensor:
        if self.config.model_type != "phi3" or name in ("self_attn.o", "mlp.down"):
            return super().project(x, name)
        if name.startswith("mlp"):
            return super().project(x, "mlp.gate_up").chunk(2, -1)[name == "mlp.up"]
        return self.split_qkv(super().project(x, "self_attn.qkv"))["qkv".index(name[-1])]

    def split_qkv(self, fused: Tensor) -> tuple[Tensor, ...]:
        key_size = self.config.num_key_value_heads * self.config.head_dim
        return fused.split([fused.shape[-1] - 2 * key_size, key_size, key_size], -1)

    def get_embedding_scale(self) -> float:
        return self.config.hidden_size**0.5 if self.config.scale_embeddings else 1

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(tokens) * self.get_embedding_scale()

    def get_logit_cap(self) -> float | None:
        return self.config.final_logit_softcapping

    def run_head(self, x: Tensor) -> Tensor:
        return apply_cap(super().run_head(x), self.get_logit_cap())

    def get_norm_offset(self, name: str) -> float:
        return float(self.config.norm_unit_offset)

    def norm(self, x: Tensor, name: str) -> Tensor:
        return (self.normalize(x) * (self.weights[f"{name}.weight"].float() + self.get_norm_offset(name))).to(x.dtype)

    def apply_output_norm(self, x: Tensor, sublayer: str) -> Tensor:
        return self.norm(x, f"model.layers.{self.layer}.post_{sublayer}_layernorm")

    def run_layer(self, x: Tensor) -> Tensor:
        if not self.config.output_norms:
            return super().run_layer(x)
        x = x + self.apply_output_norm(self.attention(self.apply_attention_norm(x)), "attention")
        normed = self.norm(x, f"model.layers.{self.layer}.pre_feedforward_layernorm")
        return x + self.apply_output_norm(self.ffn(normed), "feedforward")

    def apply_activation(self, gate: Tensor) -> Tensor:
        return F.silu(gate) if self.config.hidden_activation == "silu" else F.gelu(gate, approximate="tanh")

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Weights and expert indices, each [tokens, num_experts_per_tok]."""
        weights, experts = logits.softmax(-1).topk(self.config.num_experts_per_tok)
        return weights / weights.sum(-1, keepdim=True) if self.config.norm_topk_prob else weights, experts

    def run_expert(self, x: Tensor, weights: Tensor, expert: int) -> Tensor:
        gate, up = (self.project(x, f"mlp.experts.{expert}.{branch}") for branch in ("gate", "up"))
        return self.project(self.apply_gate(gate, up), f"mlp.experts.{expert}.down") * weights

    def ffn(self, x: Tensor) -> Tensor:
        router = f"model.layers.{self.layer}.mlp.gate"
        if f"{router}.weight" not in self.weights:
            return super().ffn(x)
        rows = x.flatten(0, 1)
        weights, experts = self.route(self.linear(rows, router).float())
        output = torch.zeros_like(rows)
        for expert in experts.unique().tolist():
            indices, ranks = torch.where(experts == expert)
            update = self.run_expert(rows[indices], weights[indices, ranks, None].to(x.dtype), expert)
            output.index_add_(0, indices, update)
        return output.view_as(x)

    def is_sliding(self) -> bool:
        layer_types = self.config.layer_types
        return layer_types[self.layer] == "sliding_attention" if layer_types else bool(self.config.sliding_window)

    def get_window(self) -> int | None:
        return self.config.sliding_window if self.is_sliding() else None

    def get_theta(self) -> float:
        return (self.is_sliding() and self.config.rope_local_base_freq) or self.config.rope_theta

    def get_scaling(self) -> dict[str, Any]:
        return {"rope_type": None} if self.is_sliding() and self.config.rope_local_base_freq else super().get_scaling()

    def get_rotary_dim(self) -> int:
        return int(self.config.head_dim * self.config.partial_rotary_factor)

    def uses_long_factor(self) -> bool:
        return self.get_length() > self.get_scaling()["original_max_position_embeddings"]

    def get_exponent_divisor(self) -> int:
        return self.get_rotary_dim()

    def compute_inverse_frequencies(self) -> Tensor:
        if self.config.model_type != "phi3":
            return super().compute_inverse_frequencies()
        exponents = torch.arange(0, self.get_rotary_dim(), 2, device=self.device) / self.get_exponent_divisor()
        scaling, factors = self.get_scaling(), 1
        if scaling["rope_type"]:
            factors = scaling["long_factor" if self.uses_long_factor() else "short_factor"]
        return 1 / (torch.tensor(factors, device=self.device) * self.get_theta() ** exponents)

    def compute_attention_factor(self) -> float:
        scaling = self.get_scaling()
        if scaling["rope_type"] != "longrope":
            return super().compute_attention_factor()
        length = scaling["original_max_position_embeddings"]
        ratio = max(scaling.get("factor", self.config.max_position_embeddings / length), 1)
        return scaling.get("attention_factor", (1 + math.log(ratio, length)) ** 0.5)

    def rotate(self, x: Tensor) -> Tensor:
        size = self.get_rotary_dim()
        return torch.cat([super().rotate(x[..., :size]), x[..., size:]], -1)

    def normalize_heads(self, x: Tensor, part: str) -> Tensor:
        return self.norm(x, f"model.layers.{self.layer}.self_attn.{part}_norm") if self.config.qk_norm else x

    def rotate_qkv(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return super().rotate_qkv(self.normalize_heads(q, "q"), self.normalize_heads(k, "k"), v)

    def get_scale(self) -> float:
        return (self.config.query_pre_attn_scalar or self.config.head_dim) ** -0.5

    def get_score_cap(self) -> float | None:
        return self.config.attn_logit_softcapping

    def compute_scores(self, q: Tensor, k: Tensor) -> Tensor:
        return apply_cap(super().compute_scores(q, k), self.get_score_cap())


def apply_cap(x: Tensor, cap: float | None) -> Tensor:
    return (x / cap).tanh() * cap if cap else x
