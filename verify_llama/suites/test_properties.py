"""Metamorphic properties of any LLaMA. Hypothesis also draws the config, so a failure shrinks to the smallest model.

The docstrings in verify_llama.probes.properties say where each property holds. Dynamic RoPE scaling breaks the cache,
causality and position properties past the original context length, so every input here is shorter than that.
"""

import numpy as np
from hypothesis import strategies as st

from verify_llama.probes import properties
from verify_llama.pytest_plugin.strategies import chunk_sizes, configs


def draw_model(data, limits, **options):
    """The config, limits and generator with which the arguments of every model property begin."""
    config = data.draw(configs(limits, **options), label="config")
    return config, limits, np.random.default_rng(draw_integer(data, "seed", 0, 999))


def draw_integer(data, label, minimum, maximum):
    return data.draw(st.integers(minimum, maximum), label=label)


def draw_shifted_model(data, limits):
    """A one-layer model in which a token can move without attending to new values, and the shift."""
    arguments = draw_model(data, limits, exclude=["attention_bias", "mlp_bias", "tied"], max_layers=1)
    max_shift = min(properties.get_max_shift(arguments[0]), 400, (limits.max_len or 800) // 2)
    return arguments, draw_integer(data, "shift", 1, max_shift)


def draw_op(data, limits):
    config, _, rng = draw_model(data, limits, exclude=["gqa", "window"], max_layers=1)
    return config, rng


def test_cached_decoding_equals_recomputation(llama_checker):
    def draw_property(data, limits):
        arguments, sizes = draw_model(data, limits), data.draw(chunk_sizes(), label="chunk sizes")
        return properties.build_cache_property(*arguments, draw_integer(data, "batch size", 1, 3), sizes)

    llama_checker.assert_property_holds(draw_property)


def test_later_tokens_do_not_change_earlier_logits(llama_checker):
    def draw_property(data, limits):
        arguments = draw_model(data, limits)
        lengths = draw_integer(data, "prefix length", 1, 12), draw_integer(data, "suffix length", 1, 12)
        return properties.build_causality_property(*arguments, *lengths)

    llama_checker.assert_property_holds(draw_property)


def test_batch_rows_are_independent(llama_checker):
    def draw_property(data, limits):
        arguments, batch_size = draw_model(data, limits), draw_integer(data, "batch size", 2, 5)
        row, length = draw_integer(data, "row", 0, batch_size - 1), draw_integer(data, "length", 1, 12)
        return properties.build_batch_property(*arguments, batch_size, row, length)

    llama_checker.assert_property_holds(draw_property)


def test_repeat_kv_equals_copied_heads(llama_checker):
    def draw_property(data, limits):
        arguments = draw_model(data, limits, min_group_size=2)
        return properties.build_grouping_property(*arguments, draw_integer(data, "length", 1, 12))

    llama_checker.assert_property_holds(draw_property)


def test_rms_norm_ignores_scale(llama_checker):
    def draw_property(data, limits):
        arguments = draw_model(data, limits, exclude=["tied"])
        return properties.build_scale_property(*arguments, draw_integer(data, "log2 of scale", 1, 3))

    llama_checker.assert_property_holds(draw_property)


def test_scores_depend_only_on_relative_position(llama_checker):
    def draw_property(data, limits):
        arguments, shift = draw_shifted_model(data, limits)
        return properties.build_position_property(*arguments, draw_integer(data, "length", 2, 12), shift)

    llama_checker.assert_property_holds(draw_property)


def test_rope_keeps_length(llama_checker):
    def draw_property(data, limits):
        arguments, shift = draw_shifted_model(data, limits)
        return properties.build_length_property(*arguments, shift)

    llama_checker.assert_property_holds(draw_property)


def test_rope_part_scores_depend_only_on_relative_position(llama_checker):
    def draw_property(data, limits):
        arguments, length = draw_op(data, limits), draw_integer(data, "length", 2, 12)
        return properties.build_op_position_property(*arguments, length, draw_integer(data, "shift", 1, 4000))

    llama_checker.assert_property_holds(draw_property, "rope")


def test_rope_part_keeps_length(llama_checker):
    def draw_property(data, limits):
        return properties.build_op_length_property(*draw_op(data, limits), draw_integer(data, "start_pos", 0, 4000))

    llama_checker.assert_property_holds(draw_property, "rope")


def test_norm_part_ignores_scale(llama_checker):
    def draw_property(data, limits):
        return properties.build_op_scale_property(*draw_op(data, limits), draw_integer(data, "log2 of scale", 1, 8))

    llama_checker.assert_property_holds(draw_property, "norm")
