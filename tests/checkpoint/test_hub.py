"""Hub ids, against a mock Hub on a loopback port."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.numpy import save_file

from llama_impl import InputError
from llama_impl.checkpoint import open_checkpoint, read_config, resolve_checkpoint_path, write_hf
from llama_impl.checkpoint.gguf import write_gguf
from llama_impl.checkpoint.meta import build_meta_config, iter_meta_weights
from tests.writers import has_same_weights
from verify_llama.probes.fixtures import build_variant_checkpoint

GROUPED = build_variant_checkpoint("grouped")
COMMIT = "a" * 40


class HubHandler(BaseHTTPRequestHandler):
    """Serves the files of `server.directory` as owner/model, or answers `server.error` to every request."""

    def do_GET(self):
        path, directory = self.path.partition("?")[0], self.server.directory
        self.server.paths.append(path)
        files = {str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*.*")}
        status, headers = 200, {"X-Repo-Commit": COMMIT}
        if self.server.error:
            (status, headers["X-Error-Code"]), body = self.server.error, b""
        elif "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = files[path.partition(f"{COMMIT}/")[2]]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory, server.paths, server.error = tmp_path / "repository", [], None
        server.directory.mkdir()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": 1_500_000_000,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def list_names(directory):
    return {file.name for file in directory.iterdir()}


def test_one_set_of_weights_is_downloaded_despite_a_stale_index(hub):
    write_hf(GROUPED, hub.directory)
    for name in ("pytorch_model.bin", "consolidated.00.pth", "model.gguf", "tokenizer.json"):
        (hub.directory / name).write_text(name)
    (hub.directory / "model.safetensors.index.json").write_text('{"weight_map": {"x": "absent.safetensors"}}')
    assert read_config("owner/model") == GROUPED.config
    assert list_names(resolve_checkpoint_path("owner/model", include_weights=False)) == {
        "config.json",
        "tokenizer.json",
    }
    checkpoint = open_checkpoint("owner/model")
    assert has_same_weights(checkpoint, GROUPED)
    assert list_names(checkpoint.path) == {"config.json", "tokenizer.json", "model.safetensors"}


def test_bin_weights_give_no_warning(hub, caplog, monkeypatch):
    monkeypatch.setattr("huggingface_hub._snapshot_download.logger.handlers", [caplog.handler])
    write_hf(GROUPED, hub.directory)
    (hub.directory / "model.safetensors").unlink()
    torch.save({name: torch.tensor(GROUPED.read(name)) for name in GROUPED.shapes}, hub.directory / "pytorch_model.bin")
    assert has_same_weights(open_checkpoint("owner/model"), GROUPED) and "No files matched" not in caplog.text


def test_revision_subdirectory_and_gguf_file(hub):
    write_hf(GROUPED, hub.directory / "step-5")
    write_gguf(GROUPED, hub.directory / "step-5/model.gguf")
    for source in ("owner/model@v2/step-5", "owner/model@v2/step-5/model.gguf"):
        assert has_same_weights(open_checkpoint(source), GROUPED)
    assert {path for path in hub.paths if "/revision/" in path} == {"/api/models/owner/model/revision/v2"}
    for source, message in (("owner/model", "no config.json"), ("owner/model/other.gguf", "no file other.gguf")):
        with pytest.raises(InputError, match=message):
            open_checkpoint(source)


def test_mistral_layout_without_hugging_face_weights(hub):
    write_hf(GROUPED, hub.directory)
    (hub.directory / "model.safetensors").unlink()
    (hub.directory / "params.json").write_text(json.dumps(build_meta_config(GROUPED.config)))
    save_file(dict(iter_meta_weights(GROUPED)), hub.directory / "consolidated.safetensors")
    assert has_same_weights(open_checkpoint("owner/model"), GROUPED)


def test_partial_cache_opens_when_the_hub_is_unavailable(hub, monkeypatch):
    monkeypatch.setattr("llama_impl.checkpoint.hugging_face.SHARD_BYTES", 300_000)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    write_hf(GROUPED, hub.directory)
    (hub.directory / "params.json").write_text("{}")
    snapshot_download("owner/model", ignore_patterns=["params.json"])
    hub.error = (503, "Unavailable")
    assert has_same_weights(open_checkpoint("owner/model"), GROUPED)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ((403, "GatedRepo"), r"request access at .*owner/model.*HF_TOKEN"),
        ((404, "RepoNotFound"), "no such model"),
        ((404, "RevisionNotFound"), "Hub failed.*RevisionNotFound"),
        ((503, "Unavailable"), "^owner/model: the download from the Hugging Face Hub failed.*503"),
    ],
)
def test_hub_errors_are_named(hub, error, message):
    hub.error = error
    with pytest.raises(InputError, match=message):
        open_checkpoint("owner/model")


def test_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    write_hf(GROUPED, hub.directory)
    (hub.directory / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(InputError, match="model_type='gpt2'"):
        open_checkpoint("owner/model")
    assert not any("safetensors" in path for path in hub.paths)
