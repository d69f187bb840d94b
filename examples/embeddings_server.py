"""An OpenAI-style embeddings server, which batches the texts of all callers within a token budget.

    pip install ".[torch,serve]"
    python examples/embeddings_server.py
    curl http://127.0.0.1:8000/v1/embeddings -d '{"input": ["a cat", "a kitten"]}'
    curl http://127.0.0.1:8000/metrics

The model is sentence-transformers/all-MiniLM-L6-v2 from Hugging Face.
"""

import argparse
import base64
import contextlib
from typing import Annotated, Literal

import msgspec
import numpy as np
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import asyncpipe as ap

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DIMENSIONS = 384
MOST_TOKENS = 256  # Of one text. The model's authors cut texts off there.
MOST_TEXTS = 2048  # Of one request.
LARGEST_BODY = 4 << 20
DEADLINE_SECONDS = 60
PADDING = -1  # No token has this id, not even a literal "[PAD]".
LENGTHS = [16, 32, 64, 128, MOST_TOKENS]  # The longest text of each bucket.

Text = Annotated[str, msgspec.Meta(min_length=1, max_length=100 * MOST_TOKENS)]


class Embed(msgspec.Struct):
    input: Text | Annotated[list[Text], msgspec.Meta(min_length=1, max_length=MOST_TEXTS)]
    model: str = MODEL
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Literal[384] | None = None


class TooLong(ValueError):
    pass


class MiniLM:
    def __init__(self):
        import torch
        from transformers import AutoModel, AutoTokenizer

        self.torch, self.device = torch, "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.encoder = AutoModel.from_pretrained(MODEL).to(self.device).eval()

    def tokenize(self, texts):
        rows = [encoding.ids for encoding in self.tokenizer.encode_batch(texts)]
        if (longest := max(map(len, rows))) > MOST_TOKENS:
            raise TooLong(f"a text has {longest} tokens, and the model takes {MOST_TOKENS}")
        return rows

    def embed(self, padded):
        """The mean of each text's token vectors, scaled to length 1."""
        torch = self.torch
        with torch.inference_mode():
            ids = torch.as_tensor(padded, device=self.device)
            mask = ids != PADDING
            states = self.encoder(ids.clamp(min=0), attention_mask=mask.long()).last_hidden_state
            sums = (states * mask.unsqueeze(-1)).sum(1)
            return torch.nn.functional.normalize(sums).cpu().numpy()


def make_service(model, token_budget, max_pending):
    """Texts of like length share a batch, so little of the budget goes to padding."""

    def embed(padded):
        return {"vector": model.embed(padded), "tokens": (padded != PADDING).sum(1).tolist()}

    boundaries = [length + 1 for length in LENGTHS[:-1]]
    sizes = [token_budget // length for length in LENGTHS]
    return (
        ap.requests()
        .map(model.tokenize, batch_size=64)
        .bucket_by_length(len, boundaries, sizes, pad_value=PADDING)
        .map(embed)
        .unbatch()
        .serve(max_pending=max_pending)
    )


def reply_to(request, rows):
    """The body of the reply, from a `{"vector", "tokens"}` for each text."""
    data = []
    for index, row in enumerate(rows):
        vector = np.asarray(row["vector"], "<f4")
        is_text = request.encoding_format == "base64"
        embedding = base64.b64encode(vector.tobytes()).decode() if is_text else vector.tolist()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    tokens = sum(row["tokens"] for row in rows)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": MODEL, "usage": usage}


def as_json(body, status=200, headers=None):
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def refusal(status, message, headers=None):
    kind = "invalid_request_error" if status < 500 else "server_error"
    return as_json({"error": {"message": message, "type": kind}}, status, headers)


class Metrics:
    """Reads the service's statistics whenever Prometheus asks."""

    def __init__(self, service):
        self.service = service

    def collect(self):
        stats = self.service.stats()
        yield GaugeMetricFamily("embeddings_pending", "Texts not yet answered", stats.pending)
        requests = CounterMetricFamily("embeddings_requests", "By outcome", labels=["outcome"])
        for outcome in ("served", "failed", "timed_out", "cancelled", "rejected"):
            requests.add_metric([outcome], getattr(stats, outcome))
        yield requests
        for name, about, times in (
            ("latency", "Until the answer", stats.latency_histogram),
            ("queue", "Until the model began", stats.queue_time_histogram),
        ):
            yield HistogramMetricFamily(
                f"embeddings_{name}_seconds", about, buckets=times.buckets, sum_value=times.sum
            )


def make_app(model, token_budget=2048, max_pending=2 * MOST_TEXTS):
    service = make_service(model, token_budget, max_pending)
    registry = CollectorRegistry()
    registry.register(Metrics(service))

    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with service:  # At shutdown this answers what was accepted.
            yield

    async def embeddings(http):
        body = bytearray()
        async for part in http.stream():
            body += part
            if len(body) > LARGEST_BODY:
                return refusal(413, f"a request may have at most {LARGEST_BODY} bytes")
        try:
            request = msgspec.json.decode(body, type=Embed)
            if request.model not in (MODEL, MODEL.split("/")[1]):
                return refusal(404, f"this server has only the model {MODEL}")
            texts = [request.input] if isinstance(request.input, str) else request.input
            rows = await service.many(texts, timeout=DEADLINE_SECONDS)
        except (msgspec.DecodeError, UnicodeDecodeError, TooLong) as error:
            return refusal(400, str(error))
        except (ap.Overloaded, TimeoutError):
            return refusal(503, "too busy", {"Retry-After": "1"})
        return as_json(reply_to(request, rows))

    async def ready(_):
        return Response(status_code=200 if service.running else 503)

    async def metrics(_):
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/v1/embeddings", embeddings, methods=["POST"]),
        Route("/ready", ready),
        Route("/metrics", metrics),
    ]
    return Starlette(routes=routes, lifespan=lifespan)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--token-budget", type=int, default=2048, help="of a batch, with padding")
    options = parser.parse_args()
    if options.token_budget < MOST_TOKENS:
        parser.error(f"--token-budget must be at least {MOST_TOKENS}, for the longest text")
    app = make_app(MiniLM(), options.token_budget)
    uvicorn.run(app, host="127.0.0.1", port=options.port, access_log=False)
