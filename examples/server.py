"""An HTTP server for embeddings and text generation, with readiness checks and Prometheus metrics.

    python -m examples.server --embedder intfloat/e5-small-v2 --generator distilbert/distilgpt2

A model is a Hugging Face name or directory, or the output of `tilewright optimize`. This needs the
`serve` extra. There is no authentication, so it listens on loopback unless --host is given.
"""

import argparse
import asyncio
import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import prometheus_client
import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Response
from pydantic import BaseModel, Field
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright
from tilewright.prometheus import Collector

MAX_QUEUED_ITEMS = 1024

logger = logging.getLogger("uvicorn.error")

Text = Annotated[str, Field(min_length=1, max_length=20_000)]


@dataclass(frozen=True)
class Settings:
    """Models are warmed up for every shape up to `batch_size` texts of `warmup_length` tokens."""

    protect: bool = True
    batch_size: int = 16
    warmup_length: int = 128

    def list_warmup_lengths(self, max_length: int) -> list[int]:
        """Unequal lengths, so that the warm-up batch is padded."""
        length = min(self.warmup_length, max_length)
        return [max(length // (1 + index), 1) for index in range(self.batch_size)]


class EmbeddingRequest(BaseModel):
    input: Text | Annotated[list[Text], Field(min_length=1, max_length=256)]


class CompletionRequest(BaseModel):
    prompt: Text
    max_tokens: int = Field(16, ge=1, le=256)


def load_compiled(location: str, load_pretrained: Callable, protect: bool):
    manifest = Path(location, "tilewright.json")
    model = tilewright.load(location) if manifest.is_file() else load_pretrained(location)
    if protect and manifest.is_file():  # Keep a stored level, such as "full".
        protect = json.loads(manifest.read_bytes())["options"].get("protect") or True
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return tilewright.compile(model.to(device).eval(), protect=protect)


class Embedder:
    def __init__(self, location: str, settings: Settings):
        self.model = load_compiled(location, SentenceTransformer, settings.protect)
        lengths = settings.list_warmup_lengths(self.model.max_seq_length)
        texts = ["a " * length for length in lengths]
        tilewright.warmup(self.model, [texts], method=self.run_batch)

    def run_batch(self, texts: list[str]) -> list[list[float]]:
        return self.model.encode(texts, batch_size=len(texts), show_progress_bar=False).tolist()


class Generator:
    """Greedy decoding. A request is its prompt's token IDs and the number of tokens to add."""

    def __init__(self, location: str, settings: Settings):
        self.tokenizer = AutoTokenizer.from_pretrained(location, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.model = load_compiled(location, AutoModelForCausalLM.from_pretrained, settings.protect)
        self.max_length = getattr(self.model.config, "max_position_embeddings", 2048)
        stop_ids = self.model.generation_config.eos_token_id
        self.stop_ids = set(stop_ids if isinstance(stop_ids, list) else [stop_ids])
        token_id = self.tokenizer("a", add_special_tokens=False)["input_ids"][0]
        lengths = settings.list_warmup_lengths(self.max_length // 2)
        tilewright.warmup(self.model, [self._create_inputs([[token_id] * n for n in lengths])])

    def _create_inputs(self, prompts: list[list[int]]) -> dict:
        padded = self.tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        options = {"do_sample": False, "pad_token_id": self.tokenizer.pad_token_id}
        return {**padded.to(self.model.device), **options}

    def run_batch(self, requests: list[tuple[list[int], int]]) -> list[list[int]]:
        prompts, token_limits = map(list, zip(*requests, strict=True))
        length, token_limit = max(map(len, prompts)), max(token_limits)
        if len(requests) > 1 and length + token_limit > self.max_length:  # Each one fits alone.
            return [self.run_batch([request])[0] for request in requests]
        sequences = self.model.generate(**self._create_inputs(prompts), max_new_tokens=token_limit)
        return [
            self._truncate_at_stop(tokens[:limit])
            for tokens, limit in zip(sequences[:, length:].tolist(), token_limits, strict=True)
        ]

    def _truncate_at_stop(self, tokens: list[int]) -> list[int]:
        return tokens[: next((i for i, t in enumerate(tokens) if t in self.stop_ids), None)]


class Metrics:
    def __init__(self):
        self.registry = registry = prometheus_client.CollectorRegistry()
        registry.register(Collector())  # tilewright_checks_total, _replays_total and _faults_total
        self.ready = prometheus_client.Gauge(
            "server_ready", "1 while a model accepts requests", ["model"], registry=registry
        )
        self.latency = prometheus_client.Histogram(
            "server_request_seconds", "Request latency", ["path", "status"], registry=registry
        )
        self.batch_size = prometheus_client.Histogram(
            "server_batch_size",
            "Texts in each call of a model",
            ["model"],
            buckets=[1, 2, 4, 8, 16, 32, 64],
            registry=registry,
        )


class Worker:
    """Loads one model and runs it in a thread. Items that arrive during a call form the next batch.

    `state` is `starting`, `ready` or `failed`. A failed worker never recovers, because a fault that
    Tilewright could not repair means that the memory or the device is defective.
    """

    def __init__(self, name: str, load_model: Callable, batch_size: int, metrics: Metrics):
        self.name, self.state, self._load_model = name, "starting", load_model
        self._queue, self._max_batch_size = asyncio.Queue(), batch_size
        self._batch_sizes = metrics.batch_size.labels(name)
        metrics.ready.labels(name).set_function(lambda: self.state == "ready")

    def require_ready(self) -> None:
        if self.state != "ready":
            raise HTTPException(503, f"the {self.name}'s state is {self.state!r}")

    async def submit_items(self, items: list) -> list:
        self.require_ready()
        if self._queue.qsize() + len(items) > MAX_QUEUED_ITEMS:
            raise HTTPException(429, f"the {self.name}'s queue is limited to {MAX_QUEUED_ITEMS}")
        futures = [asyncio.get_running_loop().create_future() for _ in items]
        for entry in zip(items, futures, strict=True):
            self._queue.put_nowait(entry)
        return await asyncio.gather(*futures)

    async def serve_forever(self, loading_lock: asyncio.Lock) -> None:
        with ThreadPoolExecutor(1, self.name) as executor:
            try:
                async with loading_lock:
                    self.model = await asyncio.wrap_future(executor.submit(self._load_model))
            except Exception:
                logger.exception("the %s failed to load", self.name)
                self.state = "failed"
                return
            self.state = "ready"
            while True:
                batch = [await self._queue.get()]
                while len(batch) < self._max_batch_size and not self._queue.empty():
                    batch.append(self._queue.get_nowait())
                items, futures = zip(*batch, strict=True)
                results = await asyncio.wrap_future(executor.submit(self._run_batch, list(items)))
                for future, result in zip(futures, results, strict=True):
                    if not future.cancelled():
                        is_error = isinstance(result, Exception)
                        (future.set_exception if is_error else future.set_result)(result)

    def _run_batch(self, items: list) -> list:
        """A result or an exception for each item."""
        self._batch_sizes.observe(len(items))
        try:
            self.require_ready()
            return self.model.run_batch(items)
        except tilewright.FaultError as error:
            self.state = "failed"
            return [HTTPException(503, f"hardware fault: {error}")] * len(items)
        except Exception as error:
            return [error] * len(items)


def create_app(embedder: str | None, generator: str | None, settings: Settings) -> FastAPI:
    metrics = Metrics()
    models = {"embedder": (Embedder, embedder), "generator": (Generator, generator)}
    workers = {
        name: Worker(name, partial(model_class, location, settings), settings.batch_size, metrics)
        for name, (model_class, location) in models.items()
        if location
    }

    @asynccontextmanager
    async def run_workers(app):
        # The port opens at once, so that probes get a response while the models compile.
        lock = asyncio.Lock()  # `from_pretrained` is not thread-safe.
        tasks = [asyncio.create_task(worker.serve_forever(lock)) for worker in workers.values()]
        yield
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    app = FastAPI(title="Tilewright example server", lifespan=run_workers)

    @app.middleware("http")
    async def record_latency(request, call_next):
        start, status = time.perf_counter(), 500
        try:
            response = await call_next(request)
            status = response.status_code
            return response
        finally:
            if request.url.path in ("/v1/embeddings", "/v1/completions"):
                metrics.latency.labels(request.url.path, status).observe(
                    time.perf_counter() - start
                )

    def get_ready_worker(name: str) -> Worker:
        if name not in workers:
            raise HTTPException(404, f"the server was started without --{name}")
        workers[name].require_ready()
        return workers[name]

    def report_states(response: Response, accepted_states: tuple[str, ...]) -> dict[str, str]:
        states = {name: worker.state for name, worker in workers.items()}
        response.status_code = 200 if set(states.values()) <= set(accepted_states) else 503
        return states

    @app.get("/healthz")
    async def check_liveness(response: Response):
        return report_states(response, ("starting", "ready"))

    @app.get("/readyz")
    async def check_readiness(response: Response):
        return report_states(response, ("ready",))

    @app.get("/metrics")
    async def export_metrics():
        content = prometheus_client.generate_latest(metrics.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.post("/v1/embeddings")
    async def create_embeddings(request: EmbeddingRequest):
        texts = [request.input] if isinstance(request.input, str) else request.input
        embeddings = await get_ready_worker("embedder").submit_items(texts)
        return {"data": [{"index": i, "embedding": row} for i, row in enumerate(embeddings)]}

    @app.post("/v1/completions")
    async def create_completion(request: CompletionRequest):
        worker = get_ready_worker("generator")
        tokenizer, max_length = worker.model.tokenizer, worker.model.max_length
        prompt = tokenizer(request.prompt)["input_ids"]
        if not 0 < len(prompt) <= max_length - request.max_tokens:
            raise HTTPException(
                422,
                f"the prompt has {len(prompt)} tokens; with max_tokens={request.max_tokens},"
                f" it must have 1 to {max_length - request.max_tokens}",
            )
        (tokens,) = await worker.submit_items([(prompt, request.max_tokens)])
        reason = "length" if len(tokens) == request.max_tokens else "stop"
        return {"choices": [{"text": tokenizer.decode(tokens), "finish_reason": reason}]}

    return app


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--embedder", metavar="MODEL", help="a sentence-transformers model")
    parser.add_argument("--generator", metavar="MODEL", help="a causal language model")
    parser.add_argument("--protect", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--batch-size", type=int, default=Settings.batch_size, metavar="N")
    parser.add_argument("--warmup-length", type=int, default=Settings.warmup_length, metavar="N")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args(arguments)
    if not (options.embedder or options.generator):
        parser.error("give --embedder, --generator or both")
    if min(options.batch_size, options.warmup_length) < 1:
        parser.error("--batch-size and --warmup-length must be at least 1")
    settings = Settings(options.protect, options.batch_size, options.warmup_length)
    app = create_app(options.embedder, options.generator, settings)
    uvicorn.run(app, host=options.host, port=options.port)


if __name__ == "__main__":
    main()
