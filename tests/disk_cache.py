"""Fixtures for tests of the disk cache and of start-up, which count traces and compilations."""

import math
import operator
from dataclasses import dataclass

import pytest
import torch

from tilewright import compat, pipeline
from tilewright.frontend import backend


class PicklableStage:
    """Runs the graph that Inductor would have been given. Unlike that graph, it can be stored."""

    def __init__(self, module, *_, **__):
        module.recompile()
        self.source = module.code
        names = [node.target for node in module.graph.find_nodes(op="get_attr")]
        vars(self).update({name: getattr(module, name) for name in names})

    def __call__(self, args):
        scope = {"torch": torch, "device": torch.device, "operator": operator, **vars(math)}
        exec(self.source, scope | {"math": math, "math_ceil": math.ceil}, functions := {})
        return functions["forward"](self, *args)


@dataclass
class CompileCounts:
    traces: int = 0
    variants: int = 0
    stages: int = 0

    def restart(self):
        """Forget all compiled code, as a new process would."""
        torch.compiler.reset()
        self.traces = self.variants = self.stages = 0


@pytest.fixture
def counts(request, monkeypatch, caplog):
    counts = CompileCounts()
    caplog.set_level("DEBUG", "tilewright.cache")  # A failed test then shows why an entry missed.

    def count_calls(owner, name, field, function):
        def call(*args, **kwargs):
            setattr(counts, field, getattr(counts, field) + 1)
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, call)

    is_real = request.node.get_closest_marker("inductor")
    compile_stage = compat.compile_with_inductor if is_real else PicklableStage
    count_calls(backend, "zero_padded_positions", "traces", backend.zero_padded_positions)
    count_calls(pipeline, "lower_to_inductor", "variants", pipeline.lower_to_inductor)
    count_calls(compat, "compile_with_inductor", "stages", compile_stage)
    with torch.no_grad():
        yield counts


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Enables the cache, in an empty directory. Autotuning results stay where they were."""
    from tilewright.lowering.cache import store

    monkeypatch.delenv(store.SIZE_VARIABLE)
    monkeypatch.setattr(store, "get_cache_directory", lambda: tmp_path / "cache")
    return store.get_directory()
