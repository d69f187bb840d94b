import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def conformance():
    """The folder of files that other projects wrote, with their right answers."""
    folder = os.environ.get("ASYNCPIPE_CONFORMANCE")
    if not folder:
        pytest.skip("set ASYNCPIPE_CONFORMANCE to the folder of conformance files")
    return Path(folder)


def pytest_make_parametrize_id(val, argname):
    """Bytes can hold a timestamp, as gzip's do, and parallel workers must agree on every id."""
    return argname if isinstance(val, bytes) else None
