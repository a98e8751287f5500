"""The `generate` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from verify_llama.cli.options import Ckpt, Device, Dtype
from verify_llama.io import print_text
from verify_llama.report.text import escape_control_characters


def generate(
    prompts: Annotated[list[str], Argument(metavar="PROMPT...", help="One or more texts to continue.")],
    ckpt: Ckpt,
    max_gen_len: Annotated[int, Option(min=0, help="The maximum number of new tokens.")] = 64,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.6,
    top_p: Annotated[float, Option(help="The cumulative probability to sample from.")] = 0.9,
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None,
    max_seq_len: Annotated[int | None, Option(help="The maximum total length; the model's context if unset.")] = None,
    tokenizer: Annotated[Path | None, Option(help="A tokenizer file, if the checkpoint has none.")] = None,
    dtype: Dtype = "float32",
    device: Device = None,
    compiled: Annotated[bool, Option("--compile", help="Compile the decoding step.")] = False,
    quantize: Annotated[str | None, Option(help="int8, for 8-bit weights.")] = None,
) -> None:
    """Continue text with llama_impl."""
    from llama_impl import LLaMA

    model = LLaMA.build(ckpt, tokenizer, True, max_seq_len, len(prompts), device, dtype, compiled, quantize)
    _, texts = model.text_completion(prompts, temperature, top_p, max_gen_len, seed)
    print_text(escape_control_characters("\n\n".join(texts)))
