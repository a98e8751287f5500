"""The probes of a whole model, most isolated first, so that the first failure points to the faulty component."""

from verify_llama.probes.probe import Role
from verify_llama.probes.registry import attention, cache, ffn, head, layers, norm, paths, rope, sizes

MODEL_PROBES = [
    *head.PREFILL,
    *norm.FINAL,
    *ffn.PREFILL,
    *paths.PROBES,
    *attention.UNROTATED,
    *norm.BEFORE_SUBLAYERS,
    *layers.RESIDUAL,
    *rope.SHORT,
    *attention.LONG_UNROTATED,
    *rope.LONG,
    *attention.ROTATED,
    *cache.DECODE,
    *sizes.CALL_SHAPES,
    *sizes.LONG_CONTEXT,
    *rope.SCALED,
    *rope.ROPE_PARAMETERS,
    *layers.EACH_LAYER,
    *cache.ENGINE_CALLS,
    *attention.PADDED,
    *layers.WHOLE_MODEL,
]
BASIC_PROBE_NAMES = tuple(spec.name for spec in MODEL_PROBES if spec.role == "basic")


def get_role(name: str) -> Role | None:
    """For a probe that is read from a file, which stores no role."""
    return next((spec.role for spec in MODEL_PROBES if spec.name == name), None)
