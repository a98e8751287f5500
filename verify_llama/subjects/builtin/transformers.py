"""`--impl transformers` (SDPA), `:eager`, and `:checkpointing`, which trains with gradient checkpointing."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from verify_llama.contract.case import Case
from verify_llama.contract.limits import Limits
from verify_llama.contract.parts import Parts
from verify_llama.subjects.builtin.model_object import build_forward
from verify_llama.subjects.builtin.training import Step, build_transformers_step
from verify_llama.subjects.discovery import SubjectDefinition

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def build(case: Case, attention: str = "sdpa") -> Any:
    if case.config.attn_logit_softcapping:
        attention = "eager"  # SDPA has no soft-capping
    is_llama = case.config.model_type == "llama"
    if is_llama and case.config.sliding_window and (case.config.attention_bias or case.config.mlp_bias):
        raise NotImplementedError("transformers has a window only in Mistral, and biases only in Llama")
    if is_llama and case.config.hidden_size % case.config.num_attention_heads:
        raise NotImplementedError("transformers needs a hidden size that is a multiple of the heads")
    dtype_key = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    options = {dtype_key: getattr(torch, case.dtype), "attn_implementation": attention}
    options["trust_remote_code"] = False
    return transformers.AutoModelForCausalLM.from_pretrained(case.path, **options).to(case.device).eval()


def load(case: Case, attention: str = "sdpa") -> Callable[..., torch.Tensor]:
    return build_forward(build(case, attention), case.device)


def eager(case: Case) -> Callable[..., torch.Tensor]:
    return load(case, "eager")


def checkpointing(case: Case) -> Callable[..., torch.Tensor]:
    return load(case)


def train(case: Case, attention: str = "sdpa", use_checkpointing: bool = False) -> Step:
    model = build(case, attention).train()
    if use_checkpointing:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()  # renamed in 5.x
    return build_transformers_step(model, {name: name for name in case.checkpoint.shapes})


def load_tokenizer(directory: Path) -> Callable[[str], list[int]]:
    if not (directory / "tokenizer.json").exists() and not (directory / "config.json").exists():
        raise NotImplementedError(
            "transformers converts a tokenizer.model inexactly (it drops a leading space), "
            "so that format is checked only in a Hugging Face --ckpt"
        )
    return transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False).encode


SUBJECTS = {
    function.__name__: SubjectDefinition(
        function, Limits(stateful_dynamic_rope=True), Parts(tokenizer=load_tokenizer, padded=function, train=step)
    )
    for function, step in (
        (load, train),
        (eager, partial(train, attention="eager")),
        (checkpointing, partial(train, use_checkpointing=True)),
    )
}
