"""Text generation."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from llama_impl import loading
from llama_impl.checkpoint import open_checkpoint, read_config, resolve_checkpoint_path
from llama_impl.config import require_size
from llama_impl.devices import resolve_device
from llama_impl.errors import InputError
from llama_impl.model import Transformer
from llama_impl.runtime import build_decode_step
from llama_impl.runtime.decoder import Decoder, DecodeStep
from llama_impl.sampling import sample
from llama_impl.tokenizer import Tokenizer, find_tokenizer, load_tokenizer

STEPS_PER_READ = 4


@dataclass
class LLaMA:
    model: Transformer
    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    max_seq_len: int
    max_batch_size: int
    step: DecodeStep | None = None  # None decodes eagerly

    @staticmethod
    def build(
        checkpoints_dir: str | os.PathLike[str],
        tokenizer_path: str | os.PathLike[str] | None = None,
        load_model: bool = True,
        max_seq_len: int | None = None,
        max_batch_size: int = 32,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype = "float32",
        compile: bool | str = False,
        quantize: str | None = None,
    ) -> "LLaMA":
        """Load a directory or a hub id. `max_seq_len` defaults to the model's context length.

        `compile` compiles the decode step on first use, and caches the code on disk.
        `quantize="int8"` stores the matrices in 8 bits; all else stays in `dtype`.
        """
        loading.require_quantize(quantize)
        target, precision = resolve_device(device), loading.resolve_dtype(dtype)
        require_size("max_batch_size", max_batch_size)
        if max_seq_len is not None:
            require_size("max_seq_len", max_seq_len)
        directory = resolve_checkpoint_path(checkpoints_dir)
        checkpoint = open_checkpoint(directory) if load_model else None
        tokenizer_file = Path(tokenizer_path) if tokenizer_path else find_tokenizer(directory)
        if tokenizer_file is None:
            raise InputError(f"{directory}: no tokenizer.json or tokenizer.model; name one with tokenizer_path")
        tokenizer = load_tokenizer(tokenizer_file)
        if checkpoint:
            model = loading.load_model(checkpoint, precision, target, quantize)
        else:
            config = read_config(directory, tokenizer.vocab_size)
            model = loading.build_random_model(config, precision, target, quantize)
        eos_ids = tokenizer.eos_ids | (checkpoint.eos_ids if checkpoint else frozenset())
        length = max_seq_len or model.config.max_position_embeddings
        return LLaMA(model, tokenizer, eos_ids, length, max_batch_size, build_decode_step(model, compile))

    def text_completion(
        self,
        prompts: Sequence[str],
        temperature: float = 0.6,
        top_p: float = 0.9,
        max_gen_len: int | None = None,
        seed: int | None = None,
    ) -> tuple[list[list[int]], list[str]]:
        """Each prompt followed by its continuation, as token ids and as text. Temperature 0 is greedy."""
        if isinstance(prompts, str) or not all(isinstance(prompt, str) for prompt in prompts):
            raise InputError("prompts must be a list of strings")
        encoded = [self.tokenizer.encode(prompt) for prompt in prompts]
        outputs = self.generate(encoded, temperature, top_p, max_gen_len, seed)
        decode = self.tokenizer.decode
        # A continuation decoded alone would lose its leading space.
        texts = [
            prompt + decode(output)[len(decode(ids)) :]
            for prompt, ids, output in zip(prompts, encoded, outputs, strict=True)
        ]
        return outputs, texts

    @torch.inference_mode()
    def generate(
        self,
        prompts: list[list[int]],
        temperature: float = 0.6,
        top_p: float = 0.9,
        max_gen_len: int | None = None,
        seed: int | None = None,
    ) -> list[list[int]]:
        """Continue each prompt until end-of-text (not returned), `max_gen_len` or `max_seq_len`."""
        self._validate_request(prompts, temperature, top_p, max_gen_len)
        max_new_tokens = self.max_seq_len if max_gen_len is None else max_gen_len
        remaining_tokens = [min(max_new_tokens, self.max_seq_len - len(prompt)) for prompt in prompts]
        outputs = [list(prompt) for prompt in prompts]
        steps = self._sample_tokens(prompts, max(remaining_tokens), temperature, top_p, seed)
        asynchronous = self.step is not None and self.model.norm.weight.is_cuda
        for column in _read_asynchronously(steps) if asynchronous else (tokens[:, 0].tolist() for tokens in steps):
            for row, token in enumerate(column):
                if remaining_tokens[row] and token not in self.eos_ids:
                    outputs[row].append(token)
                    remaining_tokens[row] -= 1
                else:
                    remaining_tokens[row] = 0
            if not any(remaining_tokens):
                break
        return outputs

    def _sample_tokens(
        self, prompts: list[list[int]], token_count: int, temperature: float, top_p: float, seed: int | None
    ) -> Iterator[Tensor]:
        """Yield the next token of every prompt, as a tensor [B, 1] on the device, `token_count` times."""
        device = self.model.norm.weight.device
        generator = None if seed is None else torch.Generator(device).manual_seed(seed)
        # Left padding aligns the ends of the prompts, so one call prefills all of them.
        width = max(map(len, prompts))
        padding_lengths = [width - len(prompt) for prompt in prompts]
        padding = torch.tensor(padding_lengths, device=device) if any(padding_lengths) else None
        tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        decoder = Decoder(self.model, len(prompts), padding, self.step)
        for _ in tqdm(range(token_count), desc="generating", unit="token", leave=False, disable=None):
            tokens = sample(decoder(tokens, last_only=True)[:, -1], temperature, top_p, generator)
            yield tokens

    def _validate_request(
        self, prompts: list[list[int]], temperature: float, top_p: float, max_gen_len: int | None
    ) -> None:
        if not prompts:
            raise InputError("the list of prompts is empty")
        if len(prompts) > self.max_batch_size:
            raise InputError(f"{len(prompts)} prompts exceed max_batch_size={self.max_batch_size}")
        if not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be finite and >= 0, got {temperature}")
        if not 0 < top_p <= 1:
            raise InputError(f"top_p must be > 0 and <= 1, got {top_p}")
        if max_gen_len is not None and max_gen_len < 0:
            raise InputError(f"max_gen_len must be >= 0, got {max_gen_len}")
        vocab_size = self.model.config.vocab_size
        for index, prompt in enumerate(prompts, 1):
            if not prompt:
                raise InputError(f"prompt {index} is empty, and this tokenizer adds no start token")
            if len(prompt) > self.max_seq_len:
                raise InputError(f"prompt {index} has {len(prompt)} tokens, more than max_seq_len={self.max_seq_len}")
            if not all(0 <= token < vocab_size for token in prompt):
                raise InputError(f"prompt {index} has ids outside vocab_size={vocab_size}; check the tokenizer")


def _read_asynchronously(steps: Iterator[Tensor]) -> Iterator[list[int]]:
    """Yield the tokens of each step from a GPU, waiting for a group of steps only after the next group is queued."""
    transfers: deque[tuple[Tensor, torch.cuda.Event]] = deque()
    while (group := list(islice(steps, STEPS_PER_READ))) or transfers:
        if group:
            host_tokens = torch.cat(group, 1).to("cpu", non_blocking=True)
            transfers.append((host_tokens, torch.cuda.current_stream(group[0].device).record_event()))
        if len(transfers) > 1 or not group:
            host_tokens, event = transfers.popleft()
            event.synchronize()
            yield from host_tokens.T.tolist()
