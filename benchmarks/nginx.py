"""nginx on loopback, standing in for an object store.

Every response waits 20 ms. Under /capped/ each connection is also held to 50 MB/s. Range, ETag
and conditional requests work as for any static file. The server shares the cores with the loader.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

_ORIGIN = "ASYNCPIPE_BENCHMARK_ORIGIN"
_ECHO_MODULE = Path("/usr/lib/nginx/modules/ngx_http_echo_module.so")
_CONFIG = """
{load_echo}
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{ worker_connections 1024; }}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    default_type application/octet-stream;
    sendfile on;
    keepalive_requests 1000000;
    open_file_cache max=600;
    server {{
        listen 127.0.0.1:{port} backlog=1024;
        location /delayed/ {{ echo_sleep 0.02; echo_exec /now$uri; }}
        location /capped/ {{ echo_sleep 0.02; echo_exec /now$uri; }}
        location /now/delayed/ {{ internal; alias corpus/; }}
        location /now/capped/ {{
            internal;
            alias corpus/;
            limit_rate 50000000;
            # nginx pauses after each piece, so large pieces would let short ranges beat the cap.
            sendfile_max_chunk 250000;
        }}
    }}
}}
"""


def url(path, *, capped=False):
    """Where the running server offers a file of the corpus."""
    route = "capped" if capped else "delayed"
    return f"{os.environ[_ORIGIN]}/{route}/{'/'.join(Path(path).parts[-2:])}"


@contextmanager
def serving(root):
    """Serve the files in the folders of `root`, to this process and those that it starts."""
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not program:
        raise SystemExit("The HTTP rows need nginx with the echo module: apt install nginx-light")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    load_echo = f"load_module {_ECHO_MODULE};" if _ECHO_MODULE.exists() else ""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "corpus").symlink_to(root)
        Path(home, "nginx.conf").write_text(_CONFIG.format(load_echo=load_echo, port=port))
        with subprocess.Popen([program, "-p", home, "-c", "nginx.conf"]) as server:
            try:
                _await_listening(server, port)
                os.environ[_ORIGIN] = f"http://127.0.0.1:{port}"
                yield
            finally:
                server.kill()


def _await_listening(server, port):
    while server.poll() is None:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.01)
    raise SystemExit("nginx did not start. It needs the echo module: apt install nginx-light")
