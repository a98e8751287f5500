"""llama.cpp's format: one .gguf file, or a numbered set of them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Encoding

from llama_impl.architectures import get_architecture
from llama_impl.checkpoint.base import Checkpoint, Quantization
from llama_impl.checkpoint.gguf_config import build_gguf_config, parse_gguf_config
from llama_impl.checkpoint.gguf_file import FLOATS, GGUFFile
from llama_impl.checkpoint.gguf_rope import ROPE_TENSORS
from llama_impl.checkpoint.gguf_tokenizer import add_gguf_vocabulary, read_gguf_vocabulary
from llama_impl.checkpoint.tensors import (
    Shape,
    convert_half_split_to_interleaved,
    group_tensors,
    is_rotated,
    rename_tensor,
)
from llama_impl.config import Config, require_size
from llama_impl.errors import InputError, prefix_errors_with_path
from llama_impl.tokenizer.vocabulary import Vocabulary

ENCODINGS = {
    "float32": (Encoding.F32, gguf.LlamaFileType.ALL_F32),
    "bfloat16": (Encoding.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "float16": (Encoding.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (Encoding.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
TENSOR_RENAMES = {
    r"^model\.embed_tokens": "token_embd",
    r"^model\.norm": "output_norm",
    r"^model\.layers": "blk",
    r"^lm_head": "output",
    r"input_layernorm": "attn_norm",
    r"pre_feedforward_layernorm": "ffn_norm",
    r"post_feedforward_layernorm": "post_ffw_norm",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk])_norm": r"attn_\1_norm",
    r"self_attn\.o_proj": "attn_output",
    r"mlp\.gate\.": "ffn_gate_inp.",
    r"mlp\.experts\.\d+\.(\w+)_proj": r"ffn_\1_exps",
    r"mlp\.(\w+)_proj": r"ffn_\1",
}


def get_gguf_name(name: str, config: Config) -> str:
    """The tensor of a GGUF file that holds a canonical tensor."""
    name = name.replace("post_attention_layernorm", "post_attention_norm" if config.output_norms else "ffn_norm")
    return rename_tensor(rename_tensor(name, TENSOR_RENAMES), get_architecture(config).gguf_tensor_renames)


def _has_interleaved_rows(config: Config) -> bool:
    return get_architecture(config).gguf_name == "llama"


def _has_unit_offset(name: str, config: Config) -> bool:
    """Whether GGUF stores 1 + weight for this tensor."""
    return config.norm_unit_offset and name.endswith("norm.weight")


class GGUFCheckpoint(Checkpoint):
    format = "gguf"

    def __init__(self, path: Path) -> None:
        self.path = path
        parts = _open_parts(GGUFFile(path))
        self._metadata_file, self.settings = parts[0], parts[0].settings
        self._files = {name: part for part in parts for name in part.shapes}
        if len(self._files) != sum(len(part.shapes) for part in parts):
            raise InputError(f"{path}: a tensor is stored in more than one of its parts")
        shapes = {name: file.shapes[name] for name, file in self._files.items()}
        rope_tensors = {name: self._files[name].read(name) for name in ROPE_TENSORS if shapes.pop(name, None)}
        with prefix_errors_with_path(path):
            self.config = parse_gguf_config(self.settings, shapes, rope_tensors)
        self.is_interleaved = _has_interleaved_rows(self.config)
        self._require_tensors(shapes, "its metadata")
        eos_ids = (self.settings.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
        self.eos_ids = frozenset(token for token in eos_ids if isinstance(token, int))

    def get_stored_name(self, name: str) -> str:
        name = get_gguf_name(name, self.config)
        fused_name = re.sub(r"\.attn_[qkv]\.", ".attn_qkv.", name)  # the converter's --fuse-qkv
        return fused_name if fused_name in self._files else name

    def read_vocabulary(self) -> Vocabulary | None:
        return read_gguf_vocabulary(self._metadata_file)

    def _get_quantization(self, name: str) -> Quantization | None:
        name = self.get_stored_name(name)
        has_importance_matrix = any(key.startswith("quantize.imatrix.") for key in self.settings)
        return self._files[name].get_quantization(name, has_importance_matrix)

    def _read(self, name: str, rows: slice) -> np.ndarray:
        stored_name, rows = self._get_stored_rows(name, rows)
        values = self._files[stored_name].read_matrix_rows(stored_name, rows)
        return values.astype(np.float32) - 1 if _has_unit_offset(name, self.config) else values


def _open_parts(file: GGUFFile) -> list[GGUFFile]:
    """Every file of a model that llama-gguf-split divided. The first holds the metadata."""
    with prefix_errors_with_path(file.path):
        count = require_size("split.count", file.settings.get("split.count") or 1, 99999)
    if count == 1:
        return [file]
    match = re.fullmatch(r"(.*)-\d{5}-of-\d{5}\.gguf", file.path.name)
    if not match:
        raise InputError(f"{file.path}: is one of {count} parts, but is not named NAME-00001-of-{count:05d}.gguf")
    return [GGUFFile(file.path.with_name(f"{match[1]}-{n:05d}-of-{count:05d}.gguf")) for n in range(1, count + 1)]


def write_gguf(checkpoint: Checkpoint, path: Path, dtype: str = "float32") -> None:
    """Write any checkpoint for llama.cpp, one row chunk at a time, with its tokenizer or a synthetic one."""
    if dtype not in ENCODINGS:
        raise InputError(f"dtype {dtype!r} cannot be written as GGUF; choose from {', '.join(ENCODINGS)}")
    config, (requested_encoding, file_type) = checkpoint.config, ENCODINGS[dtype]
    metadata, rope_tensors = build_gguf_config(config)
    writer = gguf.GGUFWriter(path, get_architecture(config).gguf_name)
    writer.add_name("model")  # llama.cpp changes tokenization for some names, such as "phi3"
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_gguf_vocabulary(writer, checkpoint.read_vocabulary(), config.vocab_size, checkpoint.eos_ids)
    for key, value in metadata.items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    for name, values in rope_tensors.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    tensors = group_tensors(checkpoint.shapes, lambda name: get_gguf_name(name, config))
    encodings = {name: _select_encoding(name, tensor.shape, requested_encoding) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        byte_count = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, encodings[name]))
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), byte_count, encodings[name])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in rope_tensors.values():
            writer.write_tensor_data(values)
        [file] = writer.fout or []  # write_tensor_data takes only whole tensors
        for stored_name, tensor in tensors.items():
            writer.write_padding(file, file.tell())
            for name in tensor.row_offsets:
                file.writelines(_iter_encoded_chunks(checkpoint, name, encodings[stored_name]))
        writer.write_padding(file, file.tell())
    finally:
        writer.close()


def _select_encoding(name: str, shape: Shape, requested: Encoding) -> Encoding:
    """llama.cpp takes vectors and routers only in float32, and quantized rows only in whole blocks."""
    if len(shape) == 1 or "ffn_gate_inp" in name:
        return Encoding.F32
    return Encoding.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[requested][0] else requested


def _iter_encoded_chunks(checkpoint: Checkpoint, name: str, encoding: Encoding) -> Iterator[memoryview]:
    config = checkpoint.config
    is_permuted = is_rotated(name) and _has_interleaved_rows(config)
    alignment = config.head_dim if is_permuted else 1
    for rows in checkpoint.iter_row_chunks(name):
        start, stop = (index + -index % alignment for index in (rows.start, rows.stop))
        if start == stop:
            continue
        values = checkpoint.read(name, slice(start, stop))
        if is_permuted:
            values = convert_half_split_to_interleaved(values, config.head_dim)
        if _has_unit_offset(name, config):
            values = values.astype(np.float32) + 1
        values = np.ascontiguousarray(values, FLOATS.get(encoding, np.float32))
        yield (values if encoding in FLOATS else gguf.quantize(values, encoding)).view(np.uint8).data
