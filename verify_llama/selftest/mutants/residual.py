"""Mutants of the residual connections and the layer order."""

from verify_llama.selftest.model import Model as M
from verify_llama.selftest.mutants.base import build_mutant

# fmt: off
MUTANTS = [
    build_mutant("post-norm", "residual", "post-norm",
        run_layer=lambda m, x: m.apply_ffn_norm((h := m.apply_attention_norm(x + m.attention(x))) + m.ffn(h))),
    build_mutant("attention-residual-lost", "residual", "residual-lost",
        run_layer=lambda m, x: (h := m.attention(m.apply_attention_norm(x))) + m.ffn(m.apply_ffn_norm(h))),
    build_mutant("ffn-residual-lost", "residual", "residual-lost",
        run_layer=lambda m, x: m.ffn(m.apply_ffn_norm(x + m.attention(m.apply_attention_norm(x))))),
    build_mutant("parallel-blocks", "residual", "residual-parallel",
        run_layer=lambda m, x: x + m.attention(m.apply_attention_norm(x)) + m.ffn(m.apply_ffn_norm(x))),
    build_mutant("residual-after-norm", "residual", "residual-normed",
        run_layer=lambda m, x: (h := m.apply_ffn_norm((n := m.apply_attention_norm(x)) + m.attention(n))) + m.ffn(h)),
    build_mutant("last-layer-skipped", "residual", "layer-skipped", -1, run_layer=lambda m, x: x),
    build_mutant("layers-sorted-as-text", "residual", "layers-sorted-as-text",
        get_layer_order=lambda m: sorted(M.get_layer_order(m), key=str)),
    build_mutant("ffn-added-to-layer-input", "residual", "residual-stale",
        run_layer=lambda m, x: x + m.ffn(m.apply_ffn_norm(x + m.attention(m.apply_attention_norm(x))))),
    build_mutant("sublayer-outputs-halved", "residual", "residual-update-scale",
        attention=lambda m, x: M.attention(m, x) / 2, ffn=lambda m, x: M.ffn(m, x) / 2),
    build_mutant("residual-doubled", "residual", "residual-stream-scale",
        run_layer=lambda m, x: 2 * (h := 2 * x + m.attention(m.apply_attention_norm(x))) + m.ffn(m.apply_ffn_norm(h))),
]
# fmt: on
