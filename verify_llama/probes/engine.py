"""Request patterns that only a serving engine handles: concurrency, shared prefixes and long generations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from verify_llama.contract.completions import CompletionRequest
from verify_llama.probes.packed.plan import PackedPlan
from verify_llama.probes.packed.specs import EVERY_KEY
from verify_llama.probes.probe import Probe
from verify_llama.report.model import BLOCKS

PAGE_SIZE = 16  # the usual number of tokens in a block of a prefix cache
# (prompt length, generated tokens): requests join and leave the batch at different steps and positions.
CONCURRENT_SHAPES = ((3, 24), (33, 8), (17, 16), (1, 12), (70, 20), (130, 6), (48, 10), (9, 28))
LONG_GENERATION_LENGTH = 272
CONCURRENCY, PREFIX_HIT = "under concurrency", "on a prefix hit"


@dataclass(frozen=True, eq=False)
class Scenario:
    name: str
    description: str
    requests: Sequence[CompletionRequest]
    is_concurrent: bool = False
    is_conversation: bool = False  # each prompt is appended to the previous prompt and its generated tokens

    @property
    def conditions(self) -> tuple[str, ...]:
        """How it differs from the same requests sent one at a time to an empty cache."""
        return (CONCURRENCY,) * self.is_concurrent + (PREFIX_HIT,) * self.requests[0].reads_cache


def build_scenarios(
    draw_tokens: Callable[[int], np.ndarray], allowed_ids: np.ndarray | None, max_len: int, is_reduced: bool
) -> list[Scenario]:
    """The scenarios, in the order in which they must run. `is_reduced` is for a model whose oracle is slow."""

    def build_request(*segments: np.ndarray, token_count: int = 4, reads_cache: bool = True) -> CompletionRequest:
        token_count = min(token_count, max_len // 2)
        prompt = np.concatenate(segments)[: max_len - token_count]
        return CompletionRequest(prompt, token_count, reads_cache=reads_cache, allowed_ids=allowed_ids)

    page_count, request_count = (2, 4) if is_reduced else (4, len(CONCURRENT_SHAPES))
    boundary = page_count * PAGE_SIZE
    shared_prefix, other_page = draw_tokens(boundary + 6), draw_tokens(PAGE_SIZE)
    prefix_requests = [
        build_request(shared_prefix),
        build_request(other_page, draw_tokens(2)),
        build_request(
            other_page, shared_prefix[PAGE_SIZE:]
        ),  # each page is cached, but the later ones after another prefix
        build_request(shared_prefix[: boundary - 11], draw_tokens(14)),  # diverges inside a page
        build_request(shared_prefix[:boundary], draw_tokens(9)),  # diverges at the end of a page
        build_request(shared_prefix, draw_tokens(21)),
        build_request(shared_prefix[:boundary]),  # entirely cached
        build_request(shared_prefix[PAGE_SIZE:]),  # the same pages at other positions
    ][:request_count]
    shapes, turn_length = CONCURRENT_SHAPES[:request_count], min(PAGE_SIZE + 3, max_len // 7)
    concurrent_requests = [build_request(draw_tokens(n), token_count=count, reads_cache=False) for n, count in shapes]
    diverging_requests = [
        build_request(shared_prefix[: boundary - 5 * i], draw_tokens(3 + 7 * i), token_count=8) for i in range(4)
    ]
    turns = [build_request(draw_tokens(turn_length), token_count=turn_length) for _ in range(3)]
    generation_length = min(LONG_GENERATION_LENGTH // (4 if is_reduced else 1), max_len - 8)
    generation = CompletionRequest(draw_tokens(8), generation_length, allowed_ids=allowed_ids)
    extra_scenarios = [
        Scenario("conversation", "prompts that continue earlier replies", turns, is_conversation=True),
        Scenario(
            "concurrent-prefix", "concurrent requests that share a prefix", diverging_requests, is_concurrent=True
        ),
    ]
    return [
        Scenario("generation", f"{generation_length} generated tokens", [generation]),
        Scenario("prefix", "shared and diverging prefixes", prefix_requests),
        Scenario("concurrent", f"{len(shapes)} concurrent requests of unequal lengths", concurrent_requests, True),
        *(() if is_reduced else extra_scenarios),
        Scenario("repeat", "a request repeated after others", prefix_requests[:1]),
    ]


def build_packed_cases(plan: PackedPlan, rng: np.random.Generator) -> list[tuple[Probe, Scenario]]:
    """Each scenario, with a probe that has its name and its tokens."""

    def build_case(probe: Probe, scenario: Scenario) -> tuple[Probe, Scenario]:
        labels = {"name": scenario.name, "description": scenario.description}
        return replace(probe, component="kv_cache", role=None, **labels), scenario  # type: ignore[arg-type]

    probe = plan.get_probe("rope")  # sensitive to each key and to its position
    ids = np.unique(probe.call_sequences[0].tokens)
    probe = replace(probe, active_components=probe.active_components | {"kv_cache"})
    scenarios = build_scenarios(lambda count: rng.choice(ids, count), ids, plan.max_len, is_reduced=False)
    cases = [build_case(probe, scenario) for scenario in scenarios]
    if plan.checkpoint.config.num_hidden_layers > 1 and (slot := plan.slots.get((0, EVERY_KEY))):
        neutral_ids = np.unique(plan.get_probe("values").call_sequences[0].tokens)
        scenario = _build_context_scenario(slot.token_ids, neutral_ids, plan.max_len, rng)
        cases.insert(-1, build_case(replace(probe, active_components=frozenset(BLOCKS)), scenario))
    return cases


def _build_context_scenario(
    paired_ids: np.ndarray, neutral_ids: np.ndarray, max_len: int, rng: np.random.Generator
) -> Scenario:
    """Cached values that depend on their prefix, which those of a single active layer do not.

    The first layer averages the embeddings of `paired_ids`, whose second half negates the first. Neutral tokens after
    one of those carry it into the last layer's cache. Its negation follows, so that the first layer adds nothing to
    the checked tokens, and their output is the mean of the last layer's values. One pair cancels in any precision.
    """
    span_length = 4 * PAGE_SIZE if max_len >= 9 * PAGE_SIZE else PAGE_SIZE
    token, negated_token = paired_ids.reshape(2, -1)[:, -1:]
    start, middle, end = (rng.choice(neutral_ids, length) for length in (span_length - 1, span_length, 2))
    prompts = (
        [token, start, middle, negated_token],
        [negated_token, start, token],
        [negated_token, start, middle, token],
    )
    requests = [
        CompletionRequest(np.concatenate([*segments, end]), 6, False, True, neutral_ids) for segments in prompts
    ]
    return Scenario("prefix-context", "the same tokens after different prefixes", requests)
