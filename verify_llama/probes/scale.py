"""Probes of ops on tensors of more than 2^31 elements, where a kernel's 32-bit offsets overflow."""

from dataclasses import replace

import numpy as np

from llama_impl.checkpoint import ArrayCheckpoint
from llama_impl.config import Config
from verify_llama.contract.ops import INT32_LIMIT, OP_SPECS, OpCall, TiledOpCall
from verify_llama.probes.configs import ALIGNED
from verify_llama.probes.ops import CallGenerator, OpProbeSpec, sample_normal
from verify_llama.probes.spec import CACHE

# Neither is a power of two, so a wrapped offset reads other values. With heads of 128, the token count keeps batch
# times heads below CUDA's grid limit of 65,535.
TILE_BATCH, TOKEN_COUNT = 3, 272
CONFIG_SPEC = replace(ALIGNED, ffn=ALIGNED.heads * ALIGNED.head_dim)


def make_tiled_op_calls(op: str, min_element_count: int, query_count: int) -> CallGenerator:
    def build(config: Config, rng: np.random.Generator) -> tuple[ArrayCheckpoint, list[OpCall]]:
        spec = OP_SPECS[op]
        shapes = spec.get_shapes(config, TOKEN_COUNT)
        weights = {name: sample_normal(rng, *shapes[name], std=shapes[name][-1] ** -0.5) for name in spec.weight_names}
        tiles = [sample_normal(rng, TILE_BATCH, *shape[1:]) for name, shape in shapes.items() if name not in weights]
        tiles[0] = tiles[0][..., :query_count, :]
        inputs = tuple(np.concatenate([tile, tile]) for tile in tiles)
        return ArrayCheckpoint(config, weights), [TiledOpCall(op, inputs, min_element_count=min_element_count)]

    return build


def build_scale_specs(min_element_count: int = INT32_LIMIT) -> list[OpProbeSpec]:
    def build_spec(op: str, suffix: str, inputs: str, query_count: int, *features: str) -> OpProbeSpec:
        description = f"{inputs} of more than {min_element_count:,} elements"
        generate_calls = make_tiled_op_calls(op, min_element_count, query_count)
        return OpProbeSpec(op, suffix, description, generate_calls, CONFIG_SPEC, requires=("large_batch", *features))

    specs = [build_spec(op, "scale", "inputs", TOKEN_COUNT) for op in OP_SPECS]
    return [*specs, build_spec("attention", "scale-step", "one query on a cache", 1, *CACHE)]
