"""The example server, over loopback."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import ROOT
from tests.support.models import Builder, assert_close, oracle

WORDS = ["[PAD]", "a", "boat", "at", "its", "moorage", "sails", "away"]


@pytest.fixture
def small(tmp_path):
    """An encoder with MiniLM's inputs and output, its tokenizer, and the tenants' limits."""
    graph = Builder()
    names = ("input_ids", "attention_mask", "token_type_ids")
    ids, *_ = (graph.input(name, ("batch", "length"), np.int64) for name in names)
    hidden = graph.MatMul(graph.Gather(graph.weight(len(WORDS), 64), ids), graph.weight(64, 64))
    onnx.save(graph.model(last_hidden_state=graph.Tanh(hidden)), tmp_path / "model.onnx")
    tokenizer = Tokenizer(models.WordLevel({w: at for at, w in enumerate(WORDS)}, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    limits = ["--limit", "acme", "64MiB", "--limit", "tiny", "256KiB"]
    return tmp_path / "model.onnx", tmp_path / "tokenizer.json", limits


@pytest.fixture
def minilm():
    from huggingface_hub import hf_hub_download

    files = ("onnx/model.onnx", "tokenizer.json")
    return *(hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in files), []


@contextmanager
def serving(model, tokenizer, limits):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--model", model, "--tokenizer", tokenizer, "--port", str(port), *limits]
    server = subprocess.Popen([sys.executable, ROOT / "examples/embedding_server.py", *flags])
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=200, trust_env=False
        ) as client:
            for _ in range(2000):
                assert server.poll() is None
                try:
                    client.get("/docs")
                    break
                except httpx.ConnectError:
                    time.sleep(0.1)
            yield client
    finally:
        server.terminate()
        server.wait(60)


def expected(model, tokenizer, text):
    encoder = Tokenizer.from_file(str(tokenizer))
    encoder.no_padding()
    ids = np.array([encoder.encode(text).ids])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    pooled = oracle(model, feeds)["last_hidden_state"][0].mean(axis=0)
    return pooled / np.linalg.norm(pooled)


@pytest.mark.parametrize("encoder", ["small", pytest.param("minilm", marks=pytest.mark.full)])
def test_one_tenant_reaches_its_limit_while_the_other_stays_right(request, encoder):
    model, tokenizer, limits = request.getfixturevalue(encoder)
    texts = ["a boat at its moorage", "a boat sails away at its moorage a boat"]
    right = np.array([expected(model, tokenizer, text) for text in texts])
    with serving(model, tokenizer, limits) as client, ThreadPoolExecutor(8) as pool:

        def embed(tenant, texts):
            return client.post(f"/{tenant}/embed", json={"texts": texts})

        greedy = ["a boat " * 100] * 32
        pairs = [
            (pool.submit(embed, "acme", texts), pool.submit(embed, "tiny", greedy))
            for _ in range(20)
        ]
        for served, refused in pairs:
            assert_close(np.float32(served.result().json()["embeddings"]), right)
            assert refused.result().status_code == 413
            assert "working memory of 'tiny'" in refused.result().json()["detail"]
        assert_close(np.float32(embed("tiny", texts).json()["embeddings"]), right)
        assert embed("nobody", texts).status_code == 404
