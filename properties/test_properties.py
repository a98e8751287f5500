"""The property suite, with the options of this repository's conftest.py."""

from verify_llama.suites.test_properties import *  # noqa: F403
