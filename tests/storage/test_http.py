"""URLs, headers, redirects, secrets, certificates and proxies."""

import base64
import itertools
import logging
import ssl
import subprocess
import sys
import traceback

import httpx
import pytest
import trustme

from asyncpipe.core.errors import ArgumentError, StorageError
from tests.storage.reading import DATA, read
from tests.storage.server import Act, Server

SIGNED = "?X-Amz-Credential=a%2Fb%2fc&x={1..3}*[a]'~%7E+&X-Amz-Signature=hush%3D"


def redirect(location, status=302):
    return Act(status=status, headers={"Location": location})


def basic(login):
    return "Basic " + base64.b64encode(login).decode()


async def test_a_signed_url_is_sent_as_written(context, server, client):
    url = server.put("/a/b", DATA).replace("/a/b", "/a%2fb")
    server.plan = [Act(cut=9)]
    assert await read(context, url + SIGNED + "#part", client=client) == DATA
    assert [request.target for request in server.requests] == ["/a%2fb" + SIGNED] * 2


async def test_only_what_cannot_be_sent_is_escaped(context, server, client):
    server.put("/a b/é#[1]%\r\nX: y", DATA)
    assert await read(context, server.url + "/a b/é%23[1]%25\r\nX: y", client=client) == DATA
    assert "x" not in server.requests[0].headers


@pytest.mark.parametrize(
    "act",
    [Act(status=403), Act(status=503), Act(cut=-1), Act(cut=0), Act(headers={"bad name": ""})],
)
async def test_no_secret_reaches_an_error_or_a_log(context, server, client, caplog, act):
    caplog.set_level(logging.INFO)
    url = server.put("/a", DATA).replace("//", "//me:hush@") + SIGNED
    server.always = act
    with pytest.raises(StorageError, match=server.url + "/a") as caught:
        await read(context, url, client=client, retries=1)
    assert "hush" not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert server.requests[0].headers["authorization"] == basic(b"me:hush")


async def test_another_origin_gets_the_range_and_nothing_else(
    context, server, other_server, client
):
    if client:
        client.headers["X-Client"] = "hush"
        client.auth = ("me", "hush")
        client.follow_redirects = True
    server.always = redirect(other_server.put("/real", DATA) + SIGNED, 307)
    other_server.plan = [Act(cut=5000)]
    url = server.url.replace("//", "//me:hush@") + "/a"
    assert await read(context, url, client=client, headers={"X-Key": "hush"}) == DATA
    assert [request.headers["x-key"] for request in server.requests] == ["hush"]
    assert [request.start for request in other_server.requests] == [0, 4999]
    for request in other_server.requests:
        assert request.target == "/real" + SIGNED
        assert not {"x-key", "x-client", "authorization"} & set(request.headers)


async def test_the_same_origin_keeps_the_headers(context, server, client):
    server.put("/b/c", DATA)
    server.plan = [redirect("../b/c?q=%2F")]
    assert await read(context, server.url + "/a/x", client=client, headers={"K": "v"}) == DATA
    assert (server.requests[1].target, server.requests[1].headers["k"]) == ("/b/c?q=%2F", "v")


async def test_bad_redirects(context, server, client, tmp_path):
    server.always = redirect("/again")
    with pytest.raises(StorageError, match="over 10 redirects"):
        await read(context, server.url, client=client)
    (path := tmp_path / "private").write_text("x")
    server.always = redirect(path.as_uri())
    with pytest.raises(StorageError, match="not an HTTP URL"):
        await read(context, server.url, client=client)


@pytest.mark.parametrize("url", ["http://", "http://127.0.0.1:port/x", "http://127.0.0.1:99999/"])
async def test_a_bad_url_fails_at_once(context, url):
    with pytest.raises(StorageError, match="cannot read"):
        await read(context, url)
    assert context.meter.retries == 0


@pytest.mark.parametrize("style", ["plain", "async", "auth"])
async def test_credentials_are_asked_for_on_each_connection(context, server, style):
    tokens = map(str, itertools.count())

    def plain():
        return {"Authorization": next(tokens)}

    async def later():
        return plain()

    def auth(request):
        request.headers.update(plain())
        return request

    server.plan = [Act(cut=10), Act(status=503)]
    async with httpx.AsyncClient(auth=auth, verify=False) as client:
        ways = {"plain": {"headers": plain}, "async": {"headers": later}}
        settings = ways.get(style, {"client": client})
        assert await read(context, server.put("/a", DATA), **settings) == DATA
    assert [request.headers["authorization"] for request in server.requests] == ["0", "1", "2"]


async def test_headers_from_a_function_are_checked(context, server):
    with pytest.raises(ArgumentError, match="one line"):
        await read(context, server.put("/a", DATA), headers=lambda: {"K": "a\r\nB: c"})


async def test_a_mock_transport_is_honoured(context, server):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=DATA))
    async with httpx.AsyncClient(transport=transport) as client:
        assert await read(context, server.url + "/a", client=client) == DATA
    assert not server.requests


@pytest.fixture
def secure(tmp_path, monkeypatch):
    for name in "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE":
        monkeypatch.delenv(name, raising=False)
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Server(tls) as server:
        yield server


async def test_an_unknown_certificate_is_refused(context, secure):
    async with httpx.AsyncClient() as own:
        for client in None, own:
            with pytest.raises(StorageError, match="CERTIFICATE_VERIFY_FAILED"):
                await read(context, secure.put("/a", DATA), client=client)
    assert (context.meter.retries, secure.requests) == (0, [])


@pytest.mark.parametrize("name", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
async def test_ca_variables(secure, context, tmp_path, monkeypatch, name):
    monkeypatch.setenv(name, str(tmp_path / "ca.pem"))
    secure.plan = [Act(cut=5000, how="reset"), Act(cut=5000)]
    assert await read(context, secure.put("/a", DATA)) == DATA


@pytest.mark.parametrize("bypass", [False, True])
async def test_proxy_variables(context, server, other_server, monkeypatch, bypass):
    monkeypatch.setenv("HTTP_PROXY", other_server.url.replace("//", "//me:pw@"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1" if bypass else "")
    other_server.put("/a", b"proxied")
    url = server.put("/a", b"direct")
    assert await read(context, url) == (b"direct" if bypass else b"proxied")
    if not bypass:
        (request,) = other_server.requests
        assert (request.target, request.headers["proxy-authorization"]) == (url, basic(b"me:pw"))


def test_libraries_and_certificates_load_off_the_loop(secure, tmp_path, monkeypatch, pytestconfig):
    script = """
import asyncio, ssl, sys, threading
from tests.storage.reading import new_context, read

def watch(event, arguments):
    if event in ("import", "open") and threading.current_thread() is threading.main_thread():
        print(event, arguments[0])

load = ssl.SSLContext.load_verify_locations
ssl.SSLContext.load_verify_locations = lambda *a: (watch("open", ["ca"]), load(*a))

async def main():
    context = new_context()
    assert not {"aiohttp", "httpx", "aiofiles", "obstore"} & set(sys.modules)
    sys.addaudithook(watch)
    assert await read(context, sys.argv[1]) == b"x"
    await context.scope.close()
    print("done")

asyncio.run(main())
"""
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    command = [sys.executable, "-c", script, secure.put("/a", b"x")]
    assert subprocess.check_output(command, cwd=pytestconfig.rootpath).startswith(b"done")
