"""What obstore does not find by itself: `~/.aws`, the `az` command, and tokens for Google."""

import inspect
import json
import os
import re
import shutil
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from asyncpipe.calls.job import is_async
from asyncpipe.core.errors import StorageError, require
from asyncpipe.core.threads import off_loop

# obstore takes each setting under several names, such as `region`, `aws_region` and `AWS_REGION`.
_PREFIX = re.compile(r"^(aws|azure_storage|azure|google)_")
_OF_S3 = frozenset({
    "access_key_id", "secret_access_key", "session_token", "token", "web_identity_token_file",
    "container_credentials_relative_uri", "container_credentials_full_uri", "credential_provider",
})  # fmt: skip
_OF_AZURE = frozenset({
    "account_key", "access_key", "master_key", "sas_key", "sas_token", "token", "bearer_token",
    "client_id", "client_secret", "federated_token_file", "msi_endpoint", "identity_endpoint",
    "msi_resource_id", "object_id", "fabric_session_token", "credential_type",
    "credential_provider", "use_azure_cli",
})  # fmt: skip
_READ_ONLY = ["https://www.googleapis.com/auth/devstorage.read_only"]


def short_name(option: str) -> str:
    return _PREFIX.sub("", option.lower())


def settings_of(options: Mapping[str, Any], variables: str = "") -> dict[str, Any]:
    """By short names, with the environment's variables that begin with `variables` beneath."""
    inherited = {k: v for k, v in os.environ.items() if variables and k.startswith(variables)}
    every = inherited | dict(options.get("config") or {}) | dict(options)
    return {short_name(name): value for name, value in every.items()}


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true", "on", "yes", "y")


def for_azure(options: dict[str, Any]) -> dict[str, Any]:
    settings = settings_of(options, "AZURE_")
    needs_none = _is_on(settings.get("skip_signature")) or _is_on(settings.get("use_emulator"))
    if needs_none or not _OF_AZURE.isdisjoint(settings) or not shutil.which("az"):
        return options
    return {"use_azure_cli": True} | options


def for_s3(options: dict[str, Any]) -> dict[str, Any]:
    """Options beat the environment, which beats the profile. This blocks."""
    profile = options.pop("profile", None)
    given, settings = settings_of(options), settings_of(options, "AWS_")
    region = given.get("region") or given.get("default_region") or os.getenv("AWS_REGION")
    configured = os.path.exists(os.path.expanduser(os.getenv("AWS_CONFIG_FILE", "~/.aws/config")))
    has_profile = configured or profile is not None
    is_settled = _is_on(settings.get("skip_signature")) or not _OF_S3.isdisjoint(given)
    has_endpoint = not {"endpoint", "endpoint_url"}.isdisjoint(given)
    # The default profile's region would mean nothing to another provider's store.
    if is_settled and (region or not has_profile or (has_endpoint and profile is None)):
        return options
    if os.getenv("AWS_ACCESS_KEY_ID") and not has_profile:
        return options  # There is no more to find, and boto3 is slow to load.
    session = require("boto3", "cloud").Session(profile_name=profile, region_name=region or None)
    if is_settled:
        return {"region": session.region_name} | options if session.region_name else options
    if session.get_credentials() is None:
        raise StorageError(
            "found no AWS credentials in the environment, in ~/.aws or on this machine. "
            "For a public bucket, give Storage(options={'skip_signature': True})"
        )
    # boto3 renews what it holds shortly before it expires, so ask it often.
    provider = require("obstore.auth.boto3", "cloud").Boto3CredentialProvider
    found = {"credential_provider": provider(session, ttl=timedelta(minutes=9))}
    if not has_endpoint:
        endpoint = session.client("s3").meta.endpoint_url
        if "amazonaws.com" not in endpoint:
            found["endpoint"] = endpoint
    return found | options


class GoogleAccess:
    """How to ask Cloud Storage without obstore, which keeps its own token to itself.

    Made on a thread, and used on the loop.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        settings = settings_of(options, "GOOGLE_")
        key = settings.get("service_account_key")
        if path := settings.get("service_account") or settings.get("service_account_path"):
            with open(path, encoding="utf-8") as file:
                key = key or file.read()
        self._key = json.loads(key or "{}")
        base = settings.get("base_url") or self._key.get("gcs_base_url")
        self.base_url: str = (base or "https://storage.googleapis.com").rstrip("/")
        self._is_public = _is_on(settings.get("skip_signature")) or self._key.get("disable_oauth")
        self._provider = settings.get("credential_provider")
        self._file = settings.get("application_credentials")
        self._token = settings.get("bearer_token")
        self._expires: datetime | None = None

    async def headers(self) -> dict[str, str]:
        if self._is_public:
            return {}
        soon = datetime.now(UTC) + timedelta(minutes=1)
        if self._token is None or (self._expires is not None and self._expires < soon):
            provider = self._provider or self._ask_google_auth
            found = provider() if is_async(provider) else await off_loop(provider)
            found = await found if inspect.isawaitable(found) else found
            self._token, self._expires = found["token"], found.get("expires_at")
        return {"authorization": f"Bearer {self._token}"}

    def _ask_google_auth(self) -> Any:
        auth = require("google.auth", "cloud")
        try:
            if self._key:
                account = require("google.oauth2.service_account", "cloud").Credentials
                found = account.from_service_account_info(
                    self._key, scopes=_READ_ONLY, always_use_jwt_access=True
                )
            elif self._file:
                found = auth.load_credentials_from_file(self._file, _READ_ONLY)[0]
            else:
                found = auth.default(_READ_ONLY)[0]
            require("google.auth.transport.requests", "cloud")
            return require("obstore.auth.google", "cloud").GoogleCredentialProvider(found)()
        except auth.exceptions.GoogleAuthError as error:
            raise StorageError(f"cannot get a token for Cloud Storage: {error}") from None
