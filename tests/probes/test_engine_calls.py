"""The declared capabilities: rollback, and batches whose sequences are at different positions."""

import numpy as np
import pytest
import torch

import verify_llama
from verify_llama import Limits
from verify_llama.selftest.model import Model


class Engine:
    """Each row has its own model and cache."""

    def __init__(self, case, load=Model):
        self.rows = [load(case) for _ in range(case.max_batch)]

    def __call__(self, tokens, start_pos):
        positions = self.get_positions(np.broadcast_to(start_pos, len(tokens)))
        outputs = []
        for row, row_tokens, position in zip(self.rows, tokens, positions.tolist(), strict=False):
            row.cache = {layer: self.truncate_cache(pair, position) for layer, pair in row.cache.items()}
            outputs.append(row(row_tokens[None], position))
        return torch.cat(outputs)

    def get_positions(self, start_pos):
        return start_pos

    def truncate_cache(self, pair, length):
        return tuple(tensor[:, :, :length] for tensor in pair)


class KeepsRejectedTokens(Engine):
    def truncate_cache(self, pair, length):
        return pair


class UsesLongestPosition(Engine):
    def get_positions(self, start_pos):
        return np.full_like(start_pos, start_pos.max())


@pytest.mark.parametrize("limits", [{}, {"max_chunk": 1}])
@pytest.mark.parametrize(
    ("probe", "faulty"), [("cache-rollback", KeepsRejectedTokens), ("cache-ragged", UsesLongestPosition)]
)
def test_engine_calls(probe, faulty, limits):
    options = {"probe": probe, "limits": Limits(rollback=True, ragged_batches=True, **limits)}
    assert [check.passed for check in verify_llama.check(Engine, **options).checks] == [True]
    assert [finding.block for finding in verify_llama.check(faulty, **options).findings] == ["kv_cache"]


@pytest.mark.parametrize("probe", ["cache-rollback", "rope-rollback", "window-rollback"])
def test_llama_impl_rolls_back(probe):
    assert [check.passed for check in verify_llama.check("llama_impl", probe=probe).checks] == [True]


def test_undeclared_capability_is_listed_as_not_checked():
    report = verify_llama.check(Model, probe="rope-ragged")
    assert [skipped.reason for skipped in report.not_checked] == ["LIMITS does not set ragged_batches"]
