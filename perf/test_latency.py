"""The latency suite, with the options of this repository's conftest.py."""

from verify_llama.suites.test_latency import *  # noqa: F403
