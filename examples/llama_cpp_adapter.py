"""llama.cpp, through llama-cpp-python: a subject that is not PyTorch."""

from llama_cpp import Llama

from verify_llama import Limits

# Llama holds one sequence, and caches it in float16. GGUF cannot describe a window or dynamic scaling.
LIMITS = Limits(max_batch=1, cache_dtype="float16", unsupported=["window", "dynamic"])


def load(case):
    scaling = case.config.rope_scaling or {}
    if "attention_factor" in scaling:
        raise NotImplementedError("llama.cpp derives YaRN's attention factor itself")
    # Its defaults for these would override what the file says.
    betas = {f"yarn_{key}": scaling[key] for key in ("beta_fast", "beta_slow") if key in scaling}
    model = Llama(str(case.gguf()), n_ctx=case.max_len, logits_all=True, verbose=False, **betas)

    def forward(tokens, start_pos):
        model.n_tokens = start_pos  # eval discards the cache from this position on
        model.eval(tokens[0].tolist())
        return model.scores[None, start_pos : model.n_tokens]

    return forward
