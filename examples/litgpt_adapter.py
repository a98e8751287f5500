"""litgpt, through its own converter."""

import torch
from litgpt import GPT, Config
from litgpt.scripts.convert_hf_checkpoint import copy_weights_hf_llama

from verify_llama import Limits

LIMITS = Limits(unsupported=["dynamic", "bias"])


def load(case):
    c, weights, scaling = case.config, {}, case.config.rope_scaling
    scaling = scaling and scaling | {"original_max_seq_len": scaling.get("original_max_position_embeddings")}
    config = Config.from_name("Llama-2-7b-hf", n_layer=c.num_hidden_layers, n_embd=c.hidden_size, head_size=c.head_dim,
        n_head=c.num_attention_heads, n_query_groups=c.num_key_value_heads, intermediate_size=c.intermediate_size,
        padded_vocab_size=c.vocab_size, norm_eps=c.rms_norm_eps, block_size=case.max_len, rope_base=c.rope_theta,
        rope_adjustments=scaling, sliding_window_size=c.sliding_window)  # fmt: skip
    copy_weights_hf_llama(config, {}, weights, case.weights("hf"))
    (model := GPT(config)).load_state_dict(weights, assign=True)  # not .to(dtype), which rounds the RoPE tables too
    model.set_kv_cache(case.max_batch, dtype=getattr(torch, case.dtype))
    return lambda ids, start: model(torch.from_numpy(ids), torch.arange(start, start + ids.shape[1]))
