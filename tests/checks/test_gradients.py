"""Gradient checks of ops, of the training step and of a loaded model. `selftest --gradients` runs every mutant."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch.nn import functional as F

import verify_llama
from llama_impl.checkpoint import open_checkpoint
from verify_llama import Limits, Parts
from verify_llama.checks import coverage, gradients
from verify_llama.checks.session import open_session
from verify_llama.diagnosis.catalog.gradients import GRADIENT_FAULTS
from verify_llama.selftest.runner import run_subject
from verify_llama.selftest.training_model import FusedTraining, ReplaceBackward, TrainingModel
from verify_llama.selftest.training_mutants import TRAINING_MUTANTS, map_gradient
from verify_llama.subjects.builtin import llama_impl
from verify_llama.subjects.executors.in_process import InProcessExecutor

NAMED_MUTANTS = [name for name, mutant in TRAINING_MUTANTS.items() if mutant.cause]
OTHER_MUTANTS = ["norm-variance-detached-in-one-layer", "rope-backward-interleaved", "residual-gradient-lost"]


def check_parts(dtype="float32", limits=None, **parts):
    """Only the gradient checks."""
    session = open_session(InProcessExecutor(None, limits=limits, parts=Parts(**parts)), dtype)
    return gradients.check_gradients(session).build_report("subject", {}, {})


def summarize_findings(report):
    return [(finding.block, finding.direction, finding.probe, finding.cause_id) for finding in report.findings]


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float(), labels)


def linear_cross_entropy(x, weight, labels):
    return cross_entropy(F.linear(x.float(), weight.float()).to(x.dtype), labels)


@pytest.mark.parametrize("name", [*NAMED_MUTANTS, *OTHER_MUTANTS, "documents-split-one-late"])
def test_mutant_is_diagnosed_in_bfloat16(name):
    result = run_subject(name, "bfloat16", 0, "cpu", False)
    assert result.found == [result.expected] and result.is_direction_correct


def test_every_known_fault_of_the_training_step_has_a_mutant():
    causes = {TRAINING_MUTANTS[name].cause for name in NAMED_MUTANTS}
    assert {fault.name for fault in GRADIENT_FAULTS} - causes == {"upstream-gradient-ignored"}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("train-llama_impl", "float32"),
        ("transformers-train-checkpointing", "float32"),
        ("train-fused", "bfloat16"),
        ("train-no-upcast", "bfloat16"),
    ],
)
def test_correct_training_step_passes(name, dtype):
    assert run_subject(name, dtype, 0, "cpu", False).verdict == "pass"


def test_correct_ops_pass():
    ops = {name: getattr(llama_impl, name) for name in ("norm", "rope", "attention", "swiglu")}
    report = check_parts(**ops, cross_entropy=cross_entropy, linear_cross_entropy=linear_cross_entropy)
    assert report.verdict == "pass" and not report.not_checked
    assert len(report.checks) == sum(spec.part != "train" for spec in gradients.GRADIENT_SPECS.values())


def test_interleaved_rope_passes():
    def rope(x, positions, config):
        rotated = llama_impl.rope(x.unflatten(-1, (-1, 2)).mT.flatten(-2), positions, config)
        return rotated.unflatten(-1, (2, -1)).mT.flatten(-2)

    assert check_parts(rope=rope, rope_layout="meta").verdict == "pass"


def norm_that_ignores_strides(x, weight, eps):
    return map_gradient(llama_impl.norm(x, weight, eps), lambda g: g.as_strided(g.shape, x.stride()))


def cross_entropy_without_upstream(logits, labels):
    return map_gradient(cross_entropy(logits, labels), torch.ones_like)


def cross_entropy_that_divides_by_zero(logits, labels):
    losses = F.cross_entropy(logits, labels.clamp(min=0), reduction="none")
    return (losses * (labels >= 0)).sum() / (labels >= 0).sum()


def cross_entropy_of_one_block(logits, labels):
    def backward(gradient, logits):
        with torch.enable_grad():
            (result,) = torch.autograd.grad(cross_entropy(logits.requires_grad_(), labels), logits, gradient)
        return [result.index_fill(1, torch.arange(logits.shape[1])[65536:], 0)]

    return ReplaceBackward.apply(lambda logits: cross_entropy(logits, labels), backward, logits)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"norm": norm_that_ignores_strides}, ("norm", "backward", "grad-norm-strided", None)),
        (
            {"norm": lambda x, weight, eps: llama_impl.norm(x, weight.detach(), eps)},
            ("norm", "backward", "grad-norm-ordinary", None),
        ),
        (
            {"cross_entropy": cross_entropy_without_upstream},
            ("loss", "backward", "grad-cross-entropy-ordinary", "upstream-gradient-ignored"),
        ),
        (
            {"cross_entropy": lambda logits, labels: F.cross_entropy(logits, labels, reduction="none").mean()},
            ("loss", "forward", "grad-cross-entropy-ignored", "mean-over-ignored"),
        ),
        (
            {"cross_entropy": cross_entropy_that_divides_by_zero},
            ("loss", "backward", "grad-cross-entropy-all-ignored", None),
        ),
        ({"cross_entropy": cross_entropy_of_one_block}, ("loss", "backward", "grad-cross-entropy-vocabulary", None)),
        (
            {"linear_cross_entropy": lambda x, weight, labels: linear_cross_entropy(x, weight.detach(), labels)},
            ("loss", "backward", "grad-linear-cross-entropy-ordinary", None),
        ),
    ],
)
def test_faulty_op_is_diagnosed(parts, expected):
    assert summarize_findings(check_parts(**parts)) == [expected]


def test_command_line(cli, tmp_path):
    source = """import torch, verify_llama
def norm(x, weight, eps): return weight * x * (x.detach().square().mean(-1, keepdim=True) + eps).rsqrt()
PARTS = verify_llama.Parts(norm=norm)"""
    (tmp_path / "mine.py").write_text(source)
    assert "gradients not checked" in verify_llama.assert_conforms(tmp_path / "mine.py").summary
    completed = cli("check", "--impl", tmp_path / "mine.py", "--gradients", "--json", tmp_path / "report.json")
    assert completed.status == 1 and "norm, backward pass: the variance is treated as a constant" in completed.out
    (finding,) = verify_llama.Report.read_json(tmp_path / "report.json").findings
    assert finding.direction == "backward" and finding.reproduce.endswith(f"--probe {finding.probe}")
    assert verify_llama.check(tmp_path / "mine.py", probe=finding.probe).verdict == "fail"


def test_a_wrong_forward_pass_stays_one_finding():
    parts = Parts(norm=lambda x, weight, eps: llama_impl.norm(x, weight, 1e-3))
    (finding,) = verify_llama.check(None, parts=parts, gradients=True).findings
    assert finding.direction is None and "grad-norm-tiny" in finding.shown_by


def test_no_gradient_to_check_is_inconclusive():
    assert "no gradient could be checked" in check_parts(norm=lambda x, weight, eps: x, numpy=True).inconclusive


def test_an_insensitive_batch_is_inconclusive():
    """With one label for each sequence, only the first position has a gradient, and RoPE does not rotate it."""
    assert "would have passed too" in check_parts(train=TrainingModel, limits=Limits(max_len=2)).inconclusive


def test_unsupported_packing_is_listed():
    class Unpacked(FusedTraining):
        def __call__(self, tokens, labels, position_ids):
            if not position_ids[:, 1:].all():
                raise NotImplementedError("no packing")
            return super().__call__(tokens, labels, position_ids)

    report = check_parts(train=Unpacked)
    assert report.verdict == "pass" and report.group_skips_by_reason() == {"no packing": ["train-packed"]}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (1.0, "expected (loss, {name: gradient})"),
        ((torch.ones(3), {}), "not a scalar"),
        ((1.0, {"norm.weight": torch.ones(3)}), "named 'norm.weight'"),
        ((1.0, {"model.norm.weight": torch.ones(3)}), "gradient of model.norm.weight, step returned shape [3]"),
    ],
)
def test_invalid_step_result_is_one_finding(result, message):
    (finding,) = check_parts(train=lambda case: lambda *arrays: result).findings
    assert message in finding.problem


@pytest.fixture
def loaded_model(shared_model):
    return transformers.AutoModelForCausalLM.from_pretrained(shared_model, dtype=torch.float32)


def test_loaded_model_passes_and_is_left_unchanged(loaded_model):
    norm, head, hook_calls = loaded_model.model.norm, loaded_model.lm_head, []
    norm.train().weight.requires_grad_(False)
    head.weight.grad = torch.ones_like(head.weight)
    head.weight.register_post_accumulate_grad_hook(hook_calls.append)

    def get_state():
        parameters = [(id(p), p.requires_grad, id(p.grad), p.sum().item()) for p in loaded_model.parameters()]
        return parameters, [module.training for module in loaded_model.modules()]

    state, report = get_state(), verify_llama.assert_conforms(loaded_model, gradients=True)
    assert "gradients not checked" not in report.summary and len(report.group_checks()["gradients"]) == 2
    assert get_state() == state and head.weight.grad.eq(1).all() and not hook_calls


def test_loaded_model_with_a_wrong_backward_pass(loaded_model):
    loaded_model.model.layers[0].mlp.act_fn.forward = lambda x: x * x.detach().sigmoid()
    (finding,) = verify_llama.check(loaded_model, gradients=True).findings
    assert (finding.block, finding.layer, finding.direction) == ("ffn", 0, "backward")
    assert finding.reproduce == "verify_llama.check(model, gradients=True)"


def test_a_model_without_a_training_step_has_unchecked_gradients(shared_model):
    session = open_session(InProcessExecutor(llama_impl.load, parts=Parts(norm=llama_impl.norm)), "float32")
    results = gradients.check_gradients(session)
    assert "gradients of norm only" in coverage.describe_scope(session, results)
    (finding,) = coverage.check_required_features(session, results, ["gradients"], gradients=True).findings
    assert "gradients=True" in finding.reproduce
    assert gradients.check_checkpoint_gradients(session, open_checkpoint(shared_model), None).inconclusive_reasons


def test_checkpoint_steps_stay_within_limits(shared_model):
    class Limited(TrainingModel):
        def __call__(self, tokens, *arrays):
            assert len(tokens) == 1 and tokens.shape[1] <= 12
            return super().__call__(tokens, *arrays)

    executor = InProcessExecutor(None, limits=Limits(max_batch=1, max_len=12), parts=Parts(train=Limited))
    results = gradients.check_checkpoint_gradients(
        open_session(executor, "float32"), open_checkpoint(shared_model), None
    )
    assert [check.passed for check in results.checks] == [True, True]


def test_gradients_are_rejected_with_a_config(shared_model):
    with pytest.raises(verify_llama.InputError, match="--gradients"):
        verify_llama.check(config=shared_model, gradients=True)


def test_another_family_is_not_checked(shared_model):
    checkpoint = open_checkpoint(shared_model)
    checkpoint.config = replace(checkpoint.config, final_logit_softcapping=30.0)
    results = gradients.check_checkpoint_gradients(
        open_session(InProcessExecutor("llama_impl"), "float32"), checkpoint, None
    )
    assert "final_logit_softcapping" in results.not_checked[0].reason and results.inconclusive_reasons
