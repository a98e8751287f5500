"""Each family's readers and writers, against transformers and llama.cpp."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from llama_impl import Config, InputError
from llama_impl.architectures import ARCHITECTURES
from llama_impl.checkpoint import build_config, open_checkpoint, write_hf
from llama_impl.checkpoint.gguf import write_gguf
from llama_impl.checkpoint.gguf_config import build_gguf_config, parse_gguf_config
from llama_impl.checkpoint.hugging_face_config import build_hf_config, parse_hf_config
from tests.writers import has_same_weights
from verify_llama import Case

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "vocab_size": 300,
}
COMMON = SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 2e-3, "rope_theta": 700.0}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {"head_dim": 32, "sliding_window": 5, "query_pre_attn_scalar": 20, "final_logit_softcapping": 9.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "attention_factor": 1.4}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.25, 1.5, 2, 2.5, 3], "long_factor": [1.5, 2, 3, 5, 7, 9]}
# Non-default values for each family's keys.
KEYS = {
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "rope_scaling": YARN},
    "qwen3": {"head_dim": 32, "attention_bias": True, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
    | {"head_dim": 32, "mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 5},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 3, "sliding_window": 5},
    "phi3": {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, "original_max_position_embeddings": 16}
    | {"sliding_window": 5},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA
    | {"rope_local_base_freq": 90.0, "rope_scaling": {"rope_type": "linear", "factor": 3.0}}
    | {"layer_types": [SLIDING, FULL, SLIDING]},
}
# The changes to KEYS without which llama.cpp would compute something else.
GGUF_KEYS = {
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"attention_bias": False},
    "qwen3_moe": {"use_sliding_window": False, "mlp_only_layers": []},
    "mixtral": {"sliding_window": None},
    "phi3": {"sliding_window": None},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3_text": {"query_pre_attn_scalar": 32},
}
TOKENS = torch.arange(3, 290, 12)[None]
for_each_family = pytest.mark.parametrize("family", KEYS)


@cache
def build_model(family, is_for_gguf=False):
    keys = COMMON | KEYS[family] | (GGUF_KEYS[family] if is_for_gguf else {}) | {"pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **deepcopy(keys), eos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(*((0.7, 0.3) if parameter.ndim == 1 else (0, 0.15)), generator=generator)
    return model.eval()


def save_model(model, directory):
    model.save_pretrained(directory)
    return open_checkpoint(directory)


@for_each_family
@pytest.mark.parametrize("transformers_version", [4, 5])
def test_hugging_face_round_trip_keeps_logits(family, transformers_version, tmp_path):
    checkpoint = save_model(build_model(family), tmp_path / "saved")
    assert checkpoint.config == build_config(family, **COMMON | KEYS[family])
    write_hf(checkpoint, tmp_path / "written", transformers_version=transformers_version)
    keys = json.loads((tmp_path / "written/config.json").read_text())
    assert ("rope_theta" in keys, "rope_parameters" in keys) == (transformers_version == 4, transformers_version == 5)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "written", attn_implementation="eager")
    torch.testing.assert_close(model(TOKENS).logits, build_model(family)(TOKENS).logits)


@for_each_family
def test_case_weights_have_the_stored_layout(family, tmp_path):
    checkpoint = save_model(build_model(family), tmp_path)
    expected = load_file(tmp_path / "model.safetensors")
    expected.setdefault("lm_head.weight", expected["model.embed_tokens.weight"])
    np.testing.assert_equal(Case(checkpoint, "float32", "cpu", 1, 1, tmp_path).weights("hf", numpy=True), expected)


@pytest.mark.parametrize(
    ("family", "name", "fused_name", "index"),
    [
        ("phi3", "self_attn.k_proj", "self_attn.qkv_proj.weight", np.s_[64:96]),
        ("phi3", "mlp.up_proj", "mlp.gate_up_proj.weight", np.s_[96:]),
        ("mixtral", "mlp.experts.2.gate_proj", "mlp.experts.gate_up_proj", np.s_[2, :96]),
        ("qwen3_moe", "mlp.experts.4.up_proj", "mlp.experts.gate_up_proj", np.s_[4, 32:]),
    ],
)
def test_fused_tensors_are_split(family, name, fused_name, index, tmp_path):
    actual = save_model(build_model(family), tmp_path).read(f"model.layers.2.{name}.weight", slice(3, 9))
    assert np.array_equal(actual, build_model(family).state_dict()[f"model.layers.2.{fused_name}"][index][3:9])


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_stacked_experts_of_a_state_dict(family, tmp_path):
    expected = save_model(build_model(family), tmp_path / "saved")
    build_model(family).save_pretrained(tmp_path / "stacked", save_original_format=False)
    actual = open_checkpoint(tmp_path / "stacked")
    assert "model.layers.0.mlp.experts.gate_up_proj" in actual.stored_tensors and has_same_weights(actual, expected)


def test_text_model_of_multimodal_gemma3(tmp_path):
    text_model = build_model("gemma3_text")
    no_cap = {"final_logit_softcapping": None}
    vision_config = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text_model.config.to_dict() | no_cap, vision_config=vision_config)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    actual, expected = save_model(model, tmp_path / "multimodal"), save_model(text_model, tmp_path / "text")
    assert has_same_weights(actual, expected)
    assert actual.config == replace(expected.config, **no_cap)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_absent_keys_take_the_defaults_of_transformers(family):
    sizes = SIZES | {"num_attention_heads": 32, "num_hidden_layers": 30}
    assert build_config(family, **sizes) == parse_hf_config(
        transformers.AutoConfig.for_model(family, **sizes).to_dict()
    )


def test_layer_configs():
    gemma = build_config("gemma3_text", **COMMON | KEYS["gemma3_text"])
    layers = replace(gemma, num_hidden_layers=4, sliding_window=7, rope_theta=50).layers
    sliding, full = (7, 90, "default"), (None, 50, "linear")
    assert [(x.sliding_window, x.rope_theta, x.rope_type) for x in layers] == [sliding, full, sliding, sliding]
    assert len(set(layers)) == 2
    mixture = build_config(
        "qwen3_moe", **COMMON | KEYS["qwen3_moe"] | {"num_hidden_layers": 4, "decoder_sparse_step": 2}
    )
    assert [(x.expert_count, x.intermediate_size) for x in mixture.layers] == [(0, 96)] * 3 + [(5, 32)]


@for_each_family
def test_mapping_has_family_fields_only_when_set(family):
    config, mistral = build_config(family, **COMMON | KEYS[family]), build_config("mistral", **COMMON)
    assert Config(**json.loads(json.dumps(dict(config)))) == config and config["model_type"] == family
    assert len(mistral) == 15 and "model_type" not in mistral and not mistral.family_fields


@for_each_family
def test_writers_refuse_what_the_format_would_lose(family):
    config = build_config(family, **COMMON | KEYS[family])
    with pytest.raises(InputError, match=r"cannot represent (sliding_window|attention_bias|query_pre_attn_scalar)"):
        build_gguf_config(config)
    with pytest.raises(InputError, match="cannot represent mlp_bias"):
        build_hf_config(replace(config, mlp_bias=True))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "yarn", "longrope", SLIDING]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["rope_type", "rope_theta", SLIDING, FULL]), inner),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.sampled_from(list(KEYS)), st.sampled_from([4, 5, "gguf"]), JSON, st.data())
def test_any_value_is_read_or_refused(family, version, value, data):
    config = build_config(family, **COMMON | KEYS[family] | GGUF_KEYS[family])
    keys, rope_tensors = build_gguf_config(config) if version == "gguf" else (build_hf_config(config, version), None)
    keys[data.draw(st.sampled_from(list(keys)))] = value
    with suppress(InputError):
        if version != "gguf":
            assert parse_hf_config(keys).layers
        elif not any(isinstance(item, dict | list) for item in (value if isinstance(value, list) else [value])):
            keys["general.architecture"] = ARCHITECTURES[family].gguf_name
            assert parse_gguf_config(keys, {}, rope_tensors).layers


@for_each_family
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-7), ("q8_0", 4e-3)])
def test_gguf_round_trip(family, dtype, tolerance, tmp_path):
    expected = save_model(build_model(family, is_for_gguf=True), tmp_path)
    write_gguf(expected, tmp_path / "m", dtype)
    actual = open_checkpoint(tmp_path / "m")
    scaling = expected.config.rope_scaling
    assert actual.config.rope_scaling == (scaling and {key: pytest.approx(value) for key, value in scaling.items()})
    assert replace(actual.config, rope_scaling=scaling) == expected.config
    for name in expected.shapes:
        np.testing.assert_allclose(actual.read(name), expected.read(name), atol=tolerance, rtol=0, err_msg=name)


def request_logprobs(port, process):
    body = {"prompt": TOKENS[0].tolist(), "n_predict": 1, "n_probs": 20, "temperature": 0}
    body["logit_bias"] = [[299, 100]]  # the server omits the logprobs if it samples part of a UTF-8 character
    request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=60):
            break
        time.sleep(0.1)
    with urllib.request.urlopen(request, timeout=60) as response:
        entries = json.load(response)["completion_probabilities"][0]["top_logprobs"]
    return {entry["id"]: entry["logprob"] for entry in entries}


@for_each_family
def test_llama_cpp_matches_transformers(family, tmp_path):
    executable = shutil.which("llama-server") or pytest.skip("needs llama-server")
    model = build_model(family, is_for_gguf=True)
    write_gguf(save_model(model, tmp_path), tmp_path / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -t 1 -np 1 -fa off -ctk f32 -ctv f32 --no-warmup"
    with subprocess.Popen([executable, "-m", tmp_path / "model.gguf", *options.split()]) as process:
        try:
            actual = request_logprobs(port, process)
        finally:
            process.kill()
    expected = model(TOKENS).logits[0, -1].log_softmax(-1)[list(actual)]
    # llama.cpp evaluates GELU through a float16 table.
    np.testing.assert_allclose(list(actual.values()), expected, atol=5e-3 if "gemma" in family else 2e-4, rtol=0)
