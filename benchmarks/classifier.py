"""The classifier example under wrk, beside plain FastAPI and `batched` with the same model.

Each server is uvicorn in a process of its own. wrk posts one photograph over 32 connections, on
the same cores; a first, shorter load warms the server up. Every reply must have status 200.
Download the model first: `hf download timm/resnet18.a1_in1k model.safetensors`.
"""

import asyncio
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import sklearn.datasets

from benchmarks import measure
from benchmarks.harness import Row
from benchmarks.targets import times_best

PHOTO = Path(sklearn.datasets.__file__).parent / "images" / "china.jpg"
PHOTO_CLASS = 442
SCRIPT = f'wrk.method = "POST"\nwrk.body = io.open([[{PHOTO}]], "rb"):read("*a")\n'


def make_app(kind):
    from fastapi import FastAPI, Request

    from examples import classifier_server as example

    if kind == "asyncpipe":
        return example.make_app()
    app, model = FastAPI(), example.ResNet18()

    def predict(images):
        return [{"class": number} for number in model(np.stack(images))["class"]]

    if kind == "batched":
        from batched import aio

        dynamic = aio.dynamically(predict, batch_size=16)

    @app.post("/classify")
    async def classify(request: Request):
        data = await request.body()
        if kind == "batched":
            return await dynamic(await asyncio.to_thread(example.prepare, data))
        return await asyncio.to_thread(lambda: predict([example.prepare(data)])[0])

    return app


def load(url, script, seconds):
    command = ["wrk", "-t1", "-c32", f"-d{seconds}s", "--timeout", "30s", "-s", script, url]
    report = subprocess.check_output(command, text=True)
    if "Non-2xx" in report or "Socket errors" in report:
        raise measure.WrongOutput(report)
    time.sleep(1)  # For the requests that wrk walked away from.
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])


def under_wrk(row, contender, n, repeat):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/classify"
        command = [sys.executable, "-m", __name__, contender.build(n), str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()])
    try:
        reply = httpx.post(url, content=PHOTO.read_bytes(), timeout=60)
        if reply.json()["class"] != PHOTO_CLASS:
            raise measure.WrongOutput(reply.text)
        with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
            script.write(SCRIPT)
            script.flush()
            load(url, script.name, 3)
            rates = []
            for _ in range(repeat):
                measure.take_turn()
                rates.append(load(url, script.name, n))
        return {"requests/s": rates}
    finally:
        server.kill()
        server.wait()


row = Row("classifier", "ResNet-18 behind HTTP", size=10, measure=under_wrk, targets=[times_best()])
row.add("ours", "asyncpipe", needs="torch fastapi")(lambda n: "asyncpipe")
row.peer("FastAPI, a thread for each request", needs="torch fastapi")(lambda n: "plain")
row.peer("FastAPI with batched", needs="torch fastapi batched")(lambda n: "batched")

if __name__ == "__main__":
    import uvicorn

    config = uvicorn.Config(make_app(sys.argv[1]), access_log=False)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
