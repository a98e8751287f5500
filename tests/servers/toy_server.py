"""A small completions server with continuous batching, a paged prefix cache, and seeded faults in both.

It replies in the format of vLLM, SGLang or a minimal OpenAI-compatible server, and shares no code with the oracles.
"""

import json
import queue
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from llama_impl.checkpoint.hugging_face import iter_hf_weights

PAGE_SIZE = 16
BATCHING_DELAY_SECONDS = 0.03


class Model:
    def __init__(self, checkpoint, fault):
        self.config, self.fault = checkpoint.config, fault
        self.weights = {name: values.astype(np.float32) for name, values in iter_hf_weights(checkpoint)}

    def normalize(self, x, name):
        eps = self.config.rms_norm_eps * (10 if self.fault == "eps" else 1)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * self.weights[f"{name}.weight"]

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T

    def rotate(self, x, start):
        half = x.shape[-1] // 2
        angles = np.arange(start, start + x.shape[1])[:, None] * self.config.rope_theta ** (-np.arange(half) / half)
        rotated = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
        return np.concatenate([rotated.real, rotated.imag], -1).astype(np.float32)

    def forward(self, tokens, cache, start):
        """Returns log-probabilities and the extended cache, [layer, 2, kv_head, position, head_dim]."""
        config, layer_caches = self.config, []
        tokens = (np.array(tokens) + (self.fault == "token-shift")) % config.vocab_size
        x = self.weights["model.embed_tokens.weight"][tokens]
        for index in range(config.num_hidden_layers):
            layer = f"model.layers.{index}"
            normalized = self.normalize(x, f"{layer}.input_layernorm")
            q, k, v = (
                self.linear(normalized, f"{layer}.self_attn.{name}_proj")
                .reshape(len(x), -1, config.head_dim)
                .swapaxes(0, 1)
                for name in "qkv"
            )
            layer_caches.append(np.concatenate([cache[index], [self.rotate(k, start), v]], axis=2))
            k, v = np.repeat(layer_caches[-1], len(q) // len(k), axis=1)
            scores = self.rotate(q, start) @ k.swapaxes(1, 2) * config.head_dim**-0.5
            scores = np.where(np.tri(len(x), k.shape[1], k.shape[1] - len(x), dtype=bool), scores, -np.inf)
            heads = np.exp(compute_log_softmax(scores)) @ v
            x = x + self.linear(heads.swapaxes(0, 1).reshape(len(x), -1), f"{layer}.self_attn.o_proj")
            normalized = self.normalize(x, f"{layer}.post_attention_layernorm")
            gate, up = (self.linear(normalized, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
            x = x + self.linear(gate * np.exp(-np.logaddexp(0, -gate)) * up, f"{layer}.mlp.down_proj")
        logits = self.linear(self.normalize(x, "model.norm"), "lm_head")
        return compute_log_softmax(logits * (np.nan if self.fault == "nan" else 1)), np.stack(layer_caches)


def compute_log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@dataclass
class Job:
    tokens: list
    final_length: int
    reads_cache: bool
    allowed_ids: list | None
    rows: list = field(default_factory=list)  # the log-probabilities after each token that was not cached
    cache: np.ndarray | None = None
    cached_count: int = 0
    finished: threading.Event = field(default_factory=threading.Event)


class Engine:
    def __init__(self, checkpoint, fault):
        self.model, self.fault = Model(checkpoint, fault), fault
        self.pages, self.pending, self.rng = {}, queue.Queue(), np.random.default_rng(0)

    def generate(self, prompt, token_count, reads_cache, allowed_ids=None):
        token_count = 1 if self.fault == "one-token" else token_count
        self.pending.put(job := Job(list(prompt), len(prompt) + token_count, reads_cache, allowed_ids))
        job.finished.wait()
        return job

    def run(self):
        while job := self.pending.get():
            time.sleep(BATCHING_DELAY_SECONDS * (job.final_length - len(job.tokens) > 5))
            batch = [job]
            while batch:
                batch += [self.pending.get() for _ in range(self.pending.qsize())]
                if None in batch:
                    return
                longest = max(len(job.tokens) for job in batch)
                for job in batch:
                    self.step(job, longest)
                batch = [job for job in batch if not job.finished.is_set()]

    def get_page_key(self, tokens, start):
        page = tuple(tokens[start : start + PAGE_SIZE])
        return (start, page) if self.fault == "prefix-key" else (tuple(tokens[:start]), page)

    def step(self, job, longest):
        config, is_prefill = self.model.config, job.cache is None
        if is_prefill:
            job.cache = np.zeros((config.num_hidden_layers, 2, config.num_key_value_heads, 0, config.head_dim), "f4")
            for start in range(0, len(job.tokens) - PAGE_SIZE, PAGE_SIZE) if job.reads_cache else ():
                if (page := self.pages.get(self.get_page_key(job.tokens, start))) is None:
                    break
                job.cache, job.cached_count = np.concatenate([job.cache, page], axis=3), start + PAGE_SIZE
        position = length = job.cache.shape[3]
        if self.fault == "prefix-position" and is_prefill:
            position = 0
        if self.fault == "batch-position" and not is_prefill:
            position = longest - 1
        if self.fault == "late-decode" and len(job.rows) > 40 and job.final_length - len(job.tokens) > 30:
            position -= 1
        rows, job.cache = self.model.forward(job.tokens[length:], job.cache, position)
        job.rows += list(rows)
        candidates = job.allowed_ids or range(config.vocab_size)
        job.tokens.append(int(candidates[np.argmax(rows[-1][candidates] + self.rng.gumbel(size=len(candidates)))]))
        if len(job.tokens) == job.final_length:
            for start in range(0, len(job.tokens) - PAGE_SIZE, PAGE_SIZE):
                self.pages.setdefault(
                    self.get_page_key(job.tokens, start), job.cache[..., start : start + PAGE_SIZE, :]
                )
            job.finished.set()


def list_steps(job, first_index, top_k):
    """(token, top-k pairs) from token `first_index` on. As in vLLM, each row starts with its own token."""
    steps = []
    for index, token in enumerate(job.tokens[first_index:], first_index):
        row = job.rows[index - 1 - job.cached_count] if index else None
        ids = () if row is None else dict.fromkeys([token, *np.argsort(-row)[:top_k].tolist()])
        steps.append((token, [(i, float(row[i])) for i in ids] or None))
    return steps


def create_application(engine, owner, tokenize=None, max_top_k=20):
    """Returns `respond(path, body)`, which returns a status and a reply."""

    def complete(body):
        if body["logprobs"] > max_top_k or (body["echo"] and owner != "vllm"):
            return 400, {"error": {"message": "unsupported parameter"}}
        if engine.fault == "nan" and body["max_tokens"] > 1:
            return 500, {"error": {"message": "cannot sample"}}
        reads_cache = not body["echo"] and "cache_salt" not in body
        job = engine.generate(body["prompt"], body["max_tokens"], reads_cache, body.get("allowed_token_ids"))
        steps = list_steps(job, 0 if body["echo"] else len(body["prompt"]), body["logprobs"])
        logprobs = {
            "tokens": [f"token_id:{token}" for token, _ in steps],
            "top_logprobs": [row and {f"token_id:{i}": value for i, value in row} for _, row in steps],
        }
        usage = {"prompt_tokens": len(body["prompt"]), "prompt_tokens_details": {"cached_tokens": job.cached_count}}
        return 200, {"choices": [{"logprobs": logprobs}], "usage": usage}

    def generate(body):
        prompt, scores_prompt = body["input_ids"], body["logprob_start_len"] == 0
        job = engine.generate(prompt, body["sampling_params"]["max_new_tokens"], not scores_prompt)
        steps = list_steps(job, 0 if scores_prompt else len(prompt), body["top_logprobs_num"])
        info, split = {"prompt_tokens": len(prompt), "cached_tokens": job.cached_count}, len(prompt) * scores_prompt
        for side, side_steps in (("input", steps[:split]), ("output", steps[split:])):
            info[f"{side}_token_logprobs"] = [[row and row[0][1], token, None] for token, row in side_steps]
            info[f"{side}_top_logprobs"] = [row and [[value, i, None] for i, value in row] for _, row in side_steps]
        return 200, {"text": "", "meta_info": info}

    routes = {"/v1/models": lambda body: (200, {"data": [{"id": "toy", "owned_by": owner, "max_model_len": 4096}]})}
    routes |= {"/generate": generate} if owner == "sglang" else {"/v1/completions": complete}
    routes |= {"/tokenize": lambda body: (200, {"tokens": tokenize(body["prompt"])})} if tokenize else {}
    return lambda path, body: routes[path](body) if path in routes else (404, {"error": "not found"})


@contextmanager
def serve_http(respond, api_key=None):
    """Yields the URL. A reply that is a string is sent as it is."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            if api_key and self.headers["Authorization"] != f"Bearer {api_key}":
                status, reply = 401, {"error": f"invalid header {self.headers['Authorization']}"}
            else:
                status, reply = respond(self.path, body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 32

        def handle_error(self, request, client_address):  # a client that timed out has closed its socket
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def serve_checkpoint(checkpoint, owner="vllm", fault=None, api_key=None, **options):
    engine = Engine(checkpoint, fault)
    threading.Thread(target=engine.run, daemon=True).start()
    try:
        with serve_http(create_application(engine, owner, **options), api_key) as url:
            yield url
    finally:
        engine.pending.put(None)
