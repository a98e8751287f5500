import numpy as np
import pytest
import torch

from llama_impl import InputError, LLaMA
from llama_impl.checkpoint import open_checkpoint
from llama_impl.runtime.decoder import Decoder
from llama_impl.sampling import sample
from oracles import Precision
from oracles.sampling import compute_token_distribution
from verify_llama.checks.checkpoint import compare_greedy_tokens

PROMPTS = ["The lighthouse at the end of the harbour wall", "Ships", "Today the lamp"]


@pytest.fixture
def llama(shared_model, pytestconfig):
    model = LLaMA.build(shared_model, max_seq_len=128, max_batch_size=3, device=pytestconfig.getoption("llama_device"))
    model.eos_ids = frozenset()
    return model


def test_unequal_prompts_each_get_their_own_greedy_text(llama, shared_model):
    tokens, texts = llama.text_completion(PROMPTS, temperature=0, max_gen_len=70)  # so the cache has to grow
    for prompt, ids, text in zip(PROMPTS, tokens, texts, strict=True):
        start = llama.tokenizer.encode(prompt)
        assert ids[: len(start)] == start and len(ids) == len(start) + 70 and text.startswith(prompt)
        assert not compare_greedy_tokens(open_checkpoint(shared_model), len(start), ids, Precision()).failed


def test_a_seed_repeats_and_leaves_the_global_generator_alone(llama):
    before = torch.get_rng_state()
    first, again, other = (llama.text_completion(PROMPTS, 1.0, max_gen_len=8, seed=seed) for seed in (1, 1, 2))
    assert first == again != other and torch.equal(before, torch.get_rng_state())


def test_end_of_text_stops_only_its_own_row(llama):
    prompts = [[1, 5, 6], [1, 7]]
    free = llama.generate(prompts, temperature=0, max_gen_len=6)
    llama.eos_ids = frozenset({free[0][5]})
    assert free[0][5] not in free[0][3:5] + free[1]
    assert llama.generate(prompts, temperature=0, max_gen_len=6) == [free[0][:5], free[1]]


def test_each_row_stops_at_max_seq_len(llama):
    assert list(map(len, llama.generate([[3] * 128, [3] * 120], temperature=0))) == [128, 128]


@pytest.mark.parametrize(("temperature", "top_p"), [(0.7, 0.9), (1.5, 1.0), (1.0, 0.3)])
def test_samples_follow_the_oracles_distribution(temperature, top_p):
    from scipy.stats import chisquare

    logits = np.random.default_rng(0).normal(size=12)
    drawn = sample(torch.tensor(logits).expand(20000, -1), temperature, top_p, torch.Generator().manual_seed(0))
    counts, expected = np.bincount(drawn.ravel(), minlength=12), compute_token_distribution(logits, temperature, top_p)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], 20000 * expected[expected > 0]).pvalue > 1e-4


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "empty"),
        ("one string", {}, "list of strings"),
        (["a"] * 4, {}, "max_batch_size"),
        (["word " * 200], {}, "max_seq_len"),
        (["a"], {"temperature": -1}, "temperature"),
        (["a"], {"top_p": 0}, "top_p"),
    ],
)
def test_bad_requests(llama, prompts, options, message):
    with pytest.raises(InputError, match=message):
        llama.text_completion(prompts, **options)


def test_random_weights_need_no_weight_file(model):
    (model / "model.safetensors").unlink()
    llama = LLaMA.build(model, load_model=False, dtype=torch.bfloat16)
    assert llama.model.norm.weight.dtype == torch.bfloat16
    assert len(llama.generate([[1, 2]], max_gen_len=3)[0]) == 5


def test_generate_command(cli, shared_model, llama):
    finished = cli("generate", "--ckpt", shared_model, "Ships", "--max-gen-len", 0)
    assert (finished.status, finished.out) == (0, "Ships\n")
    assert len(cli("generate", "--ckpt", shared_model, "Ships", "--seed", 1, "--quantize", "int8").out) > 20
    cli("generate", "--ckpt", shared_model, "Ships", "--device", "cuda:99").assert_refused("cuda:99")
    cli("generate", "--ckpt", shared_model, "Ships", "--quantize", "int3").assert_refused("int3")
    cli("generate", "--ckpt", shared_model, "word " * 9, "--max-seq-len", 4).assert_refused("max_seq_len")


@pytest.mark.parametrize(("temperature", "top_p"), [(1e-50, 0.9), (1e-50, 1.0), (1.0, 1e-50)])
def test_values_below_float32_range_are_greedy(temperature, top_p):
    logits = torch.tensor([[0.5, 3.0, -torch.inf, 2.0]])
    assert sample(logits, temperature, top_p, None).item() == 1


def test_rollback_discards_the_later_tokens(llama):
    tokens = torch.arange(24, device=llama.model.norm.weight.device).view(2, 12)
    decoder = Decoder(llama.model, 2)
    decoder(torch.cat([tokens[:, :7], tokens[:, :4]], 1))
    decoder.truncate_cache(7)
    torch.testing.assert_close(decoder(tokens[:, 7:]), llama.model(tokens)[:, 7:], atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="start_pos"):
        decoder.truncate_cache(13)
