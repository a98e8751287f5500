"""A server that cannot be judged, or a wrong option, gets one message and exit status 2."""

import socket
import threading

import pytest

from llama_impl.errors import InputError
from tests.servers.toy_server import serve_http
from verify_llama.subjects.server.connection import parse_base_url, redact_command

MODELS = {"data": [{"id": "toy"}]}
ROW = {"token_id:5": -1.0, "token_id:6": -2.0}


def build_reply(logprobs, **fields):
    return {"choices": [{"logprobs": logprobs}], **fields}


@pytest.fixture
def check_replies(cli, shared_model):
    def run_check(complete, *arguments, models=MODELS):
        with serve_http(lambda path, body: (200, models) if path == "/v1/models" else complete()) as url:
            return cli("check", "--url", url, "--ckpt", shared_model, *arguments)

    return run_check


@pytest.mark.parametrize(
    ("status", "reply", "expected"),
    [
        (500, {"error": {"message": "out of\nmemory \x1b[2J"}}, "HTTP status 500"),
        (302, "", "HTTP status 302"),
        (200, "<html>\n" + "x" * 5000, "malformed reply"),
        (200, {"choices": []}, "malformed reply"),
        (200, [], "malformed reply"),
        (200, build_reply(None), "no log-probabilities"),
        (200, build_reply({"tokens": ["token_id:5"], "top_logprobs": [None]}), "no log-probabilities"),
        (200, build_reply({"tokens": ["a"], "top_logprobs": [{"a": -1.0}]}), "by their text"),
        (200, build_reply({"tokens": ["token_id:5"], "top_logprobs": [ROW | {"token_id:5": "high"}]}), "malformed"),
        (200, build_reply({"tokens": ["token_id:5"] * 2, "top_logprobs": [ROW] * 2}), "for 2 of 1 tokens"),
        (
            200,
            build_reply({"tokens": ["token_id:5"], "top_logprobs": [ROW]}, usage={"prompt_tokens": 5}),
            "neither add",
        ),
    ],
)
def test_unusable_reply(check_replies, status, reply, expected):
    completed = check_replies(lambda: (status, reply))
    completed.assert_refused(expected)
    assert len(completed.err) < 700 and "\x1b" not in completed.err


def test_timeout(check_replies):
    released = threading.Event()
    completed = check_replies(lambda: (released.wait(30) and 200, {}), "--timeout", 1)
    released.set()
    completed.assert_refused("no reply within 1 s")


def test_model_list(check_replies):
    check_replies(None, models={"data": [{"id": "a"}, {"id": "b"}]}).assert_refused("--served-model: a, b")
    check_replies(None, "--served-model", "other").assert_refused("--served-model: toy")
    check_replies(None, models={"data": [{"id": "a", "meta": {"n_embd": 7}}]}).assert_refused(
        "another model", "hidden_size"
    )


def test_unreachable_server(cli, shared_model):
    with socket.socket() as reserved:  # bound but not listening
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        cli("check", "--url", url, "--ckpt", shared_model).assert_refused(url, "cannot connect")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--url", "http://127.0.0.1"], "requires --ckpt"),
        (["--url", "ftp://127.0.0.1"], "HTTP or HTTPS"),
        (["--url", "http://127.0.0.1:port"], "HTTP or HTTPS"),
        (["--url", "http://user:secret@127.0.0.1"], "no credentials"),
        (["--url", "http://127.0.0.1/?key=secret"], "no credentials"),
        (["--url", "http://127.0.0.1", "--impl", "transformers"], "--impl does not apply"),
        (["--url", "http://127.0.0.1", "--ckpt", "x", "--limits", '{"max_chunk": 1}'], "max_chunk"),
        (["--limits", "{}"], "requires --url or --serve"),
        (["--serve", "true {port}"], "{model} or {gguf}"),
        (["--serve", "true {gguf} {port}"], "--config"),
        (["--serve", "true {gguf} {port} > log"], "without a shell"),
        (["--serve", "true '{gguf} {port}"], "quotation"),
        (["--serve", "./missing {gguf} {port}"], "not an executable"),
    ],
)
def test_wrong_options(cli, arguments, expected):
    completed = cli("check", *arguments)
    completed.assert_refused(expected)
    assert "secret" not in completed.err


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/completions"])
def test_url_may_name_the_api(suffix):
    assert parse_base_url(f"127.0.0.1:8080/prefix{suffix}") == "http://127.0.0.1:8080/prefix"


def test_key_is_not_sent_unencrypted_by_default(monkeypatch):
    monkeypatch.setenv("VERIFY_LLAMA_API_KEY", "example")
    with pytest.raises(InputError, match="must start with https://"):
        parse_base_url("server.invalid:8000")
    assert parse_base_url("localhost:8000") == "http://localhost:8000"


def test_secrets_in_a_command_are_redacted():
    command = "env HF_TOKEN=a1 server --api-key 'a 2' --hf-token=a3 -hft a4 --no-key --max-tokens 5"
    expected = "env HF_TOKEN=* server --api-key * --hf-token=* -hft * --no-key --max-tokens 5"
    assert redact_command(command) == expected.replace("*", "REDACTED")
