import pickle

import httpx
import pytest

from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.core.locations import identity, shown
from asyncpipe.storage.config import File, Storage


@pytest.mark.parametrize(
    "settings",
    [
        {"retries": -1},
        {"timeout": 0},
        {"cache_size": "10GB"},
        {"cache_dir": 3},
        {"cache_dir": "s3://bucket/cache"},
        {"revalidate": "no"},
        {"parallel_ranges": 1.5},
        {"max_object_size": 0},
        {"options": "region=x"},
        {"headers": ["hush"]},
        {"headers": {"Key": "hush\r\nOther: x"}},
        {"headers": {"Key: hush": "x"}},
        {"headers": {"Range": "bytes=0-"}},
    ],
)
def test_bad_settings_are_refused_without_showing_a_secret(settings):
    with pytest.raises((ArgumentError, ArgumentTypeError)) as caught:
        Storage(**settings)
    assert "hush" not in str(caught.value)


def test_a_sync_client_is_refused():
    with httpx.Client(verify=False) as client, pytest.raises(TypeError, match="AsyncClient"):
        Storage(client=client)


def test_a_file_travels_with_its_storage_and_prints_no_secret():
    storage = Storage(headers={"Key": "hush"}, options={"secret_access_key": "hush"}, retries=3)
    file = pickle.loads(pickle.dumps(File("https://me:hush@host/a?sig=hush", storage)))
    assert (file, file.storage.retries) == ("https://me:hush@host/a?sig=hush", 3)
    assert File(file).storage is file.storage
    assert repr(file) == "File('https://host/a')"
    assert "hush" not in repr(storage)


@pytest.mark.parametrize("name", ["a?b#c", "/a@b:c", "s3://bucket/a?b#c@d", "abfs://box@account/a"])
def test_only_urls_have_queries(name):
    assert shown(name) == name


@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Date={0}&X-Amz-Credential={0}&X-Amz-Signature={0}",
        "AWSAccessKeyId={0}&Expires={0}&Signature={0}",
        "X-Goog-Date={0}&x-goog-signature={0}",
        "sv={0}&se={0}&sp=r&skoid={0}&sig={0}",
    ],
)
def test_identity_outlives_a_signature_but_not_another_query(query):
    def signed(number, when):
        return identity(f"https://me:{when}@host/a?id={number}&{query.format(when)}")

    assert signed(1, "today") == signed(1, "tomorrow") != signed(2, "today")
    assert identity("https://host/a?sp=1") != identity("https://host/a?sp=2")
