"""Paths and URLs: what kind one is, and how to name it without giving away a secret."""

import hashlib
import re

_WEB = re.compile(r"(https?://)(?:[^/?#]*@)?([^?#]*)\??([^#]*)", re.IGNORECASE)
_PASSWORD = re.compile(r"(?<=://)[^/@:]*:[^/]*@")
_SECRETS_IN_TEXT = re.compile(r"(?<=://)[^/\s]*@|\?[^\s]+")
_SIGNATURE = re.compile(r"(^|&)(x-(amz|goog|oss)-)?sig(nature)?=", re.IGNORECASE)
# What S3, CloudFront, Cloud Storage, Azure and their likes change when they sign a URL again.
_SIGNING = re.compile(
    r"(x-(amz|goog|oss)-[\w-]+|sig(nature)?|expires|policy|key-?(pair-id|name)|security-token"
    r"|(aws|oss)accesskeyid|googleaccessid|s[eiprstv]|spr|srt|sip|sk(oid|tid|[estv]))=",
    re.IGNORECASE,
)


def scheme(location: str) -> str:
    """`https`, `s3` and so on; empty for a path."""
    name, separator, _ = location.partition("://")
    return name.lower() if separator and name.isalnum() else ""


def is_local(location: str) -> bool:
    return "://" not in location or scheme(location) in ("", "file")


def is_web(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def is_hub(location: str) -> bool:
    return location[:5].lower() == "hf://"


def shown(file: str) -> str:
    """The location without password or query: for errors, logs and records."""
    if web := _WEB.match(file):
        return web[1] + web[2]
    return str(file) if is_local(file) else _PASSWORD.sub("", str(file), count=1)


def scrubbed(text: str) -> str:
    """Another library's message, without the passwords and queries of any URL in it."""
    return _SECRETS_IN_TEXT.sub("", text)


def identity(file: str) -> str:
    """A short hash that tells `?id=1` from `?id=2`, but outlives a renewed signature."""
    if "://" not in file:
        return digest(str(file), "")
    query = web[3] if (web := _WEB.match(file)) else ""
    if _SIGNATURE.search(query):
        query = "&".join(part for part in query.split("&") if not _SIGNING.match(part))
    return digest(shown(file), query)


def digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=12).hexdigest()
