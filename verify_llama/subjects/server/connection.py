"""JSON over HTTP. Every failure becomes a ServerError whose message does not contain the API key."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx2

from llama_impl.errors import InputError

# Not OPENAI_API_KEY: a key for one provider must not be sent to every server that is checked.
API_KEY_VARIABLE = "VERIFY_LLAMA_API_KEY"
DEFAULT_TIMEOUT_SECONDS = 120.0
MAX_REPLY_BYTES = 1 << 26
MAX_EXCERPT_LENGTH = 300
SECRET_ASSIGNMENT = re.compile(
    r"""((?:key|token|secret|password)(?:=|\s+(?!-))|(?<!\S)-hft\s+)(?:'[^']*'|"[^"]*"|[^\s'"]+)""", re.IGNORECASE
)
LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")


class ServerError(InputError):
    """The server gave no reply that can be judged. `status` is set for an HTTP error status."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(redact_api_key(message))
        self.status = status


def read_api_key() -> str:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{API_KEY_VARIABLE} must consist of printable ASCII characters")
    return key


def redact_api_key(text: str) -> str:
    key = read_api_key()
    for spelling in (key, json.dumps(key)[1:-1], key.replace("/", "\\/")) if key else ():
        text = text.replace(spelling, f"<{API_KEY_VARIABLE}>")
    return text


def redact_command(command: str) -> str:
    """Also removes the value of each option or variable whose name says that it is a secret."""
    return redact_api_key(SECRET_ASSIGNMENT.sub(r"\1REDACTED", command))


def format_excerpt(text: str) -> str:
    """The start of a server's text, on one line. Redacted first, since truncation could split the key."""
    text = " ".join(redact_api_key(text).split())
    return text[:MAX_EXCERPT_LENGTH] + "..." * (len(text) > MAX_EXCERPT_LENGTH)


def parse_base_url(url: str) -> str:
    """The server's root, from that root or from the URL of its /v1 or /v1/completions."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in ("http", "https") and parts.port != 0 and httpx2.URL(parts.geturl()).host
    except (ValueError, httpx2.InvalidURL):
        is_valid = False
    # These messages omit the URL, which may contain a secret.
    if not is_valid:
        raise InputError("--url must be an HTTP or HTTPS URL, such as http://127.0.0.1:8080")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(f"--url must have no credentials, query or fragment; put an API key in {API_KEY_VARIABLE}")
    if "://" not in url and parts.hostname not in LOOPBACK_HOSTS and read_api_key():
        raise InputError(f"--url must start with https://, or with http:// to send {API_KEY_VARIABLE} unencrypted")
    return parts.geturl().rstrip("/").removesuffix("/completions").removesuffix("/v1")


class Connection:
    """Thread-safe. Redirects are not followed, so the key goes only to `url`."""

    def __init__(self, url: str, timeout_seconds: float | None = None) -> None:
        self.url, self.timeout_seconds = parse_base_url(url), timeout_seconds or DEFAULT_TIMEOUT_SECONDS
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {key}"} if (key := read_api_key()) else {},
            timeout=self.timeout_seconds,
            # A server may close an idle connection just as it is reused, which would look like a crash.
            limits=httpx2.Limits(max_keepalive_connections=0),
            trust_env=urlsplit(self.url).hostname not in LOOPBACK_HOSTS,  # a proxy cannot reach this machine's loopback
        )

    @contextmanager
    def request_json(self, path: str, body: dict[str, Any] | None = None) -> Iterator[Any]:
        """Yield the reply to a GET, or to a POST of `body`. A lookup that fails in the block means it is malformed."""
        status, text = self._send(path, body)
        if status != 200:
            advice = f" (set {API_KEY_VARIABLE} to the server's API key)" * (status in (401, 403))
            raise ServerError(f"{self.url}{path}: HTTP status {status}{advice}: {format_excerpt(text)}", status)
        try:
            yield json.loads(text)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            cause = f"no key {error}" if isinstance(error, KeyError) else str(error)
            message = f"malformed reply ({format_excerpt(cause)}): {format_excerpt(text)}"
            raise ServerError(f"{self.url}{path}: {message}") from None

    def close(self) -> None:
        self._client.close()

    def _send(self, path: str, body: dict[str, Any] | None) -> tuple[int, str]:
        url, content, deadline = self.url + path, bytearray(), time.monotonic() + self.timeout_seconds
        try:
            with self._client.stream("GET" if body is None else "POST", url, json=body) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        raise ServerError(f"{url}: the reply exceeds the limit of {MAX_REPLY_BYTES >> 20} MiB")
                    if time.monotonic() > deadline:  # the client's timeout applies to each read alone
                        raise httpx2.ReadTimeout("")
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise ServerError(f"{self.url}: cannot connect: {error}") from None
        except httpx2.TimeoutException:
            raise ServerError(f"{url}: no reply within {self.timeout_seconds:g} s; raise --timeout") from None
        except httpx2.HTTPError as error:
            raise ServerError(f"{url}: the request failed: {format_excerpt(str(error))}") from None
        return response.status_code, content.decode(errors="replace")
