"""Sentence embeddings for two tenants, each under a memory limit of its own.

    pip install fastapi uvicorn "tokenizers<1" huggingface_hub
    python examples/embedding_server.py
    curl localhost:8000/acme/embed --json '{"texts": ["A boat at its moorage."]}'

Without --model and --tokenizer it downloads all-MiniLM-L6-v2 from Hugging Face.
"""

import argparse
import asyncio
from contextlib import asynccontextmanager

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

import moorage
from moorage.errors import OutOfMemoryError
from moorage.memory import Limit, Track
from moorage_cpu import HostAllocator

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LIMITS = {"acme": "512MiB", "tiny": "100MiB"}
MAX_TOKENS = 256
IN_FLIGHT = 16  # fewer than `submit` queues, so that it never blocks the event loop


class Request(BaseModel):
    texts: list[str] = Field(min_length=1, max_length=256)


class Tenant:
    """A network whose weights and working memory all count against one limit."""

    def __init__(self, runtime: moorage.Runtime, model: str, name: str, limit: str) -> None:
        self.memory = Track(Limit(HostAllocator(), limit))
        self.network = runtime.load(model, name=name, allocators={"cpu": self.memory})
        self.room = asyncio.Semaphore(IN_FLIGHT)

    async def embed(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        async with self.room:
            outputs = await asyncio.wrap_future(self.network.submit(feeds))
        pooled = (outputs["last_hidden_state"] * mask[..., None]).sum(axis=1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def create_app(model: str, tokenizer: Tokenizer, limits: dict[str, str]) -> FastAPI:
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    tenants: dict[str, Tenant] = {}

    @asynccontextmanager
    async def lifespan(app: FastAPI):
        with moorage.Runtime() as runtime:
            for name, limit in limits.items():
                tenants[name] = Tenant(runtime, model, name, limit)
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/{tenant}/embed")
    async def embed(tenant: str, request: Request) -> dict:
        if tenant not in tenants:
            raise HTTPException(404, "There is no such tenant.")
        encoded = await tokenizer.async_encode_batch(request.texts)
        ids = np.array([each.ids for each in encoded], np.int64)
        mask = np.array([each.attention_mask for each in encoded], np.int64)
        try:
            embeddings = await tenants[tenant].embed(ids, mask)
        except OutOfMemoryError as error:
            raise HTTPException(413, str(error)) from None
        return {"embeddings": embeddings.tolist(), "bytes": tenants[tenant].memory.stats.live_bytes}

    return app


def download(name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(REPOSITORY, name)


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("--model")
    flags.add_argument("--tokenizer")
    flags.add_argument("--port", type=int, default=8000)
    flags.add_argument("--limit", nargs=2, action="append", metavar=("TENANT", "SIZE"))
    given = flags.parse_args()
    vocabulary = Tokenizer.from_file(given.tokenizer or download("tokenizer.json"))
    server = create_app(
        given.model or download("onnx/model.onnx"), vocabulary, dict(given.limit or LIMITS)
    )
    uvicorn.run(server, host="127.0.0.1", port=given.port)
