"""The test suites: `pytest --pyargs verify_llama.suites --llama-impl=adapter.py`."""
