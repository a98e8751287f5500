"""The AOTInductor decode step: the model's own modules, compiled as three programs, one of which serves every layer."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from llama_impl.errors import InputError
from llama_impl.kernels.cpu import KEY_BLOCK, MAX_GEMV_ROWS, ONLY_AVX2
from llama_impl.model import KVCache, Positions, Transformer, attention_mask, rope_rotation
from llama_impl.runtime.aot import MAX_CACHE_LENGTH, Program, compile_function
from llama_impl.runtime.cuda_graph import GraphRecorder
from llama_impl.runtime.decoder import BoundStep

TYPICAL_CACHE_LENGTH = 8 * KEY_BLOCK  # the compiler tunes for this capacity
CHUNK_SIZE = MAX_GEMV_ROWS
# Eager prefill is as fast for longer prompts, and wider instruction sets have faster library kernels.
MAX_PROMPT_LENGTH = 3 * CHUNK_SIZE if ONLY_AVX2 else 1


class CompiledStep:
    """Compiled on the first use of each batch size. Neither the position nor the cache capacity is compiled in.

    On a CPU, a short prompt runs through the layer program too, CHUNK_SIZE tokens at a time: its eager prefill would
    cost as much as eight decode steps.
    """

    def __init__(self, model: Transformer) -> None:
        self._model, self._head = model, nn.Sequential(model.norm, model.lm_head)
        self._embedding_weights, self._head_weights = _get_weights(model.embed_tokens), _get_weights(self._head)
        self._layer_weights = [_get_weights(layer) for layer in model.layers]
        # Layers differ only in their window, which reaches the layer program as its mask.
        self._windows = list(dict.fromkeys(model.windows))
        self._mask_indices = [self._windows.index(window) for window in model.windows]
        self._device = model.norm.weight.device
        self._recorder = GraphRecorder(self._device) if self._device.type == "cuda" else None
        self._get_programs = functools.cache(self._compile_programs)

    def bind(self, cache: list[KVCache], padding: Tensor | None) -> BoundStep:
        batch_size, _, capacity, _ = cache[0].keys.shape
        if capacity % KEY_BLOCK:  # the compiled code validates nothing
            raise ValueError(f"the cache capacity must be a multiple of {KEY_BLOCK}, got {capacity}")
        if capacity > MAX_CACHE_LENGTH:
            raise InputError(f"compile supports at most {MAX_CACHE_LENGTH} tokens")
        static_tokens, static_slot, static_padding = _create_step_inputs(batch_size, 1, self._device)
        if padding is not None:
            static_padding.copy_(padding)
        shared_inputs = [static_padding, cache[0].keys, *self._embedding_weights]

        def run_layers(program: Program, slots: Tensor, x: Tensor, cos: Tensor, sin: Tensor, *masks: Tensor) -> Tensor:
            for mask_index, layer_cache, weights in zip(self._mask_indices, cache, self._layer_weights, strict=True):
                [x] = program([x, cos, sin, masks[mask_index], slots, *layer_cache, *weights])
            return x

        def run_prompt(tokens: Tensor, start_pos: int) -> Tensor:
            count, program = tokens.shape[1], self._get_programs(batch_size, CHUNK_SIZE)[0]
            slots = torch.arange(start_pos, start_pos + count)
            inputs, outputs = self._embed_tokens(tokens, slots, *shared_inputs), []
            # The last chunk is filled with copies of the last token, which write the same values to the same slot.
            for rows in torch.arange(count + -count % CHUNK_SIZE).clamp(max=count - 1).split(CHUNK_SIZE):
                outputs.append(run_layers(program, slots[rows], *(x.index_select(-2, rows) for x in inputs)))
            return torch.cat(outputs, 1)[:, :count]

        def run_token() -> Tensor:
            embed_tokens, run_layer, compute_logits = self._get_programs(batch_size, 1)
            x = run_layers(run_layer, static_slot, *embed_tokens([static_tokens, static_slot, *shared_inputs]))
            return compute_logits([x, *self._head_weights])[0]

        run_step = self._recorder.wrap_function(run_token, batch_size) if self._recorder else run_token

        def step(tokens: Tensor, start_pos: int, last_only: bool) -> Tensor:
            if tokens.shape[1] > (MAX_PROMPT_LENGTH if batch_size == 1 and tokens.is_cpu else 1):
                return self._model(tokens, start_pos, cache, padding, last_only)
            if tokens.shape[1] > 1:
                compute_logits = self._get_programs(batch_size, 1)[-1]
                rows = run_prompt(tokens, start_pos).split(1, 1)[-1 if last_only else 0 :]
                return torch.cat([compute_logits([x.clone(), *self._head_weights])[0] for x in rows], 1)
            static_tokens.copy_(tokens)
            static_slot.fill_(start_pos)
            with torch.cuda.device_of(tokens):
                return run_step()

        return step

    def _embed_tokens(
        self, tokens: Tensor, slots: Tensor, padding: Tensor, keys: Tensor, *weights: Tensor
    ) -> list[Tensor]:
        masks = [attention_mask(slots, keys.shape[2], window, padding) for window in self._windows]
        x = _call_module(self._model.embed_tokens, weights, tokens)
        return [x, *rope_rotation(self._model.config, slots - padding[:, None]), *masks]

    def _run_layer(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, *inputs: Tensor) -> list[Tensor]:
        slots, keys, values, *weights = inputs
        positions = Positions(slots, keys.shape[2], (cos, sin), mask)
        return [_call_module(self._model.layers[0], weights, x, positions, KVCache(keys, values))]

    def _compute_logits(self, x: Tensor, *weights: Tensor) -> list[Tensor]:
        return [_call_module(self._head, weights, x)]

    @torch.inference_mode(False)  # tracing does not support inference mode
    def _compile_programs(self, batch_size: int, token_count: int) -> list[Program]:
        """The embedding, layer and head programs. For a prompt chunk, only the layer program."""
        config, dtype = self._model.config, self._model.norm.weight.dtype
        tokens, slots, padding = _create_step_inputs(batch_size, token_count, self._device)
        shape = (batch_size, config.num_key_value_heads, TYPICAL_CACHE_LENGTH, config.head_dim)
        keys, values = (torch.zeros(shape, dtype=dtype, device=self._device) for _ in range(2))
        cache_key = f"{config} {dtype}"
        embedding_inputs = [tokens, slots, padding, keys, *self._embedding_weights]
        x, cos, sin, mask, *_ = self._embed_tokens(*embedding_inputs)
        layer_inputs = [x, cos, sin, mask, slots, keys, values, *self._layer_weights[0]]
        layer_program = compile_function(self._run_layer, layer_inputs, {3: 3, 5: 2, 6: 2}, cache_key)
        if token_count > 1:
            return [layer_program]
        embedding_program = compile_function(self._embed_tokens, embedding_inputs, {3: 2}, cache_key)
        head_program = compile_function(self._compute_logits, [x, *self._head_weights], {}, cache_key)
        return [embedding_program, layer_program, head_program]


def _create_step_inputs(batch_size: int, token_count: int, device: torch.device) -> list[Tensor]:
    """Tokens [B, N], their slots [N] and the padding [B]."""
    return [
        torch.zeros(shape, dtype=torch.int64, device=device)
        for shape in ((batch_size, token_count), token_count, batch_size)
    ]


def _get_named_weights(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _get_weights(module: nn.Module) -> list[Tensor]:
    return [weight.detach() for weight in _get_named_weights(module).values()]


def _call_module(module: nn.Module, weights: Sequence[Tensor], *inputs: object) -> Tensor:
    """Call `module` with `weights`, which makes them inputs of the compiled program and not constants in it."""
    return torch.func.functional_call(module, dict(zip(_get_named_weights(module), weights, strict=True)), inputs)
