"""The requests and reply formats of each kind of server. docs/servers.md has a table of their differences."""

import operator
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from typing import Any, ClassVar

import numpy as np

from llama_impl.config import Config
from llama_impl.errors import InputError
from verify_llama.contract.calls import MIN_LOGPROB
from verify_llama.contract.completions import Completion, CompletionRequest
from verify_llama.subjects.server.connection import Connection, ServerError, format_excerpt, redact_api_key

TOP_K_CHOICES = (20, 5)  # vLLM's default limit, and that of OpenAI's specification
REJECTION_STATUSES = (400, 422, 500, 501)  # with which servers reject a parameter
ALLOWED_ID_BIAS = 100.0
# At temperature 1 without truncation or penalties, raw and processed log-probabilities are equal.
NEUTRAL_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
NEUTRAL_SAMPLING |= {"repetition_penalty": 1.0, "ignore_eos": True}

# A token id, and the (id, log-probability) pairs of the distribution that it was drawn from.
Step = tuple[Any, list[tuple[Any, Any]]]


@dataclass(frozen=True)
class Server:
    """Any server of OpenAI's completions API that identifies tokens by id."""

    connection: Connection
    config: Config
    model_info: dict[str, Any]  # the model's entry in /v1/models
    seed: int = 0
    top_k: int = TOP_K_CHOICES[0]
    scores_prompts: bool = False

    name: ClassVar[str] = "OpenAI-compatible server"
    can_restrict_ids: ClassVar[bool] = False

    def get_context_length(self) -> int | None:
        return length if isinstance(length := self.model_info.get("max_model_len"), int) else None

    def complete(self, request: CompletionRequest) -> Completion:
        with self.connection.request_json(*self._build_request(request)) as reply:
            steps, prompt_count, cached_count = self._parse_reply(reply, request)
            if prompt_count not in (None, len(request.prompt)):
                message = f"the server read {prompt_count} tokens for a prompt of {len(request.prompt)} token ids"
                raise ServerError(f"{self.connection.url}: {message}; it must neither add nor drop any")
            return self._build_completion(request, steps, cached_count)

    def complete_concurrently(self, requests: Sequence[CompletionRequest]) -> list[Completion]:
        with ThreadPool(len(requests)) as pool:  # daemon threads, so an interrupt does not wait for the replies
            return pool.map(self.complete, requests, chunksize=1)

    def tokenize(self, text: str) -> list[int]:
        with self.connection.request_json("/tokenize", self._build_tokenize_body(text)) as reply:
            return list(map(operator.index, reply["tokens"]))

    def _build_tokenize_body(self, text: str) -> dict[str, Any]:
        return {"model": self.model_info["id"], "prompt": text, "add_special_tokens": True}

    def _build_request(self, request: CompletionRequest) -> tuple[str, dict[str, Any]]:
        body = {"model": self.model_info["id"], "prompt": request.prompt.tolist(), "max_tokens": request.token_count}
        body |= {"logprobs": self.top_k, "echo": request.scores_prompt, "seed": self.seed, **NEUTRAL_SAMPLING}
        return "/v1/completions", body | self._build_extensions(request)

    def _build_extensions(self, request: CompletionRequest) -> dict[str, Any]:
        extensions = {"return_tokens_as_token_ids": True}
        return extensions if request.reads_cache else {**extensions, "cache_salt": uuid.uuid4().hex}

    def _parse_reply(self, reply: Any, request: CompletionRequest) -> tuple[list[Step], int | None, int | None]:
        """The steps, the number of prompt tokens, and the number of those that were cached."""
        logprobs, usage = reply["choices"][0].get("logprobs") or {}, reply.get("usage") or {}
        if "content" in logprobs:
            steps = [
                (self._parse_id(entry), [(self._parse_id(top), top["logprob"]) for top in entry["top_logprobs"] or ()])
                for entry in logprobs["content"] or ()
            ]
        else:
            rows = logprobs.get("top_logprobs") or ()
            steps = [
                (self._parse_id(token), [(self._parse_id(key), value) for key, value in (row or {}).items()])
                for token, row in zip(logprobs["tokens"] if rows else (), rows, strict=True)
            ]
        return steps, usage.get("prompt_tokens"), (usage.get("prompt_tokens_details") or {}).get("cached_tokens")

    def _parse_id(self, token: Any) -> Any:
        if isinstance(token, dict) and "id" in token:
            return token["id"]
        if match := re.fullmatch(r"token_id:(\d+)", token["token"] if isinstance(token, dict) else token):
            return int(match[1])
        raise ServerError(
            f"{self.connection.url}: the reply identifies tokens by their text, which is ambiguous; "
            'it must give each an "id", or name it "token_id:N"'
        )

    def _build_completion(self, request: CompletionRequest, steps: list[Step], cached_count: int | None) -> Completion:
        if not any(row for _, row in steps):
            raise ServerError(f"{self.connection.url}: the reply has no log-probabilities, so it cannot be judged")
        # No distribution precedes the first prompt token.
        prompt_count = len(request.prompt) if request.scores_prompt else 0
        generated = [operator.index(token) for token, _ in steps[prompt_count:]]
        rows = [row for _, row in steps[bool(prompt_count) :]]
        if not 0 < len(generated) <= request.token_count:
            raise ValueError(f"log-probabilities for {len(steps)} of {prompt_count + request.token_count} tokens")
        all_ids = [*generated, *(operator.index(token) for row in rows for token, _ in row)]
        if out_of_range_ids := [token for token in all_ids if not 0 <= token < self.config.vocab_size]:
            evidence = f"it returned token id {out_of_range_ids[0]}, but vocab_size={self.config.vocab_size}"
            raise build_other_model_error(self.connection, evidence)
        top_k = min(self.top_k, *(len(dict(row)) for row in rows))
        if top_k < 2:
            raise ValueError(f"{top_k} top log-probabilities for a token, expected {self.top_k}")
        ids, values = zip(*(_select_top_k(dict(row), top_k) for row in rows), strict=True)
        tokens = np.array([*request.prompt, *generated[:-1]], np.int64)
        cached_count = None if cached_count is None else operator.index(cached_count)
        return Completion(tokens, np.stack(ids), np.stack(values), cached_count)


def _select_top_k(row: dict[int, Any], top_k: int) -> tuple[np.ndarray, np.ndarray]:
    """vLLM adds the sampled token to the top k. JSON writers turn NaN into null, and either one is kept."""
    values = np.array(list(row.values()), np.float64)
    order = np.argsort(-np.nan_to_num(values, nan=np.inf), kind="stable")[:top_k]
    return np.array(list(row))[order], values[order].clip(MIN_LOGPROB)


class VllmServer(Server):
    name, can_restrict_ids = "vLLM", True

    def _build_extensions(self, request: CompletionRequest) -> dict[str, Any]:
        allowed = {} if request.allowed_ids is None else {"allowed_token_ids": request.allowed_ids.tolist()}
        return super()._build_extensions(request) | allowed


class LlamaCppServer(Server):
    name, can_restrict_ids = "llama-server", True

    def get_context_length(self) -> int | None:
        try:
            with self.connection.request_json("/props") as reply:
                return operator.index(reply["default_generation_settings"]["n_ctx"]) or None
        except ServerError:  # a proxy may forward /v1 alone
            return None

    def _build_tokenize_body(self, text: str) -> dict[str, Any]:
        return {"model": self.model_info["id"], "content": text, "add_special": True}

    def _build_extensions(self, request: CompletionRequest) -> dict[str, Any]:
        """Log-probabilities are computed before the bias and the grammar apply."""
        allowed_ids = () if request.allowed_ids is None else request.allowed_ids.tolist()
        return {
            "cache_prompt": request.reads_cache,
            "logit_bias": [[token, ALLOWED_ID_BIAS] for token in allowed_ids],
            # The reply would omit each token that ends inside a UTF-8 character.
            "grammar": r"root ::= [\x01-\x7F]+",
        }

    def _parse_reply(self, reply: Any, request: CompletionRequest) -> tuple[list[Step], int | None, int | None]:
        steps, prompt_count, cached_count = super()._parse_reply(reply, request)
        generated_count = (reply.get("usage") or {}).get("completion_tokens", len(steps))
        if steps and generated_count != len(steps):  # the later rows could not be aligned with their tokens
            raise ValueError(f"log-probabilities for {len(steps)} of {generated_count} generated tokens")
        return steps, prompt_count, cached_count


class SglangServer(Server):
    """Its /v1/completions identifies tokens by text alone, so requests go to /generate."""

    name = "SGLang"

    def _build_request(self, request: CompletionRequest) -> tuple[str, dict[str, Any]]:
        return "/generate", {
            "input_ids": request.prompt.tolist(),
            "sampling_params": {"max_new_tokens": request.token_count, **NEUTRAL_SAMPLING},
            "return_logprob": True,
            "top_logprobs_num": self.top_k,
            "logprob_start_len": -1 if request.reads_cache else 0,  # cached prefixes end at this position
        }

    def _parse_reply(self, reply: Any, request: CompletionRequest) -> tuple[list[Step], int | None, int | None]:
        info, steps = reply["meta_info"], []
        for side in ("input", "output") if request.scores_prompt else ("output",):
            rows = info.get(f"{side}_top_logprobs") or ()
            for token, row in zip(info[f"{side}_token_logprobs"] if rows else (), rows, strict=True):
                steps.append((token[1], [(entry[1], entry[0]) for entry in row or ()]))
        return steps, info["prompt_tokens"], info.get("cached_tokens")


SERVER_TYPES: dict[str, type[Server]] = {"llamacpp": LlamaCppServer, "vllm": VllmServer, "sglang": SglangServer}


def build_other_model_error(connection: Connection, evidence: str) -> InputError:
    """Not a ServerError, after which earlier failures are still reported: here they would be meaningless."""
    return InputError(
        redact_api_key(f"{connection.url}: the server holds another model than the checkpoint: {evidence}")
    )


def open_server(connection: Connection, config: Config, seed: int, model_name: str | None = None) -> Server:
    """Identify the server, and find how many log-probabilities it returns and whether it scores prompts."""
    with connection.request_json("/v1/models") as reply:
        models = [model_info for model_info in reply["data"] if model_info["id"] == model_name or not model_name]
        models = [
            model_info for model_info in models if not model_info.get("parent")
        ] or models  # LoRA adapters have a parent
        if len(models) != 1:
            names = format_excerpt(", ".join(model_info["id"] for model_info in reply["data"]))
            raise ServerError(f"{connection.url}: select one of its models with --served-model: {names}")
        server = SERVER_TYPES.get(models[0].get("owned_by"), Server)(connection, config, models[0], seed)
        for key, field in (("n_vocab", "vocab_size"), ("n_embd", "hidden_size")):
            if (size := (models[0].get("meta") or {}).get(key)) not in (None, getattr(config, field)):
                evidence = f"its {field} is {int(size)}, not {getattr(config, field)}"
                raise build_other_model_error(connection, evidence)
    request = CompletionRequest(np.arange(3, 7))
    for top_k in TOP_K_CHOICES:
        try:
            server = replace(server, top_k=replace(server, top_k=top_k).complete(request).ids.shape[1])
            break
        except ServerError as error:
            if error.status not in REJECTION_STATUSES or top_k == TOP_K_CHOICES[-1]:
                raise
    try:
        server.complete(replace(request, scores_prompt=True))
    except ServerError:  # it rejects or ignores `echo`
        return server
    return replace(server, scores_prompts=True)
