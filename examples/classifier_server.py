"""An image classifier on FastAPI: requests are decoded on threads and batched for the model.

    pip install ".[image,torch,serve]"
    python examples/classifier_server.py
    curl --data-binary @photo.jpg http://127.0.0.1:8000/classify
    curl http://127.0.0.1:8000/metrics

The model is timm/resnet18.a1_in1k from Hugging Face; the answer is an ImageNet class number.
"""

import argparse
import contextlib

import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import Response
from huggingface_hub import hf_hub_download
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from safetensors.torch import load_file
from torch.nn import functional

import asyncpipe as ap
from asyncpipe import image

LARGEST_UPLOAD = 20 << 20
MOST_PIXELS = 50_000_000
DEADLINE_SECONDS = 10


def prepare(data):
    pixels = image.center_crop(
        image.decode(data, max_pixels=MOST_PIXELS), (224, 224), fraction=0.95
    )
    return image.normalize(pixels, layout="CHW")


class ResNet18:
    """The forward pass over the published weights, so that only torch is needed."""

    def __init__(self):
        self.weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def convolve(self, x, convolution, norm, stride=1):
        kernel = self.weights[f"{convolution}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(self.weights[f"{norm}.{part}"] for part in parts))

    def block(self, x, name):
        shrinks = f"{name}.downsample.0.weight" in self.weights
        y = self.convolve(x, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1).relu_()
        y = self.convolve(y, f"{name}.conv2", f"{name}.bn2")
        if shrinks:
            x = self.convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        return (x + y).relu_()

    @torch.inference_mode()
    def __call__(self, images):
        x = torch.as_tensor(images).contiguous(memory_format=torch.channels_last)
        x = functional.max_pool2d(self.convolve(x, "conv1", "bn1", 2).relu_(), 3, 2, 1)
        for layer in range(1, 5):
            x = self.block(self.block(x, f"layer{layer}.0"), f"layer{layer}.1")
        scores = functional.linear(
            x.mean((2, 3)), self.weights["fc.weight"], self.weights["fc.bias"]
        )
        best = scores.softmax(1).max(1)
        return {"class": best.indices.tolist(), "probability": best.values.tolist()}


class Metrics:
    """Reads the service's statistics whenever Prometheus asks."""

    def __init__(self, service):
        self.service = service

    def collect(self):
        stats = self.service.stats()
        yield GaugeMetricFamily("classifier_pending", "Requests not yet answered", stats.pending)
        yield GaugeMetricFamily("classifier_queue_depth", "Requests waiting", stats.queue_depth)
        outcomes = ("served", "failed", "timed_out", "cancelled", "rejected")
        labelled = [
            ("requests", "outcome", {outcome: getattr(stats, outcome) for outcome in outcomes}),
            ("batches", "size", stats.batch_sizes),
        ]
        for name, label, values in labelled:
            family = CounterMetricFamily(f"classifier_{name}", f"By {label}", labels=[label])
            for key, value in values.items():
                family.add_metric([str(key)], value)
            yield family
        for name, about, times in (
            ("latency", "Until the answer", stats.latency_histogram),
            ("queue", "Until the model began", stats.queue_time_histogram),
        ):
            yield HistogramMetricFamily(
                f"classifier_{name}_seconds", about, buckets=times.buckets, sum_value=times.sum
            )


def make_app(max_pending=256):
    service = (
        ap.requests()
        .map(prepare, executor="thread")
        .batch(16)
        .map(ResNet18())
        .unbatch()
        .serve(max_pending=max_pending)
    )
    registry = CollectorRegistry()
    registry.register(Metrics(service))

    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with service:  # At shutdown this answers what was accepted.
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/classify")
    async def classify(request: Request):
        data = bytearray()
        async for part in request.stream():
            data += part
            if len(data) > LARGEST_UPLOAD:
                raise HTTPException(413, f"an image may have at most {LARGEST_UPLOAD} bytes")
        try:
            return await service(bytes(data), timeout=DEADLINE_SECONDS)
        except image.ImageError as error:
            raise HTTPException(400, str(error)) from None
        except (ap.Overloaded, TimeoutError):
            raise HTTPException(503, "too busy", headers={"Retry-After": "1"}) from None

    @app.get("/metrics")
    async def metrics():
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-pending", type=int, default=256)
    options = parser.parse_args()
    uvicorn.run(
        make_app(options.max_pending), host="127.0.0.1", port=options.port, access_log=False
    )
