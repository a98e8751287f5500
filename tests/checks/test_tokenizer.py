import json

import pytest
from tokenizers import Tokenizer

import verify_llama
from tests.writers import edit_json
from verify_llama import Parts


def check_edited_tokenizer(edit_definition, **options):
    def load_tokenizer(directory):
        if not (directory / "tokenizer.json").exists():
            raise NotImplementedError("only tokenizer.json")
        definition = json.loads((directory / "tokenizer.json").read_text())
        edit_definition(definition)
        tokenizer = Tokenizer.from_str(json.dumps(definition))
        return lambda text: tokenizer.encode(text).ids

    return verify_llama.check(None, parts=Parts(tokenizer=load_tokenizer), probe="tokenizer", **options)


@pytest.mark.parametrize(
    ("edit_definition", "expected"),
    [
        (lambda definition: None, []),
        (lambda definition: definition["model"].update(ignore_merges=False), ["ignore-merges"]),
        (lambda definition: definition["model"].update(byte_fallback=False), ["byte-fallback", "metaspace"]),
        (lambda definition: definition.update(normalizer=None), ["normalizer", "byte-fallback"]),
        (lambda definition: [token.update(rstrip=False) for token in definition["added_tokens"]], ["added-tokens"]),
        (lambda definition: (definition["pre_tokenizer"] or {}).update(prepend_scheme="always"), ["metaspace"]),
    ],
)
def test_ignored_option_fails_its_fixture(edit_definition, expected):
    report = check_edited_tokenizer(edit_definition)
    assert [name.removeprefix("tokenizer-") for finding in report.findings for name in finding.shown_by] == expected


def test_checkpoint_keeps_own_finding_for_token_in_no_fixed_text(model):
    bpe = json.loads((model / "tokenizer.json").read_text())["model"]
    bpe["vocab"] = {("Ġjardin" if token == "rom" else token): index for token, index in bpe["vocab"].items()}
    merges = [merge for merge in bpe["merges"] if merge.replace(" ", "") != "rom"]
    edit_json(model / "tokenizer.json", model=bpe | {"ignore_merges": True, "merges": merges})
    report = check_edited_tokenizer(lambda definition: definition["model"].update(ignore_merges=False), ckpt=model)
    assert [finding.probe for finding in report.findings] == ["tokenizer-ignore-merges", "tokenizer-checkpoint"]


def test_option_without_reference_is_not_checked(model):
    edit_json(model / "tokenizer.json", normalizer={"type": "Lowercase"})
    report = check_edited_tokenizer(lambda definition: None, ckpt=model)
    assert any(
        skipped.what == "tokenizer-checkpoint" and "Lowercase" in skipped.reason for skipped in report.not_checked
    )


def test_transformers_subject_checks_its_tokenizer(shared_model):
    pytest.importorskip("transformers")
    report = verify_llama.check("transformers", probe="tokenizer", ckpt=shared_model)
    assert not report.findings and "tokenizer-checkpoint" in [check.name for check in report.checks], report.summary
