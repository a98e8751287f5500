from verify_llama.pytest_plugin import register_latency_plugin


def pytest_configure(config):
    register_latency_plugin(config)
