"""A jitted JAX LLaMA. With `--config` there is one model, so it compiles once for each shape of call.

verify-llama check --impl examples/jax_adapter.py --config HuggingFaceTB/SmolLM2-135M
"""

from functools import partial

import jax
import jax.numpy as jnp

import verify_llama

LIMITS = verify_llama.Limits(unsupported=["scaling", "window", "bias"], rollback=True)


def run_model(config, weights, tokens, start_pos, cache):
    positions = start_pos + jnp.arange(tokens.shape[1])
    angles = positions[:, None, None] * config.rope_theta ** -(jnp.arange(0, config.head_dim, 2) / config.head_dim)
    mask = (jnp.arange(cache.shape[3]) <= positions[:, None])[None, None]

    def linear(x, name):
        return jnp.matmul(x, weights[f"{name}.weight"].T, precision="highest")

    def norm(x, name):
        scale = jax.lax.rsqrt(jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True) + config.rms_norm_eps)
        return (x * scale).astype(x.dtype) * weights[f"{name}.weight"]

    def rotate(x):
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    x = weights["model.embed_tokens.weight"][tokens]
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{n}_proj").reshape(*tokens.shape, -1, config.head_dim) for n in "qkv")
        cache = jax.lax.dynamic_update_slice(cache, jnp.stack([rotate(k), v])[None], (index, 0, 0, start_pos, 0, 0))
        heads = jax.nn.dot_product_attention(rotate(q), *cache[index], mask=mask)
        x += linear(heads.reshape(*tokens.shape, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(h, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        x += linear(jax.nn.silu(gate) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head"), cache


def load(case):
    config, cache = case.config, None
    weights = jax.device_put(case.weights("hf", numpy=True))
    step = jax.jit(partial(run_model, config), donate_argnums=3)

    def forward(tokens, start_pos):
        nonlocal cache
        if start_pos == 0:
            shape = config.num_hidden_layers, 2, len(tokens), case.max_len, config.num_key_value_heads, config.head_dim
            cache = jnp.zeros(shape, case.dtype)
        logits, cache = step(weights, tokens, start_pos, cache)
        return logits

    return forward
