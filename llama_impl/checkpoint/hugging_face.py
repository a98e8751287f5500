"""Hugging Face's format: config.json, and safetensors or .bin files, single or sharded."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from llama_impl.checkpoint.base import Checkpoint, Quantization, require_float
from llama_impl.checkpoint.files import TensorFile, open_tensor_file, write_safetensors
from llama_impl.checkpoint.hugging_face_config import build_hf_config, parse_hf_config
from llama_impl.checkpoint.quantized import merge_quantized_tensors, read_quantization_config
from llama_impl.checkpoint.quantized.layer import QuantizedLayer
from llama_impl.checkpoint.tensors import EMBEDDING, HEAD, StoredTensor, get_hf_name, group_tensors, rename_tensor
from llama_impl.errors import InputError, prefix_errors_with_path, read_json

# In the order in which transformers looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
SHARD_BYTES = 1 << 30
# The two layouts of a multimodal Gemma 3 checkpoint, as the names of its text model.
TEXT_MODEL_RENAMES = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
IGNORED_TENSOR = re.compile(r"rotary_emb\.inv_freq$|^(model\.)?(vision_tower|multi_modal_projector)\.")
# The layout of experts in the state_dict of transformers 5.
STACKED_EXPERT_RENAMES = {
    r"experts\.\d+\.(gate|up)_proj\.weight": "experts.gate_up_proj",
    r"experts\.\d+\.down_proj\.weight": "experts.down_proj",
}


def list_weight_files(directory: Path) -> list[str]:
    """The files that hold the weights. No other tensor file in the directory is opened."""
    name = next((name for name in WEIGHT_FILES if (directory / name).exists()), None)
    if name is None:
        raise InputError(f"{directory}: no weights; expected one of {', '.join(WEIGHT_FILES)}")
    if not name.endswith(".json"):
        return [name]
    weight_map = read_json(directory / name).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise InputError(f"{directory / name}: weight_map must map each tensor to a file name")
    for tensor, file in weight_map.items():
        if Path(file).anchor or ".." in Path(file).parts:
            raise InputError(f"{directory / name}: {tensor} points outside the directory, to {file}")
    return sorted(set(weight_map.values()))


class HuggingFaceCheckpoint(Checkpoint):
    format = "hf"

    def __init__(self, directory: Path) -> None:
        self.path = directory
        raw_config = read_json(directory / "config.json")
        with prefix_errors_with_path(directory / "config.json"):
            self.config = parse_hf_config(raw_config)
            quantization_config = read_quantization_config(raw_config)
        self.eos_ids = read_eos_ids(directory)
        self._files: dict[str, TensorFile] = {}
        self._last_read_file: TensorFile | None = None
        for name in list_weight_files(directory):
            self._add_file(open_tensor_file(directory / name))
        if quantization_config:
            self._files = merge_quantized_tensors(self._files, quantization_config, self.shapes)
        for name, file in self._files.items():
            require_float(file.path, name, file.dtypes[name])
        self._actual_names = {rename_tensor(name, TEXT_MODEL_RENAMES): name for name in self._files}
        self._has_stacked_experts = any(name.endswith("experts.gate_up_proj") for name in self._files)
        # A tied pair may be stored under either name, or under both.
        is_tied = self.config.tie_word_embeddings
        head_name = self._actual_names.get(HEAD) if is_tied else None
        if head_name:
            self._actual_names.setdefault(EMBEDDING, head_name)
        shapes = {name: file.shapes[name] for name, file in self._files.items()}
        head_shape = shapes.pop(head_name) if head_name and head_name != self._actual_names[EMBEDDING] else None
        self._require_tensors(shapes, "config.json")
        if head_shape is not None and not (head_shape == self.shapes[EMBEDDING] and self._is_head_embedding()):
            raise InputError(
                f"{self.describe_location(HEAD)} differs from the embedding, but config.json sets tie_word_embeddings"
            )

    def _add_file(self, file: TensorFile) -> None:
        for name in file.shapes:
            if IGNORED_TENSOR.search(name):
                continue
            if name in self._files:
                raise InputError(f"{file.path}: {name} is also stored in {self._files[name].path.name}")
            self._files[name] = file

    def _is_head_embedding(self) -> bool:
        return all(
            self._read(HEAD, rows).astype(np.float32).tobytes()
            == self._read(EMBEDDING, rows).astype(np.float32).tobytes()
            for rows in self.iter_row_chunks(HEAD)
        )

    def get_stored_name(self, name: str) -> str:
        if self._has_stacked_experts:
            return rename_tensor(name, STACKED_EXPERT_RENAMES)
        name = get_hf_name(name, self.config)
        return self._actual_names.get(name, name)

    def _get_quantization(self, name: str) -> Quantization | None:
        file = self._files[self.get_stored_name(name)]
        return file.quantization if isinstance(file, QuantizedLayer) else None

    def describe_location(self, name: str) -> str:
        name = self.get_stored_name(name)
        return f"{self._files[name].path}: {name}"

    def _read(self, name: str, rows: slice) -> np.ndarray:
        stored_name, rows = self._get_stored_rows(name, rows)
        file = self._files[stored_name]
        if self._last_read_file not in (None, file):
            self._last_read_file.release()  # or memory would grow with the number of shards
        self._last_read_file = file
        return file.read_matrix_rows(stored_name, rows)


def read_eos_ids(directory: Path) -> frozenset[int]:
    """Every eos_token_id of config.json and generation_config.json."""
    eos_ids: set[int] = set()
    for path in (directory / "config.json", directory / "generation_config.json"):
        value = read_json(path).get("eos_token_id") if path.exists() else None
        eos_ids.update(token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int))
    return frozenset(eos_ids)


def get_hf_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """The tensors of the family's Hugging Face checkpoint, and the canonical tensors that each one holds."""
    return group_tensors(checkpoint.shapes, lambda name: get_hf_name(name, checkpoint.config))


def iter_hf_weights(checkpoint: Checkpoint) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor under the name and in the fused layout of the family's Hugging Face checkpoint, and a tied head."""
    for stored_name, tensor in get_hf_tensors(checkpoint).items():
        arrays = [checkpoint.read(name) for name in tensor.row_offsets]
        yield stored_name, arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    if checkpoint.config.tie_word_embeddings:
        yield HEAD, checkpoint.read(HEAD)


def write_hf(checkpoint: Checkpoint, directory: Path, dtype: str | None = None, transformers_version: int = 4) -> None:
    """Write any checkpoint in Hugging Face's layout, one row chunk at a time, in `dtype` or in its stored dtypes."""
    raw_config = build_hf_config(checkpoint.config, transformers_version)
    tensors = get_hf_tensors(checkpoint)
    dtypes = {
        stored_name: np.dtype(dtype or checkpoint.read(next(iter(tensor.row_offsets)), slice(1)).dtype)
        for stored_name, tensor in tensors.items()
    }
    raw_config["dtype" if transformers_version == 5 else "torch_dtype"] = dtypes[EMBEDDING].name
    if eos_ids := sorted(checkpoint.eos_ids):
        raw_config["eos_token_id"] = eos_ids if len(eos_ids) > 1 else eos_ids[0]
    sizes = {name: math.prod(tensor.shape) * dtypes[name].itemsize for name, tensor in tensors.items()}
    shards = _split_into_shards(sizes)

    def iter_chunks(stored_name: str) -> Iterator[np.ndarray]:
        for name in tensors[stored_name].row_offsets:
            yield from (checkpoint.read(name, rows) for rows in checkpoint.iter_row_chunks(name))

    directory.mkdir(parents=True, exist_ok=True)
    for file_name, names in shards.items():
        write_safetensors(directory / file_name, {n: (dtypes[n], tensors[n].shape) for n in names}, iter_chunks)
    if len(shards) > 1:
        weight_map = {name: file_name for file_name, names in shards.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    # Written last, so that an interrupted write does not look like a checkpoint.
    (directory / "config.json").write_text(json.dumps(raw_config, indent=2))


def _split_into_shards(sizes: dict[str, int]) -> dict[str, list[str]]:
    shards: list[list[str]] = [[]]
    shard_size = 0
    for name, size in sizes.items():
        if shard_size > SHARD_BYTES:
            shards.append([])
            shard_size = 0
        shards[-1].append(name)
        shard_size += size
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": names for number, names in enumerate(shards, 1)}
