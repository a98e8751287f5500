"""Pins the oracle to transformers for each model family, on checkpoints that transformers saved."""

from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from llama_impl import Config
from llama_impl.checkpoint import ArrayCheckpoint, open_checkpoint
from oracles import Oracle, Precision
from verify_llama import InputError, check
from verify_llama.numerics.tolerance import ReferenceOutput
from verify_llama.subjects.builtin.transformers import load

transformers = pytest.importorskip("transformers", "5")

FULL, SLIDING = "full_attention", "sliding_attention"
COMMON_KEYS = {
    **{"hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 3, "vocab_size": 90, "head_dim": 16},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 1e-2},
    **{"sliding_window": 9, "tie_word_embeddings": True, "pad_token_id": 1, "bos_token_id": 4, "eos_token_id": 3},
    **{"hidden_act": "swish", "attention_dropout": 0.2, "initializer_range": 0.1, "use_cache": False},
    "rope_parameters": {"rope_type": "linear", "rope_theta": 300.0, "factor": 1.5},
}
QWEN_KEYS = {"use_sliding_window": True, "max_window_layers": 1}
GEMMA_KEYS = {
    **{"attention_bias": True, "tie_word_embeddings": False, "layer_types": [FULL, SLIDING, SLIDING]},
    **{"query_pre_attn_scalar": 11, "final_logit_softcapping": 4.0, "hidden_activation": "silu"},
}
ROUTER_KEYS = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
# Any other value of these is refused by name.
FIXED_KEYS = {"gemma3_text": {"attn_logit_softcapping": 2.5, "use_bidirectional_attention": True}}
FAMILY_KEYS = {
    "qwen2": QWEN_KEYS | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0}},
    "qwen3": QWEN_KEYS | {"attention_bias": True},
    "phi3": {
        "hidden_size": 64,  # its config validates the factors against hidden_size / num_attention_heads
        **{"original_max_position_embeddings": 32, "resid_pdrop": 0.1, "embd_pdrop": 0.1},
        "rope_parameters": {
            **{"rope_type": "longrope", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
            **{"short_factor": [1.1, 1.2, 1.4, 1.7], "long_factor": [1.5, 2.0, 4.0, 7.0]},
        },
    },
    "gemma2": GEMMA_KEYS | {"attn_logit_softcapping": 2.5, "use_bidirectional_attention": False},
    "gemma3_text": GEMMA_KEYS
    | {
        "sliding_window_pattern": 3,
        "rope_parameters": {
            FULL: COMMON_KEYS["rope_parameters"],
            SLIDING: {"rope_type": "default", "rope_theta": 40.0},
        },
    },
    "mixtral": ROUTER_KEYS | {"num_local_experts": 5, "num_experts_per_tok": 3, "router_jitter_noise": 0.1},
    "qwen3_moe": {
        **{"use_sliding_window": True, "attention_bias": True, "num_hidden_layers": 4, "norm_topk_prob": True},
        **{"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
        **{"decoder_sparse_step": 2, "mlp_only_layers": [1], **ROUTER_KEYS},
    },
}
TOKENS = np.random.default_rng(0).integers(0, 90, (2, 40))


def save_model(directory, model_type, **keys):
    config = transformers.AutoConfig.for_model(model_type, **COMMON_KEYS | FAMILY_KEYS[model_type] | keys)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.requires_grad_(False).named_parameters():
        mean = "norm" in name and "gemma" not in model_type
        parameter.normal_(mean, 0.3 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5, generator=generator)
    model.save_pretrained(directory)
    return model


def compare_logits(checkpoint, model, tokens=TOKENS):
    reference = ReferenceOutput(lambda rounding: Oracle(checkpoint, rounding).compute_logits(tokens), Precision())
    return reference.compare_output(model(torch.from_numpy(tokens)).logits.numpy())


@pytest.fixture(scope="module", params=FAMILY_KEYS)
def saved(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    return save_model(directory, request.param), open_checkpoint(directory)


@pytest.mark.parametrize("length", [32, 33])  # longrope switches factors between them
def test_oracle_matches_transformers(saved, length):
    model, checkpoint = saved
    comparison = compare_logits(checkpoint, model, TOKENS[:, :length])
    assert comparison.ratio < 1 and comparison.allowed < 1e-3


def test_no_key_has_its_default_value(saved):
    config = saved[0].config
    defaults, values = transformers.AutoConfig.for_model(config.model_type).to_dict(), config.to_dict()
    keys = defaults.keys() - transformers.PreTrainedConfig().to_dict().keys()
    assert {key for key in keys if values[key] == defaults[key]} == set(FIXED_KEYS.get(config.model_type, ()))


@pytest.mark.parametrize(("key", "value"), FIXED_KEYS["gemma3_text"].items())
def test_fixed_key_is_refused(tmp_path, key, value):
    save_model(tmp_path, "gemma3_text", **{key: value})
    with pytest.raises(InputError, match=key):
        open_checkpoint(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model_type", FAMILY_KEYS)
def test_transformers_passes_packed_probes(tmp_path, model_type, dtype, seed):
    head_count = 24 if model_type == "phi3" else 4
    save_model(tmp_path, model_type, hidden_size=384, vocab_size=1280, num_attention_heads=head_count)
    report = check("transformers", config=tmp_path, dtype=dtype, seed=seed)
    assert report.verdict == "pass", report


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [("qwen3_moe", {"norm_topk_prob": False}), ("gemma2", {"hidden_activation": "gelu_pytorch_tanh"})],
)
def test_default_value_matches_transformers(tmp_path, model_type, keys):
    model = save_model(tmp_path, model_type, **keys)
    assert not compare_logits(open_checkpoint(tmp_path), model).failed


def test_comparison_depends_on_each_family_field(saved):
    model, checkpoint = saved
    config, tensors = checkpoint.config, {name: checkpoint.read(name) for name in checkpoint.shapes}
    defaults = {field.name: field.default for field in fields(Config)}
    defaults |= {"num_experts_per_tok": 2, "norm_topk_prob": False}
    # These determine which tensors exist, or the length of longrope's lists.
    structural = {"model_type", "num_local_experts", "moe_intermediate_size", "decoder_sparse_step", "mlp_only_layers"}
    for name in {*config.family_fields, "sliding_window", "rope_scaling"} - structural - {"partial_rotary_factor"}:
        changed = ArrayCheckpoint(replace(config, **{name: defaults[name]}), tensors)
        assert compare_logits(changed, model).failed, name


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_transformers_passes_every_activation(saved, dtype):
    _, checkpoint = saved
    report = check("transformers", checkpoint.path, dtype, probe="checkpoint")
    assert not report.findings
    assert sum(one.stage is not None for one in report.checks) == 6 * checkpoint.config.num_hidden_layers + 3


def test_fault_in_one_ffn_is_located(saved):
    _, checkpoint = saved

    def scale_ffn_input(module, inputs):
        return (inputs[0] * 1.5, *inputs[1:])

    def load_faulty(case):
        forward = load(case)
        model = next(cell.cell_contents for cell in forward.__closure__ if hasattr(cell.cell_contents, "lm_head"))
        model.model.layers[-1].mlp.register_forward_pre_hook(scale_ffn_input)
        return forward

    (finding,) = check(load_faulty, checkpoint.path, "bfloat16", probe="checkpoint").findings
    assert (finding.block, finding.layer) == ("ffn", checkpoint.config.num_hidden_layers - 1)
