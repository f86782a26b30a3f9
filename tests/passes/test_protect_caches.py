"""A KV cache that changes between two calls is a fault, unless PyTorch wrote it."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tilewright
from tests import models
from tests.graphs import FunctionModule
from tests.node_faults import flip_bit, list_events


@pytest.fixture(autouse=True)
def _disable_gradients():
    with torch.no_grad():
        yield


def run_growing_step(x, cache, weight):
    keys = torch.cat([cache, (x @ weight).sin()], 2)
    return F.scaled_dot_product_attention(x, keys, keys), keys


def run_static_step(x, cache, position, weight):
    cache.index_copy_(2, position, (x @ weight).sin())
    return F.scaled_dot_product_attention(x, cache, cache), cache


class Decoder:
    """One attention layer, and its cache after two steps."""

    def __init__(self, is_static, device="cpu", dtype=torch.float32):
        step = run_static_step if is_static else run_growing_step
        self.model = FunctionModule(step, weight=torch.randn(8, 8)).to(device, dtype)
        self.compiled = tilewright.compile(self.model, protect="full", dynamic=not is_static)
        self.cache = torch.randn(2, 3, 5, 8).to(device, dtype)
        self.positions = [torch.tensor([4], device=device)] * is_static
        self.run_step()
        self.run_step()

    def run_step(self):
        x = torch.randn(2, 3, 1, 8).to(self.cache)
        expected, _ = self.model(x, self.cache.clone(), *self.positions)
        actual, self.cache = self.compiled(x, self.cache, *self.positions)
        assert_close(actual, expected, atol=0.03, rtol=0.03)


def check_flips_raise(decoder):
    for index, bit in [(0, 0), (100, 14)]:
        decoder.run_step()
        assert not tilewright.faults().replays
        flip_bit(decoder.cache, index, bit)
        for _ in range(2):
            with pytest.raises(tilewright.FaultError, match="KV cache changed"):
                decoder.run_step()
        assert [outcome for _, outcome in list_events()] == ["corrupt cache"] * 2
        decoder.cache.normal_()
        decoder.run_step()


@pytest.mark.parametrize("is_static", [False, True])
def test_flip_between_steps_raises_until_the_cache_is_written(is_static):
    check_flips_raise(Decoder(is_static))


@pytest.mark.slow
@pytest.mark.inductor
@pytest.mark.parametrize("is_static", [False, True])
def test_flip_between_steps_raises_through_inductor(is_static):
    check_flips_raise(Decoder(is_static, dtype=torch.bfloat16))


def test_flip_between_cuda_graph_replays_raises(gpu_strategy):
    decoder = Decoder(is_static=True, device=gpu_strategy.device)
    decoder.cache.mul_(1)
    check_flips_raise(decoder)
    assert gpu_strategy.replay_count > 4


@pytest.mark.parametrize("is_static", [False, True])
def test_write_between_steps_is_no_fault(is_static):
    decoder = Decoder(is_static)
    for write in (
        lambda cache: cache[0].zero_(),
        lambda cache: cache.data.add_(1),
        lambda cache: cache.numpy().fill(0.5),
        lambda cache: cache.copy_(cache.flip(0)),
    ):
        write(decoder.cache)
        decoder.run_step()
        decoder.run_step()
    with tilewright.inject(count=3):
        decoder.run_step()
    decoder.run_step()
    assert {outcome for _, outcome in list_events()} == {"repaired"}


def test_write_to_an_inference_tensor_is_no_fault():
    with torch.inference_mode():
        decoder = Decoder(is_static=False)
        decoder.cache.zero_()
        decoder.run_step()
    assert not list_events()


@pytest.mark.slow
def test_transformers_cache_is_verified_from_prefill_on():
    model, ids = models.build_decoder(layers=1), models.create_tokens(6, 6)["input_ids"]
    compiled = tilewright.compile(model, protect="full")
    cache = compiled(ids).past_key_values
    flip_bit(cache.layers[0].values, 9, 0)
    with pytest.raises(tilewright.FaultError, match=r"self_attn.*KV cache changed"):
        compiled(ids[:, :1], past_key_values=cache)


@pytest.mark.parametrize(
    "select", [lambda y: y[:, :, 1:], lambda y: y[:, :1].expand(-1, 6, -1, -1)]
)
def test_returned_view_with_gaps_or_overlap_matches_eager(select):
    model = FunctionModule(lambda x, weight: select((x @ weight).sin()), weight=torch.randn(8, 8))
    x = torch.randn(2, 3, 5, 8)
    assert_close(tilewright.compile(model, protect="full", mode="interpret")(x), model(x))
    assert not list_events()


@pytest.mark.slow
@pytest.mark.inductor
def test_write_through_another_returned_view_is_not_a_fault():
    def compute_views(x, scale):
        features = (x * scale).tanh()
        return features, features.flatten(1, 2)

    compiled = tilewright.compile(
        FunctionModule(compute_views, scale=torch.rand(8)), protect="full"
    )
    features, tokens = compiled(torch.randn(2, 3, 4, 8))
    tokens.mul_(2)
    compiled(features)
    assert not list_events()
