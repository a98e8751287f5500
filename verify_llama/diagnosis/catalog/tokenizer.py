"""Known faults of a tokenizer. Each maps the expected token ids, which start with BOS, to the faulty ones."""

from verify_llama.diagnosis.fault_model import OutputFault

# fmt: off
TOKENIZER_FAULTS = [
    OutputFault("bos-twice", "the start token is added twice", "add it in the tokenizer or in the template",
        lambda ids: [ids[0], *ids]),
    OutputFault("bos-missing", "the start token is missing", "add it before the prompt", lambda ids: ids[1:]),
]
# fmt: on
