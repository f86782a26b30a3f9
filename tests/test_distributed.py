"""DDP, FSDP2 and tensor parallelism in two processes, each of which runs this file."""

import copy
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from transformers.distributed import DistributedConfig

import tilewright
from tests import conftest, models
from tilewright import compat
from tilewright.abft import collectives
from tilewright.errors import UnprotectedWarning


@pytest.mark.slow
def test_fault_on_one_rank_raises_on_both_ranks(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, *loopback, "-m", "tests.test_distributed", tmp_path],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("passed") == 2 * (2 * len(ENGINES) + 7)


def wrap_in_ddp(model):
    # Small buckets, so that Dynamo splits the graph as it does a large model's.
    return DistributedDataParallel(tilewright.compile(model, protect=True), bucket_cap_mb=1)


def shard_with_fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(tilewright.compile(model, protect=True), mesh=mesh)


def parallelize_tensors(model):
    for block in model:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, init_device_mesh("cpu", (2,)), plan)
    return tilewright.compile(model, protect=True)


ENGINES = (wrap_in_ddp, shard_with_fsdp, parallelize_tensors)


def check_training(engine):
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = torch.nn.Sequential(Block(), Block())
    reference, parallel = copy.deepcopy(model), engine(model)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (reference, parallel)]
    for step, xs in enumerate(torch.randn(3, 2, 5, 512)):
        if engine is parallelize_tensors:
            xs = xs[:1].expand_as(xs)
        injects = step == 1 and rank == 1
        with tilewright.inject(bit=30) if injects else nullcontext():
            loss = parallel(xs[rank]).square().mean()
        forward = tilewright.faults()
        loss.backward()
        backward = tilewright.faults()
        assert forward.checks and backward.checks and not backward.events
        assert [(e.outcome, e.rank) for e in forward.events] == [("repaired", 1)] * injects
        reference(xs).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            assert_close(parallel(xs[0]), reference(xs[0]))
        evaluation = tilewright.faults()
        assert evaluation.checks and not evaluation.events
    print("passed: training with", engine.__name__)


def inject_on_rank_one():
    return tilewright.inject(bit=30, persistent=True) if dist.get_rank() == 1 else nullcontext()


def expect_fault_error():
    return pytest.raises(tilewright.FaultError, match="rank 1")


def check_persistent_faults(engine):
    """Each rank raises, in the forward and the backward pass, and the next step is clean."""
    torch.manual_seed(0)
    parallel, x = engine(torch.nn.Sequential(Block(), Block())), torch.randn(5, 512)

    def compute_gradients():
        parallel.zero_grad()
        parallel(x).square().mean().backward()
        return [parameter.grad.clone() for parameter in parallel.parameters()]

    expected = compute_gradients()
    with expect_fault_error(), inject_on_rank_one():
        parallel(x)
    assert_close(compute_gradients(), expected)
    loss = parallel(x).square().mean()
    with expect_fault_error(), inject_on_rank_one():
        loss.backward()
    assert_close(compute_gradients(), expected)
    if engine is wrap_in_ddp:
        with parallel.no_sync(), inject_on_rank_one():
            parallel(x).sum().backward()
        with expect_fault_error():
            parallel(x)
        if dist.get_rank() == 1:  # One rank evaluates alone.
            with torch.no_grad(), expect_fault_error(), inject_on_rank_one():
                parallel(x)
    else:
        with torch.no_grad(), expect_fault_error(), inject_on_rank_one():
            parallel(x)
    assert_close(compute_gradients(), expected)
    tilewright.faults()
    print("passed: faults with", engine.__name__)


def check_backward_fault_through_opaque_output():
    """The model's result is an object in which pytree finds no tensor."""

    @dataclass
    class Output:
        logits: torch.Tensor

    class WrappingBlock(Block):
        def forward(self, x):
            return Output(super().forward(x))

    loss = wrap_in_ddp(WrappingBlock())(torch.randn(5, 512)).logits.square().mean()
    with expect_fault_error(), inject_on_rank_one():
        loss.backward()
    tilewright.faults()


def check_write_to_returned_dtensor():
    mesh = init_device_mesh("cpu", (2,))
    model = distribute_module(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()), mesh)
    compiled = tilewright.compile(model, protect="full")
    with torch.no_grad():
        state = compiled(distribute_tensor(torch.randn(2, 3, 4, 8), mesh)).mul_(2)
        assert_close(compiled(state).to_local(), model(state).to_local())


@contextmanager
def corrupt_all_reduce(phase):
    """On rank 1, corrupt the next checked all-reduce, as it is sent or as it is received."""
    launch_checked, is_pending = collectives.launch_checked, [dist.get_rank() == 1]

    def launch_with_fault(tensor, reduction, launch, is_gradient_bucket):
        def launch_corrupt():
            if phase == "send":
                tensor.view(-1)[3] += 0.1 * tensor.abs().max()
            work = launch()
            if phase == "receive":
                work.wait()
                tensor.view(-1)[3] += 0.1 * tensor.abs().max()
            return work

        is_faulty, is_pending[0] = is_pending[0], False
        return launch_checked(
            tensor, reduction, launch_corrupt if is_faulty else launch, is_gradient_bucket
        )

    tilewright.faults()
    with (
        mock.patch.object(collectives, "launch_checked", launch_with_fault),
        pytest.raises(tilewright.FaultError),
    ):
        yield
    outcomes = [event.outcome for event in tilewright.faults().events]
    assert outcomes == ["corrupt collective"] * (phase == "send" or dist.get_rank() == 1)


def wrap_in_compressing_ddp(model):
    ddp = wrap_in_ddp(model)
    ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return ddp


def check_corrupt_all_reduces(engine):
    """Both ranks raise, from the forward or the backward pass, and the next step is clean."""
    torch.manual_seed(0)
    parallel, x = engine(torch.nn.Sequential(Block(), Block())), torch.randn(5, 512)

    def compute_gradients():
        parallel.zero_grad()
        parallel(x).square().sum().backward()
        return [parameter.grad.clone() for parameter in parallel.parameters()]

    expected = compute_gradients()
    for phase in ("send", "receive"):
        loss = parallel(x).square().sum()
        with corrupt_all_reduce(phase):
            loss.backward()
        if engine is parallelize_tensors:
            with corrupt_all_reduce(phase):
                parallel(x)
        assert_close(compute_gradients(), expected)
    assert not tilewright.faults().events
    print("passed: corrupt all-reduces with", engine.__name__)


def check_custom_comm_hook():
    parallel = wrap_in_ddp(torch.nn.Sequential(Block()))
    parallel.register_comm_hook(None, lambda _, bucket: default_hooks.allreduce_hook(None, bucket))
    with pytest.warns(UnprotectedWarning, match="communication hook"):
        parallel(torch.randn(5, 512)).sum().backward()
    print("passed: a custom communication hook")


def check_unrelated_all_reduces():
    """Outside a protected call, an all-reduce is unchecked, and still asynchronous."""
    tilewright.faults()
    tensor = torch.full((3,), dist.get_rank() + 1.0)
    if dist.get_rank() == 0:
        work = dist.all_reduce(tensor, async_op=True)
        dist.send(torch.ones(1), 1)
        work.wait()
    else:
        dist.recv(torch.ones(1), 0)
        dist.all_reduce(tensor)
    assert tensor.tolist() == [3] * 3 and tilewright.faults().checks == 0
    print("passed: unrelated all-reduces")


@torch.no_grad()
def check_eager_collective():
    """Dynamo does not trace this all-reduce, so it is in none of the graphs."""
    weight, all_reduce = torch.randn(8, 8), torch.compiler.disable(dist.all_reduce)

    @torch.compile(backend="tilewright", options={"protect": True})
    def multiply(x):
        all_reduce(partial_sum := x @ weight)
        return partial_sum @ weight

    with expect_fault_error(), inject_on_rank_one():
        multiply(torch.ones(4, 8))
    with corrupt_all_reduce("send"):
        multiply(torch.ones(4, 8))
    assert_close(multiply(torch.ones(4, 8)), 2 * torch.ones(4, 8) @ weight @ weight)
    print("passed: an eager collective")


@torch.no_grad()
def check_tp_plan(directory):
    torch.manual_seed(0)
    reference, ids = models.build_decoder(layers=1), models.create_tokens(6, 6)["input_ids"]
    reference.save_pretrained(directory)
    dist.barrier()
    config = DistributedConfig(tp_size=2, tp_plan="auto")
    model = type(reference).from_pretrained(directory, distributed_config=config)
    compiled = tilewright.compile(model, protect=True)
    tilewright.faults()
    assert_close(compiled(ids).logits, reference(ids).logits, atol=1e-4, rtol=1e-4)
    assert tilewright.faults().checks > 0
    with expect_fault_error(), inject_on_rank_one():
        compiled(ids)
    with corrupt_all_reduce("receive"):
        compiled(ids)
    assert_close(compiled(ids).logits, reference(ids).logits, atol=1e-4, rtol=1e-4)
    print("passed: tp_plan")


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(512, 600), torch.nn.Linear(600, 512)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


if __name__ == "__main__":
    warnings.simplefilter("error", UnprotectedWarning)
    compat.compile_with_inductor = conftest.run_as_traced
    dist.init_process_group("gloo", timeout=timedelta(seconds=300))
    for engine in ENGINES:
        check_training(engine)
        check_persistent_faults(engine)
    for engine in (wrap_in_ddp, wrap_in_compressing_ddp, parallelize_tensors):
        check_corrupt_all_reduces(engine)
    check_backward_fault_through_opaque_output()
    check_write_to_returned_dtensor()
    check_custom_comm_hook()
    check_unrelated_all_reduces()
    check_eager_collective()
    check_tp_plan(sys.argv[1])
    dist.destroy_process_group()
