"""Mutants of the output head."""

import torch

from verify_llama.selftest.model import Model as M
from verify_llama.selftest.mutants.base import build_mutant, patch_weights

# fmt: off
MUTANTS = [
    build_mutant("head-always-tied", "lm_head", "head-tied", run_head=lambda m, x: m.linear(x, "model.embed_tokens")),
    build_mutant("tied-head-never-loaded", "lm_head", None,
        load=patch_weights(lambda m, n, w:
            w[n].flip(0) * 0.02 if n == "lm_head.weight" and m.config.tie_word_embeddings else None)),
    build_mutant("logits-softcap-30", "lm_head", "logit-softcap",
        run_head=lambda m, x: 30 * torch.tanh(M.run_head(m, x).float() / 30)),
    build_mutant("logits-times-0.97", "lm_head", "logit-scale", run_head=lambda m, x: M.run_head(m, x).float() * 0.97),
    build_mutant("log-softmax-returned", "lm_head", "log-probabilities",
        run_head=lambda m, x: M.run_head(m, x).float().log_softmax(-1)),
    build_mutant("vocabulary-tail-dropped", "lm_head", None,
        run_head=lambda m, x:
            M.run_head(m, x) * (torch.arange(m.config.vocab_size, device=x.device) < m.config.vocab_size // 8 * 8)),
    build_mutant("logits-clamped-at-40", "lm_head", "logit-clamp",
        run_head=lambda m, x: M.run_head(m, x).clamp(-40, 40)),
    build_mutant("softmax-returned", "lm_head", "probabilities",
        run_head=lambda m, x: M.run_head(m, x).float().softmax(-1)),
]
# fmt: on
