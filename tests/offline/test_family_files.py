"""`reference`, `compare` and `diff` on a checkpoint of each family."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from llama_impl.checkpoint import ArrayCheckpoint, open_checkpoint, write_hf
from verify_llama.probes.family_fixtures import FAMILY_KEYS, write_family_checkpoint
from verify_llama.probes.tokenizer_fixtures import write_json_tokenizer


@pytest.mark.parametrize("model_type", FAMILY_KEYS)
def test_commands_accept_the_checkpoint_and_detect_a_changed_tensor(cli, tmp_path, model_type):
    original, changed, dump = write_family_checkpoint(model_type, tmp_path / "a"), tmp_path / "b", tmp_path / "dump"
    checkpoint, name = open_checkpoint(original), "model.layers.1.self_attn.v_proj.weight"
    tensors = {name: checkpoint.read(name) for name in checkpoint.shapes}
    write_hf(ArrayCheckpoint(checkpoint.config, tensors | {name: -tensors[name]}), changed)
    write_json_tokenizer(changed)

    assert cli("reference", "--ckpt", original, "--text", "Ships from the north", "--out", dump, "--trace").status == 0
    assert np.isfinite(load_file(dump)["logits"]).all()
    same, different = (cli("compare", dump, "--ckpt", path, "--dtype", "float32") for path in (original, changed))
    assert (same.status, different.status) == (0, 1) and "attention" in different.out, (same, different)
    same, different = (cli("diff", original, path) for path in (original, changed))
    assert (same.status, different.status) == (0, 1) and "v_proj" in different.out


def test_later_tiles_share_the_routing_of_the_first(cli, tmp_path, monkeypatch):
    checkpoint, dump = write_family_checkpoint("qwen3_moe", tmp_path / "model"), tmp_path / "dump"
    assert cli("reference", "--ckpt", checkpoint, "--text", "Ships from the north", "--out", dump).status == 0
    tensors = load_file(dump)
    tensors["logits"][0, -1, 7] += 0.01  # so that only the last tile needs further emulated runs
    np.savez(tmp_path / "changed.npz", **tensors)
    monkeypatch.setattr("verify_llama.offline.tiled_logits.TILE_BYTES", tensors["logits"].size * 2)
    assert cli("compare", tmp_path / "changed.npz", "--ckpt", checkpoint, "--dtype", "float32").status == 1
