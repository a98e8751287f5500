"""Mutants of the embedding."""

import math

from verify_llama.selftest.model import Model as M
from verify_llama.selftest.mutants.base import build_mutant

# fmt: off
MUTANTS = [
    build_mutant("embedding-times-sqrt-hidden", "embedding", "embedding-scale-hidden",
        embed=lambda m, t: M.embed(m, t) * math.sqrt(m.config.hidden_size)),
    build_mutant("ids-in-uint16", "embedding", "token-wrap", embed=lambda m, t: M.embed(m, t % 65536)),
    build_mutant("padding-id-zeroed", "embedding", "token-zeroed",
        embed=lambda m, t: M.embed(m, t) * (t != 0)[..., None]),
    build_mutant("last-id-clamped", "embedding", None,
        embed=lambda m, t: M.embed(m, t.clamp(max=m.config.vocab_size - 2))),
    build_mutant("embedding-times-3", "embedding", "embedding-scale", embed=lambda m, t: M.embed(m, t) * 3),
]
# fmt: on
