"""The tokens and call sequences of probes."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from llama_impl.config import Config
from verify_llama.contract.calls import CallSequence
from verify_llama.probes.weights import FIRST_TOKEN, LEVEL_COUNT, ZERO_TOKEN

MAX_FULLY_CHECKED_LENGTH, SAMPLED_POSITION_COUNT = 600, 48
BATCH_PERIOD, SEGMENT_LENGTH = 7, 61
InputGenerator = Callable[[Config, np.random.Generator], list[CallSequence]]


def create_rng(seed: int, name: str) -> np.random.Generator:
    """Seeded by name too, so that a probe is the same whichever others run."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def make_steps(count: int) -> list[int]:
    return [1] * count


def generate_call_sequence(
    config: Config, rng: np.random.Generator, batch: int, chunk_sizes: Sequence[int]
) -> CallSequence:
    length = sum(chunk_sizes)
    tokens = rng.integers(0, config.vocab_size, (batch, length))
    if length > 12:  # ids that implementations treat specially, and a repeat
        tokens[0, 2:9] = [0, 1, 2, config.vocab_size - 1, 0, *tokens[0, [9, 9]]]
    if batch > 1 and length > 1:  # as padding would look, on either side
        tokens[1, 0], tokens[-1, -1] = 0, 2
    if length <= MAX_FULLY_CHECKED_LENGTH:
        return CallSequence.from_tokens(tokens, chunk_sizes)
    # A long sequence is checked on either side of each call boundary and power of two, and at random positions.
    edges = np.concatenate([np.cumsum(chunk_sizes), 2 ** np.arange(1, 20)])
    positions = np.concatenate([edges - 1, edges, edges + 1, rng.integers(0, length, SAMPLED_POSITION_COUNT)])
    return CallSequence.from_tokens(tokens, chunk_sizes, positions)


def make_calls(*sequences: Sequence[int], batch: int | Sequence[int] = 3) -> InputGenerator:
    """One call sequence for each list of chunk sizes, run in order on the same loaded model."""
    batches = [batch] * len(sequences) if isinstance(batch, int) else batch
    return lambda config, rng: [
        generate_call_sequence(config, rng, size, chunk_sizes)
        for size, chunk_sizes in zip(batches, sequences, strict=True)
    ]


# Optimized code selects its kernel by the number of sequences, of new tokens, or their product.
EVERY_CALL_SHAPE = make_calls(
    *([1, 1, 2], [3, 1, 2], [4, 1, 16], [2, 1, 1], [8, 1], [2, 1], [2, 1], [1, 1], [33, 1, 64, 1], [229]),
    batch=[1, 2, 4, 7, 8, 16, 33, 67, 1, 5],
)


# Every row count up to 33 in one call, then every decode batch up to 12, each restarting after a smaller one's step.
EVERY_ROW_COUNT = make_calls(range(1, 34), *[[2, 1]] * 11, batch=range(1, 13))
# Engines keep state between calls: graphs captured for a recurring chunk size, staging buffers, partly filled pages.
IRREGULAR_CHUNKS = (7, *make_steps(45), 3, *[4] * 6, 1, *[2] * 6, 70, 1, 1, 135, 1, 5, *make_steps(19), 33, 1)


def generate_recurring_tokens(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    """Steps between chunks, with so few distinct ids that a call often repeats an earlier one."""
    sequence = generate_call_sequence(config, rng, 1, [2, *[1, 1, 2, 1, 3] * 8])
    return [replace(sequence, tokens=FIRST_TOKEN + rng.integers(0, 2, sequence.tokens.shape))]


def generate_batch_with_shared_prefix(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    """All rows start alike, so that an engine may attend to the prefix once and merge the results."""
    sequence = generate_call_sequence(config, rng, 3, [90, 1, 1, 4, 1])
    sequence.tokens[:, :70] = sequence.tokens[0, :70]
    return [sequence]


def make_tiled_calls(batch: int, chunk_sizes: Sequence[int]) -> InputGenerator:
    """A large batch that repeats BATCH_PERIOD sequences, which the oracle computes once each.

    The period is odd, so an index that wraps at a power of two reads another sequence.
    """

    def generate_inputs(config: Config, rng: np.random.Generator) -> list[CallSequence]:
        tokens, ends = rng.integers(0, config.vocab_size, (BATCH_PERIOD, sum(chunk_sizes))), np.cumsum(chunk_sizes)
        positions = np.concatenate([[0], ends - 1, rng.integers(0, ends[-1], 4)])
        return [CallSequence.from_tokens(tokens[np.arange(batch) % BATCH_PERIOD], chunk_sizes, positions)]

    return generate_inputs


def generate_many_rows(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    """Calls of 17,353 and 1,101 rows; neither count is a multiple of any tile size."""
    return [*make_tiled_calls(67, [259])(config, rng), generate_call_sequence(config, rng, 1, [1101, 1, 1])]


def make_segmented_calls(chunk_sizes: Sequence[int]) -> InputGenerator:
    """One long sequence that repeats each token SEGMENT_LENGTH times, checked at the end of each call.

    Every segment then adds its own term to attention's output. Independent tokens would average to a vector that
    barely changes when a range of keys is lost.
    """

    def generate_inputs(config: Config, rng: np.random.Generator) -> list[CallSequence]:
        ends = np.cumsum(chunk_sizes)
        tokens = rng.integers(0, config.vocab_size, ends[-1])[np.arange(ends[-1]) // SEGMENT_LENGTH]
        tokens[ends - 1] = rng.integers(0, config.vocab_size, len(ends))  # varied queries
        return [CallSequence.from_tokens(tokens[None], chunk_sizes, ends - 1)]

    return generate_inputs


def generate_every_token(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    ids = rng.permutation(config.vocab_size)
    return [CallSequence.from_tokens(np.resize(ids, (4, min(-(-len(ids) // 4), 128))))]


def generate_high_ids(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    ids = [257, 2049, 31999, 32000, 32767, 32768, 50257, 65535, 65536, 65537, config.vocab_size - 1, 0]
    return [CallSequence.from_tokens(np.array([ids]))]


def generate_few_distinct_tokens(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    """Values then do not cancel, so a 16-bit accumulator stagnates."""
    sequence = generate_call_sequence(config, rng, 1, [1024, 1024, 1024, 1023, 1])
    return [replace(sequence, tokens=3 + sequence.tokens % 4)]


def generate_sink_pairs(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    """ZERO_TOKEN and then one other token, in each sequence."""
    tokens = rng.integers(FIRST_TOKEN, config.vocab_size, (16, 2))
    tokens[:, 0] = ZERO_TOKEN
    return [CallSequence.from_tokens(tokens, (), np.array([1]))]


def make_ascending_levels(chunk_sizes: Sequence[int] = ()) -> InputGenerator:
    return lambda config, rng: [CallSequence.from_tokens(np.arange(LEVEL_COUNT)[None], chunk_sizes)]


def generate_shared_prefixes(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    """Prompts that a prefix cache could confuse: the same, extended, or with a start, middle or end in common."""
    a, b, c, d = rng.integers(0, config.vocab_size, (4, 1, 32))
    nearly_a = np.concatenate([a[:, :13], d[:, 13:14], a[:, 14:]], axis=1)
    prompts = [[a, b], [a, b], [a, b, c[:, :5]], [a, c], [d, c], [c, d], [nearly_a, b], [a[:, :9]]]
    sequences = [np.concatenate([*prompt, d[:, :2]], axis=1) for prompt in prompts]
    together = np.concatenate([sequences[index] for index in (0, 3, 0, 4)])
    decoded = [CallSequence.from_tokens(tokens, [tokens.shape[1] - 2, 1]) for tokens in (*sequences, together)]
    prefilled = [CallSequence.from_tokens(sequences[index]) for index in (0, 3, 4)]  # no decode step between these
    return decoded + prefilled


def make_calls_after_zero_tokens(count: int) -> InputGenerator:
    """One token, then tokens with a zero embedding, then `count` tokens in a separate call.

    Rotation changes neither a key at position 0 nor a zero key, so it does not matter when cached keys are rotated.
    """

    def generate_inputs(config: Config, rng: np.random.Generator) -> list[CallSequence]:
        sequences = []
        for cached in (config.max_position_embeddings + 4, 3 * config.max_position_embeddings):
            tokens = rng.integers(1, config.vocab_size, (8, cached + count))
            tokens[:, 1:cached] = 0
            sequences.append(CallSequence.from_tokens(tokens, [cached], cached + np.arange(count)))
        return sequences

    return generate_inputs


def make_calls_by_layer(chunk_sizes: Sequence[int]) -> InputGenerator:
    def generate_inputs(config: Config, rng: np.random.Generator) -> list[CallSequence]:
        depth = config.num_hidden_layers
        tokens = rng.integers(0, config.vocab_size // depth, (depth, sum(chunk_sizes))) * depth
        return [CallSequence.from_tokens(tokens + np.arange(depth)[:, None], chunk_sizes)]

    return generate_inputs


def make_rollback_calls(chunk_sizes: Sequence[int], draft_length: int) -> InputGenerator:
    return lambda config, rng: [replace(generate_call_sequence(config, rng, 3, chunk_sizes), draft_length=draft_length)]


def generate_ragged_calls(config: Config, rng: np.random.Generator) -> list[CallSequence]:
    """As in continuous batching: each row starts a new sequence after another number of calls."""
    sequence = generate_call_sequence(config, rng, 3, [9, 1, 1, 4, 1, 1, 3, *make_steps(6)])
    return [replace(sequence, padding=(11, 0, 16), is_ragged=True)]


def make_padded_calls(chunk_sizes: Sequence[int]) -> InputGenerator:
    return lambda config, rng: [replace(generate_call_sequence(config, rng, 4, chunk_sizes), padding=(0, 5, 1, 11))]
