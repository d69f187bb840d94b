"""`python -m benchmarks.embeddings.servers`: one server, which the environment describes.

The peers start worker processes that import this module anew, and so read the same environment.
"""

import os
from bisect import bisect_left
from collections import defaultdict

import msgspec
import numpy as np
import uvicorn

from examples import embeddings_server as example

HOST, PATH = "127.0.0.1", "/v1/embeddings"
PEER_BATCH = 32  # Half of wrk's connections, so that one batch fills while another runs.


class FreeModel:
    def tokenize(self, texts):
        return [list(map(len, text.split())) for text in texts]

    def embed(self, padded):
        vectors = np.zeros((len(padded), example.DIMENSIONS), np.float32)
        vectors[:, 0] = np.maximum(padded, 0).sum(1)
        return vectors


MODELS = {"real": example.MiniLM, "free": FreeModel}


def load_model():
    return MODELS[os.environ["EMBEDDINGS_MODEL"]]()


def wait_ms():
    """LitServe and mosec need some wait to form a batch."""
    return int(os.environ["EMBEDDINGS_WAIT_MS"])


def parse(body):
    return msgspec.json.decode(body, type=example.Embed)


def answer(model, requests, *, in_buckets=None):
    """The replies to a batch of requests. wrk sends one text in each."""
    if in_buckets is None:
        in_buckets = os.environ["EMBEDDINGS_BUCKETS"] == "1"
    rows, buckets = model.tokenize([request.input for request in requests]), defaultdict(list)
    for index, row in enumerate(rows):
        buckets[in_buckets and bisect_left(example.LENGTHS, len(row))].append(index)
    replies = [None] * len(requests)
    for indices in buckets.values():
        padded = np.full((len(indices), max(len(rows[i]) for i in indices)), example.PADDING)
        for place, index in enumerate(indices):
            padded[place, : len(rows[index])] = rows[index]
        for index, vector in zip(indices, model.embed(padded), strict=True):
            row = {"vector": vector, "tokens": len(rows[index])}
            replies[index] = example.reply_to(requests[index], [row])
    return replies


def serve_asyncpipe(port):
    uvicorn.run(example.make_app(load_model()), host=HOST, port=port, access_log=False)


def serve_batched(port):
    from batched import aio
    from fastapi import FastAPI

    app, model = FastAPI(), load_model()
    dynamic = aio.dynamically(
        lambda requests: answer(model, requests), batch_size=PEER_BATCH, timeout_ms=0
    )

    async def embeddings(http):
        return example.as_json(await dynamic(parse(await http.body())))

    app.add_route(PATH, embeddings, methods=["POST"])  # As plain a route as the example's.
    uvicorn.run(app, host=HOST, port=port, access_log=False)


def serve_litserve(port):
    import litserve

    from benchmarks.embeddings.litserve_api import Api

    api = Api(max_batch_size=PEER_BATCH, batch_timeout=wait_ms() / 1000, api_path=PATH)
    server = litserve.LitServer(api, accelerator="cpu", timeout=False, fast_queue=True)
    server.run(HOST, port, log_level="warning", generate_client_file=False, access_log=False)


def serve_mosec(port):
    os.environ.update(MOSEC_ADDRESS=HOST, MOSEC_PORT=str(port), MOSEC_TIMEOUT="60000")
    import mosec

    from benchmarks.embeddings.mosec_worker import Worker

    server = mosec.Server()
    server.append_worker(Worker, max_batch_size=PEER_BATCH, max_wait_time=wait_ms(), route=PATH)
    server.run()


# By name: the package that each needs, and how it is started.
SERVERS = {
    "asyncpipe": ("asyncpipe", serve_asyncpipe),
    "LitServe": ("litserve", serve_litserve),
    "mosec": ("mosec", serve_mosec),
    "FastAPI with batched": ("batched", serve_batched),
}

if __name__ == "__main__":
    SERVERS[os.environ["EMBEDDINGS_SERVER"]][1](int(os.environ["EMBEDDINGS_PORT"]))
