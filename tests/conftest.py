import contextlib
import os
from pathlib import Path

import pytest

# A machine with a GPU may have nothing but pytest, which is all that `pytest -m gpu` needs.
with contextlib.suppress(ImportError):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("quick")

TESTS = Path(__file__).parent
PLUGIN_SETTINGS = {
    "asyncio": ["asyncio_mode", "asyncio_default_fixture_loop_scope"],
    "timeout": ["timeout"],
}


def pytest_addoption(parser, pluginmanager):
    """A setting in pyproject.toml for a plugin that is not installed would be an error."""
    for plugin, names in PLUGIN_SETTINGS.items():
        for name in () if pluginmanager.has_plugin(plugin) else names:
            parser.addini(name, f"for pytest-{plugin}, which is not installed")


def pytest_ignore_collect(collection_path, config):
    """The other tests import the test extras, even if none of them is to run."""
    if config.option.markexpr == "gpu" and collection_path.parent == TESTS:
        return collection_path.name != "gpu"
    return None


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


@pytest.fixture(autouse=True, scope="session")
def user_cache(tmp_path_factory):
    """Indexes go into the user's cache folder. Downloaded models stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        former = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(former / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
