"""The unit suite, with the options of this repository's conftest.py."""

from verify_llama.suites.test_unit import *  # noqa: F403
