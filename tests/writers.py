"""Writers and editors of checkpoint files, for tests."""

import json

import gguf
import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from llama_impl.checkpoint import ArrayCheckpoint, write_hf
from verify_llama import Case


def read_all_tensors(checkpoint):
    return {name: checkpoint.read(name).copy() for name in checkpoint.shapes}


def has_same_weights(actual, expected):
    return actual.shapes == expected.shapes and all(
        np.array_equal(actual.read(name), expected.read(name)) for name in expected.shapes
    )


def write_tensors(config, tensors, directory):
    write_hf(ArrayCheckpoint(config, tensors), directory)
    return directory


def write_meta(checkpoint, directory, ranks=1, embedding_axis=1, dtype="float32"):
    directory.mkdir(parents=True, exist_ok=True)
    case = Case(checkpoint, dtype, "cpu", 1, 1, directory)
    (directory / "params.json").write_text(json.dumps(case.meta_params()))
    copies = max(ranks // case.config.num_key_value_heads, 1)
    for rank in range(ranks):
        shard = {"rope.freqs": torch.ones(4)}
        for name, tensor in case.weights("meta").items():
            role = name.split(".")[-2]
            if tensor.ndim == 1:
                shard[name] = tensor
            elif role in ("wk", "wv"):
                shard[name] = tensor.chunk(ranks // copies)[rank // copies].clone()
            else:
                axis = embedding_axis if role == "tok_embeddings" else int(role in ("wo", "w2"))
                shard[name] = tensor.chunk(ranks, axis)[rank].clone()
        torch.save(shard, directory / f"consolidated.{rank:02d}.pth")
    return directory


def edit_json(file, **changes):
    """A value of ... removes the key."""
    edited = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in edited.items() if value is not ...}))


def edit_tensors(file, change):
    tensors = {name: values.copy() for name, values in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)


def edit_gguf(file, metadata, change_tensors=lambda tensors: None):
    """Rewrite a float32 GGUF file with `metadata` added. A value of ... removes the key."""
    reader = gguf.GGUFReader(file)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")} | metadata
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    change_tensors(tensors)
    file.unlink()
    writer = gguf.GGUFWriter(file, values.pop("general.architecture"))
    for key, value in values.items():
        if value is not ...:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
