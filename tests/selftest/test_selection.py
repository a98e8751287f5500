import pytest

from llama_impl.errors import InputError
from verify_llama.selftest.model import build_variant
from verify_llama.selftest.runner import select_subjects


def test_subjects_are_selected_by_name_or_glob():
    assert select_subjects(["gelu", "eps-a", "eps-b", "relu"], ["eps-*", "gelu"]) == ["gelu", "eps-a", "eps-b"]


def test_pattern_without_a_match_is_an_error():
    with pytest.raises(InputError, match="'silu'"):
        select_subjects(["gelu"], ["gelu", "silu"])


def test_variant_rejects_an_unknown_method():
    with pytest.raises(ValueError, match="no_such_method"):
        build_variant("typo", no_such_method=print)
