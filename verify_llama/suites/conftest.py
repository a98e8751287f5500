"""Loaded only by a run that collects these suites."""

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "unit: one component against its oracle")
