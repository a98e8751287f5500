import json

import pytest

from llama_impl.checkpoint import open_checkpoint
from verify_llama.offline.probe_checkpoint import write_probe_checkpoint
from verify_llama.probes.packed.source import generate_packed_checkpoint

CONFIG = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 1024,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
}


@pytest.fixture(scope="session")
def config_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("config") / "config.json").write_text(json.dumps(CONFIG))
    return path


@pytest.fixture(scope="session")
def probe_checkpoint(config_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("probes") / "model"
    write_probe_checkpoint(generate_packed_checkpoint(str(config_file), 0, None), path, "hf", "bfloat16")
    return open_checkpoint(path)
