"""One small checkpoint, with every component active, for each variant of the architecture."""

from dataclasses import replace
from pathlib import Path

from llama_impl.checkpoint import ArrayCheckpoint, write_hf
from llama_impl.config import ORIGINAL_LENGTH
from verify_llama.contract.limits import Limits
from verify_llama.probes.configs import ConfigSpec, with_options
from verify_llama.probes.inputs import create_rng
from verify_llama.probes.tokenizer_fixtures import write_json_tokenizer
from verify_llama.probes.weights import WHOLE

BASE = ConfigSpec(kv_heads=2, vocab=400, layers=2)
LLAMA3 = {"rope_type": "llama3", "factor": 5.0, "low_freq_factor": 1.5, "high_freq_factor": 7.0, ORIGINAL_LENGTH: 300}
VARIANTS = {
    "multi-head": replace(BASE, kv_heads=None),
    "grouped": BASE,
    "multi-query": replace(BASE, kv_heads=1),
    "own-head-size": replace(BASE, head_dim=24, hidden=96),
    "tied": with_options(BASE, tie_word_embeddings=True),
    "biases": with_options(BASE, attention_bias=True, mlp_bias=True),
    "window": with_options(BASE, sliding_window=19),
    "linear": with_options(BASE, rope_scaling={"rope_type": "linear", "factor": 2.5}),
    "dynamic": with_options(BASE, rope_scaling={"rope_type": "dynamic", "factor": 3.0}, max_position_embeddings=160),
    "llama3": with_options(BASE, rope_scaling=LLAMA3, rope_theta=50000.0),
    "yarn": with_options(BASE, rope_scaling={"rope_type": "yarn", "factor": 4.0, ORIGINAL_LENGTH: 1024}),
}


def build_variant_checkpoint(name: str, limits: Limits | None = None) -> ArrayCheckpoint:
    return WHOLE.build_checkpoint(VARIANTS[name].build_config(limits or Limits()), create_rng(0, name))


def write_variant(name: str, directory: Path, limits: Limits | None = None) -> Path:
    """As a Hugging Face directory, with a tokenizer."""
    write_hf(build_variant_checkpoint(name, limits), directory)
    write_json_tokenizer(directory)
    return directory
