"""S3, Cloud Storage and Azure as a back end, through obstore."""

import os
import re
import shutil
from datetime import timedelta
from time import monotonic
from typing import Any

from asyncpipe.core.errors import ArgumentError, StorageError, require
from asyncpipe.core.locations import scheme, scrubbed, shown
from asyncpipe.storage.config import File, Storage
from asyncpipe.storage.reply import BLOCK, ByteRange, Reply, Route, Stamp, Transient, refusal

CLOUDS = {"s3": "s3", "s3a": "s3", "gs": "gs", "az": "az", "abfs": "az", "abfss": "az"}

_STATUS = re.compile(r"status code: (\d{3})")
_STATUSES = {
    "FileNotFoundError": 404,
    "NotFoundError": 404,
    "NotModifiedError": 304,
    "PermissionDeniedError": 403,
    "UnauthenticatedError": 401,
}
_SECRETS = re.compile(r"key|token|secret|credential|skip_signature|use_|client_id", re.IGNORECASE)
_FOREVER = timedelta(days=365)
_WARY_SECONDS = 60
_first_user: list[int] = []


def split(location: str) -> tuple[str, str]:
    """The bucket's URL and the key, which is taken as written: `%`, `#` and `?` mean nothing."""
    name = scheme(location)
    if name not in CLOUDS:
        raise ArgumentError(
            f"cannot read {shown(location)}: give a path, or a URL that begins with "
            "file://, http://, https://, s3://, gs://, az:// or hf://"
        )
    bucket, _, key = location[len(name) + 3 :].partition("/")
    if not bucket or ":" in bucket:
        raise ArgumentError(
            f"write an object as {name}://bucket/key, and give any credentials as "
            "Storage(options=...) or in the environment"
        )
    return f"{name}://{bucket}", key


def connect(root: str, storage: Storage, *, listing: bool = False) -> Any:
    """The store for a bucket. This blocks, since it loads libraries and may look for credentials.

    Reads leave retries and timeouts to our reader. A listing's pages are retried by obstore.
    """
    stores = require("obstore.store", "cloud")
    _first_user.append(os.getpid())
    del _first_user[1:]
    if _first_user[0] != os.getpid():
        raise StorageError("an object store cannot be used on both sides of a fork: use spawn")
    options = dict(storage.options or {})
    timeout = timedelta(seconds=storage.timeout) if listing and storage.timeout else _FOREVER
    # obstore only ever uses plain HTTP for an endpoint that was given so.
    client = {"allow_http": True, "timeout": timeout} | options.pop("client_options", {})
    retry = {"max_retries": storage.retries if listing else 0}
    try:
        options = _with_credentials(CLOUDS[scheme(root)], options)
        return stores.from_url(root, client_options=client, **{"retry_config": retry} | options)
    except (StorageError, ImportError):
        raise
    except Exception as error:
        raise StorageError(f"cannot open {root}: {_reason(error)}") from None


def _with_credentials(cloud: str, options: dict[str, Any]) -> dict[str, Any]:
    """obstore reads the environment and gcloud's file by itself; this adds AWS's and Azure's."""
    given = [*options, *options.get("config", ())]
    if any(map(_SECRETS.search, given)):
        return options
    if cloud == "az":
        given = [name for name in os.environ if name.startswith("AZURE_")]
        if not any(map(_SECRETS.search, given)) and shutil.which("az"):
            return {"use_azure_cli": True} | options
    if cloud != "s3" or os.environ.get("AWS_SKIP_SIGNATURE"):
        return options
    configured = os.path.exists(os.path.expanduser(os.getenv("AWS_CONFIG_FILE", "~/.aws/config")))
    if os.environ.get("AWS_ACCESS_KEY_ID") and not configured and "profile" not in options:
        return options  # There is no more to find, and boto3 is slow to load.
    session = require("boto3", "cloud").Session(profile_name=options.pop("profile", None))
    if session.get_credentials() is None:
        raise StorageError(
            "found no AWS credentials in the environment, in ~/.aws or on this machine. "
            "For a public bucket, give Storage(options={'skip_signature': True})"
        )
    # boto3 renews what it holds shortly before it expires, so ask it often.
    provider = require("obstore.auth.boto3", "cloud").Boto3CredentialProvider
    found = {"credential_provider": provider(session, ttl=timedelta(minutes=9))}
    if not any("endpoint" in name for name in given):
        endpoint = session.client("s3").meta.endpoint_url
        if "amazonaws.com" not in endpoint:
            found["endpoint"] = endpoint
    return found | options


def _reason(error: Exception) -> str:
    reason = scrubbed(str(error).partition("\n\nDebug source")[0])[:500]
    if "redirect without LOCATION" in reason:
        reason += "; name the bucket's region with Storage(options={'region': ...})"
    return reason


def failure(location: str, error: Exception) -> Exception:
    """What an error of obstore's means. Only its text tells most statuses."""
    kind, reason = type(error).__name__, _reason(error)
    status = _STATUS.search(reason)
    if kind in _STATUSES or status:
        return refusal(location, int(status[1]) if status else _STATUSES[kind], reason)
    if kind == "GenericError" and "redirect" not in reason and "ertificate" not in str(error):
        return Transient(reason)
    return StorageError(f"cannot read {shown(location)}: {reason}")


class Bucket:
    """Made on a thread, and used on the loop."""

    def __init__(self, root: str, storage: Storage) -> None:
        self._store = connect(root, storage)
        self.wary_until = 0.0

    async def get(
        self, file: File, byte_range: ByteRange | None, unless: str, route: Route
    ) -> Reply:
        options: dict[str, Any] = {"if_none_match": unless} if unless else {}
        if byte_range is not None:
            options["range"] = {"offset": byte_range[0]} if byte_range[1] is None else byte_range
        try:
            result = await self._store.get_async(split(file)[1], options=options)
        except Exception as error:
            raise failure(file, error) from None
        meta, start = result.meta, None if byte_range is None else result.range[0]
        stamp = Stamp(meta["e_tag"] or "", meta["last_modified"].isoformat(), meta["size"])
        encoding = result.attributes.get("Content-Encoding", "")
        # Each piece costs a hop, but a break loses the unfinished one, so it makes them small.
        stream = result.stream(min_chunk_size=1 if monotonic() < self.wary_until else BLOCK // 2)
        return Reply(_Body(self, stream), stamp, start, True, encoding)


class _Body:
    def __init__(self, bucket: Bucket, stream: Any) -> None:
        self._bucket = bucket
        self._stream = stream

    async def read(self) -> bytes:
        try:
            return bytes(await anext(self._stream))
        except StopAsyncIteration:
            return b""
        except BaseException as error:  # A stall arrives as a cancel.
            self._bucket.wary_until = monotonic() + _WARY_SECONDS
            if not isinstance(error, Exception):
                raise
            raise Transient(_reason(error)) from None

    async def aclose(self) -> None:
        self._stream = None  # Dropping it closes the connection.
