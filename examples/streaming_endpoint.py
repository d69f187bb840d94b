"""An endpoint that streams a pipeline to its client, and stops it when the client leaves.

pip install ".[serve]"
python examples/streaming_endpoint.py
curl -N "http://127.0.0.1:8000/squares?count=1000000"
"""

import argparse
import asyncio
import json

import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

import asyncpipe as ap

app = FastAPI()
streams = {"open": 0, "computed": 0}


class PipelineResponse(StreamingResponse):
    """Owns its run, so that the run is closed however the response ends."""

    def __init__(self, pipeline, media_type):
        self.run = pipeline.iterate()
        super().__init__(self.run, media_type=media_type)

    async def __call__(self, scope, receive, send):
        streams["open"] += 1
        try:
            async with self.run:
                await super().__call__(scope, receive, send)
        finally:
            streams["open"] -= 1


async def look_up(number):
    await asyncio.sleep(0.01)  # Stands in for a database or a model.
    streams["computed"] += 1
    return json.dumps({"number": number, "square": number**2}) + "\n"


@app.get("/squares")
async def squares(count: int = 1000):
    lines = ap.range(min(count, 10**9)).map(look_up, concurrency=16)
    return PipelineResponse(lines.batch(64, timeout=0, collate="".join), "application/x-ndjson")


@app.get("/streams")
async def status():
    return streams


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8000)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port)
