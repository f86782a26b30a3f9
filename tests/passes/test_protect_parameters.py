"""Every parameter and buffer that a call reads is verified, and no legitimate write is a fault."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tilewright
from tests import models
from tests.graphs import FunctionModule
from tests.node_faults import flip_bit, list_events
from tilewright.passes import protect_parameters
from tilewright.runtime import bindings


@pytest.fixture(autouse=True)
def _use_digests_for_small_tables(monkeypatch):
    monkeypatch.setattr(protect_parameters, "MAX_COPIED_ELEMENTS", 600)
    with torch.no_grad():
        yield


class Tagger(nn.Module):
    """It reads a table by index, a table by slice, a whole table, and small tensors."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 16)
        self.positions = nn.Parameter(torch.randn(1, 40, 16))
        self.register_buffer("offsets", torch.randn(40, 16))
        self.register_buffer("order", torch.arange(16).flip(0))
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 4)

    def forward(self, ids):
        x = self.words(ids) + self.positions[:, : ids.shape[1]] + self.offsets.mean(0)
        return self.head(self.norm(x * self.order))


IDS = torch.tensor([[3, 7, 7, 20, 49]])


def assert_flip_is_corrupt_weight(run, tensor, index, bit):
    flip_bit(tensor, index, bit)
    with pytest.raises(tilewright.FaultError, match="no longer matches"):
        run()
    flip_bit(tensor, index, bit)
    layers, outcomes = zip(*list_events(), strict=True)
    assert set(outcomes) == {"corrupt weight"}
    return layers


def check_every_tensor_is_verified(model, compiled, ids):
    rng, expected = random.Random(0), model(ids)
    for _ in range(3):
        assert_close(compiled(ids), expected, atol=0.05, rtol=0.05)
    read_indices = {"words.weight": range(7 * 16, 8 * 16), "positions": range(5 * 16)}
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        for bit in (0, 8 * tensor.element_size() - 2) if name != "head.weight" else ():
            index = rng.choice(read_indices.get(name, range(tensor.numel())))
            layers = assert_flip_is_corrupt_weight(lambda: compiled(ids), tensor, index, bit)
            assert "." not in name or layers == (name.partition(".")[0],)
    assert_close(compiled(ids), expected, atol=0.05, rtol=0.05)
    assert not list_events()


@pytest.mark.parametrize(
    ("dtype", "dynamic"),
    [
        (torch.float32, True),
        (torch.float64, False),
        pytest.param(torch.bfloat16, False, marks=[pytest.mark.inductor, pytest.mark.slow]),
    ],
)
def test_any_flipped_bit_of_a_tensor_in_use_raises(dtype, dynamic):
    model = Tagger().to(dtype)
    check_every_tensor_is_verified(
        model, tilewright.compile(model, protect=True, dynamic=dynamic), IDS
    )


def test_flipped_bit_raises_from_a_cuda_graph_replay(gpu_strategy):
    model = Tagger().to(gpu_strategy.device)
    compiled = tilewright.compile(model, protect=True)
    check_every_tensor_is_verified(model, compiled, IDS.to(gpu_strategy.device))
    assert gpu_strategy.count == 1 and gpu_strategy.replay_count > 12


def test_flipped_bit_in_unread_rows_raises_once_they_are_read():
    model = Tagger()
    compiled = tilewright.compile(model, protect=True)
    expected = compiled(IDS)
    flip_bit(model.words.weight, 8 * 16, 30)
    flip_bit(model.positions, 39 * 16, 30)
    assert torch.equal(compiled(IDS), expected)
    with pytest.raises(tilewright.FaultError, match="layer 'words'"):
        compiled(IDS.clamp(8, 8))


@pytest.mark.slow
def test_packed_encoder_verifies_embeddings_in_its_head_stage(gpu_strategy):
    model = models.build_classifier().to(gpu_strategy.device)
    compiled = tilewright.compile(model, protect=True, dynamic=True)
    batch = {name: x.to(model.device) for name, x in models.create_tokens(9, 3, 5).items()}
    for _ in range(3):
        compiled(**batch)
    assert gpu_strategy.head_count == 1
    table, norm = model.distilbert.embeddings.word_embeddings, model.distilbert.embeddings.LayerNorm
    for tensor, index in [(table.weight, 64 * int(batch["input_ids"][1, 2])), (norm.bias, 5)]:
        assert_flip_is_corrupt_weight(lambda: compiled(**batch), tensor, index, 0)
    assert_close(compiled(**batch).logits, model(**batch).logits, atol=1e-4, rtol=1e-4)


def run_optimizer_step(tensor):
    tensor.grad = torch.ones_like(tensor)
    torch.optim.Adam([tensor], fused=True).step()


WRITES = [
    lambda tensor: tensor.add_(1),
    lambda tensor: tensor.data.mul_(2),
    lambda tensor: tensor.detach()[3:4].zero_(),
    lambda tensor: setattr(tensor, "data", torch.randn_like(tensor)),
    lambda tensor: tensor.detach().numpy().fill(0.5),
    run_optimizer_step,
]


def test_write_through_pytorch_is_no_fault_and_is_verified_afterwards():
    model = Tagger()
    compiled = tilewright.compile(model, protect=True)
    compiled(IDS)
    for write in WRITES:
        for tensor, index in [(model.words.weight, 3 * 16), (model.norm.weight, 0)]:
            write(tensor)
            assert_close(compiled(IDS), model(IDS), atol=1e-4, rtol=1e-4)
            assert not list_events()
            assert_flip_is_corrupt_weight(lambda: compiled(IDS), tensor, index, 0)


def test_corrupt_stored_copy_is_rebuilt():
    model = Tagger()
    compiled = tilewright.compile(model, protect=True)
    known = set(bindings._constant_cache)
    expected = compiled(IDS)
    stored = (value for key, value in bindings._constant_cache.items() if key not in known)
    flip_bit(next(x for x in stored if x.dtype == torch.int32 and x.dim() == 1), 0, 3)
    del stored
    assert torch.equal(compiled(IDS), expected)
    assert [outcome for _, outcome in list_events()] == ["repaired"]


def test_buffer_that_graphs_and_eager_code_update_is_no_fault():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    compiled, x = tilewright.compile(model, protect=True), torch.randn(6, 4)
    for run_update in (model, compiled, model):
        assert_close(compiled.eval()(x), model.eval()(x))
        run_update.train()(x)
    assert_close(compiled.eval()(x), model.eval()(x))
    assert not list_events()
    assert_flip_is_corrupt_weight(lambda: compiled(x), model[1].running_var, 1, 0)


def test_training_forward_pass_verifies_parameters():
    model = Tagger()
    compiled, optimizer = (
        tilewright.compile(model, protect=True),
        torch.optim.SGD(model.parameters()),
    )
    with torch.enable_grad():
        for _ in range(2):
            optimizer.step()
            F.cross_entropy(compiled(IDS)[0], IDS[0] % 4).backward()
        assert not list_events()
        assert_flip_is_corrupt_weight(lambda: compiled(IDS), model.head.bias, 1, 0)


def test_large_index_buffer_is_checked_whole_and_not_as_a_table():
    model = FunctionModule(lambda x, table: x + table[model.index], table=torch.randn(64, 4))
    model.register_buffer("index", torch.randint(64, (30, 30)))
    compiled, x = tilewright.compile(model, protect=True), torch.randn(30, 30, 4)
    assert_close(compiled(x), model(x))
    assert not list_events()
    assert_flip_is_corrupt_weight(lambda: compiled(x), model.index, 5, 0)


@pytest.mark.slow
@pytest.mark.inductor
def test_computed_bfloat16_weight_has_no_event_with_gradients():
    def project(x, weight, gain):
        return F.linear(x, weight * gain + weight.flip(0) * 0.3)

    model = FunctionModule(project, weight=torch.randn(64, 64), gain=torch.rand(64, 1) + 0.5)
    compiled = tilewright.compile(model.bfloat16().requires_grad_(), protect=True)
    with torch.enable_grad():
        assert compiled(torch.randn(8, 64).bfloat16()).requires_grad
    log = tilewright.faults()
    assert log.checks and not log.events


def test_metrics_name_the_device_of_a_graph_without_gemms():
    before = tilewright.get_metrics().checks
    tilewright.compile(nn.Embedding(10, 8), protect=True)(torch.randint(10, (2, 3)))
    assert list(tilewright.get_metrics().checks - before) == ["cpu"]
