"""Projections of the logits onto what a subject reports. Exact and emulated oracle runs go through the same one."""

import numpy as np

from oracles import Rounding
from verify_llama.contract.calls import MIN_LOGPROB, CallSequence, Logprobs


def project_logits(sequence: CallSequence, logits: np.ndarray, rounding: Rounding) -> np.ndarray:
    """The oracle's counterpart of the subject's output for `sequence`, given logits [row_count, vocab]."""
    reported = sequence.logprobs
    if reported is None:
        return logits if sequence.checked_ids is None else logits[:, sequence.checked_ids]
    shifted = logits - logits.max(-1, keepdims=True)
    log_total = np.log(rounding.round_activation(np.exp(shifted).sum(-1, keepdims=True), logits.shape[-1]))
    selected = np.take_along_axis(shifted, reported.ids, -1)
    logprobs = rounding.round_activation(selected - log_total).clip(MIN_LOGPROB)
    if not reported.is_top_k:
        return logprobs
    # One more column equals the subject's lowest value unless an omitted token belonged above that.
    np.put_along_axis(shifted, reported.ids, -np.inf, -1)
    best_omitted = rounding.round_activation(shifted.max(-1, keepdims=True) - log_total)
    # `fmax` keeps a subject's NaN out of the oracle's output, where it would look like an ill-conditioned case.
    return np.hstack([logprobs, np.fmax(best_omitted, get_observed_values(reported)[:, -1:])])


def get_observed_values(reported: Logprobs) -> np.ndarray:
    """The subject's side of `project_logits`."""
    values = reported.values.clip(MIN_LOGPROB)
    return np.hstack([values, values.min(-1, keepdims=True)]) if reported.is_top_k else values
