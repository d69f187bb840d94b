import argparse
import base64
import contextlib
import importlib.util
import json
import math
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

import benchmarks.embeddings
from benchmarks import arguments
from benchmarks.embeddings import servers
from benchmarks.measure import WrongOutput
from benchmarks.words import words

CONNECTIONS = 64
SECONDS = {"real": 4, "free": 3}  # Of a pass.
CHECKED = 24
START_SECONDS = 240
SCRIPT = """
local requests, turn = {}, 0
function init(args)
  for body in io.lines(args[1]) do
    table.insert(requests, wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body))
  end
end
function request()
  turn = turn % #requests + 1
  return requests[turn]
end
function done(summary, latency)
  local e = summary.errors
  print(summary.requests, summary.duration, latency:percentile(99),
        e.connect + e.read + e.write + e.status + e.timeout)
end
"""


def make_bodies(count=1000):
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(16), 0.8, count).clip(4, 120).astype(int)
    texts = [" ".join(rng.choice(words(), length)) for length in lengths]
    return [json.dumps({"input": text, "encoding_format": "base64"}) for text in texts]


def vector_of(reply):
    return np.frombuffer(base64.b64decode(reply["data"][0]["embedding"]), "<f4")


def each_alone(model_name, bodies):
    model = servers.MODELS[model_name]()
    replies = [servers.answer(model, [servers.parse(body)], in_buckets=False) for body in bodies]
    return np.array([vector_of(reply) for [reply] in replies])


@contextlib.contextmanager
def running(name, model_name, options, folder, probe):
    """Gives the URL, once the server has answered the `probe`."""
    with socket.create_server((servers.HOST, 0)) as free:
        port = free.getsockname()[1]
    url, log = f"http://{servers.HOST}:{port}{servers.PATH}", folder / "server.log"
    environment = os.environ | {
        "EMBEDDINGS_SERVER": name,
        "EMBEDDINGS_MODEL": model_name,
        "EMBEDDINGS_PORT": str(port),
        "EMBEDDINGS_BUCKETS": str(int(not options.plain_peers)),
        "EMBEDDINGS_WAIT_MS": str(options.wait_ms),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",  # The model was fetched for `each_alone`.
        "TMPDIR": str(folder),  # For the peers' Unix sockets.
    }
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", servers.__name__],
            env=environment, stdout=output, stderr=output, start_new_session=True,
        )  # fmt: skip
    try:
        deadline = time.monotonic() + START_SECONDS
        while not answers(url, probe):
            if server.poll() is not None or time.monotonic() > deadline:
                raise WrongOutput(f"{name} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.2)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # With its workers.
        server.wait()


def post(url, body):
    headers = {"Content-Type": "application/json"}
    return httpx.post(url, content=body, headers=headers, timeout=60, trust_env=False)


def answers(url, body):
    try:
        return post(url, body).status_code == 200
    except httpx.TransportError:
        return False


def check(url, bodies, expected):
    with ThreadPoolExecutor(len(bodies)) as pool:
        vectors = list(pool.map(lambda body: vector_of(post(url, body).json()), bodies))
    if not np.allclose(vectors, expected, atol=1e-4):
        raise WrongOutput("a vector differs from that of the model alone")


def under_wrk(url, folder, seconds):
    """Requests a second, and the 99th percentile of their latency in milliseconds."""
    options = ["-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout", "60s"]
    command = ["wrk", *options, "-s", folder / "load.lua", url, "--", folder / "bodies"]
    report = subprocess.check_output(command, text=True)
    requests, microseconds, p99, errors = map(float, report.splitlines()[-1].split())
    if errors:
        raise WrongOutput(report)
    return requests / microseconds * 1e6, p99 / 1000 if requests else math.inf


def measure(name, model_name, options, folder, bodies, expected):
    with running(name, model_name, options, folder, bodies[0]) as url:
        check(url, bodies[:CHECKED], expected)
        passes = []
        for seconds in [1] + [1 if options.quick else SECONDS[model_name]] * options.repeat:
            passes.append(under_wrk(url, folder, seconds))
            post(url, bodies[0])  # It queues behind the requests that wrk walked away from.
    rates, p99s = zip(*passes[1:], strict=True)
    return {"requests/s": rates, "p99 ms": p99s}


def show(model_name, results):
    print(f"\nThe {model_name} model, {CONNECTIONS} connections")
    print(f"{'':22}{'requests/s':>12}{'p99 ms':>10}{'asyncpipe / it':>16}")
    ours = statistics.median(results["asyncpipe"]["requests/s"])
    for name, result in results.items():
        rate, p99 = map(statistics.median, result.values())
        ratio = f"{ours / rate:.2f}" if rate else "-"
        print(f"{name:22}{rate:12,.0f}{p99:10.1f}{ratio:>16}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.embeddings",
        description=benchmarks.embeddings.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--model", choices=servers.MODELS, help="only this one")
    parser.add_argument("--plain-peers", action="store_true", help="peers pad whole batches")
    parser.add_argument("--wait-ms", type=int, default=2, help="of LitServe and mosec, for a batch")
    options = arguments.parse(parser, argv)
    if not shutil.which("wrk"):
        parser.error("wrk is not installed")
    names = []
    for name, (package, _) in servers.SERVERS.items():
        if importlib.util.find_spec(package):
            names.append(name)
        else:
            print(f"{name} is left out: pip install {package}")
    bodies, results = make_bodies(), {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "load.lua").write_text(SCRIPT)
        (folder / "bodies").write_text("\n".join(bodies))
        for model in [options.model] if options.model else servers.MODELS:
            expected = each_alone(model, bodies[:CHECKED])
            results[model] = {
                name: measure(name, model, options, folder, bodies, expected) for name in names
            }
            show(model, results[model])
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
