import os

import httpx
import pytest

from asyncpipe.storage import download
from tests.storage.reading import new_context
from tests.storage.server import Server


@pytest.fixture(autouse=True)
def quick_and_direct(monkeypatch):
    monkeypatch.setattr(download, "FIRST_DELAY", 0.001)
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def other_server():
    with Server() as server:
        yield server


@pytest.fixture
async def context():
    context = new_context()
    yield context
    await context.scope.close()
    assert context.shared.budget.used == 0


@pytest.fixture(params=["default", "httpx"])
async def client(request):
    """Each transport in turn, as the `client` of a Storage."""
    if request.param == "default":
        yield None
    else:
        async with httpx.AsyncClient(verify=False) as client:
            yield client


@pytest.fixture(scope="module")
def no_real_credentials(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield
