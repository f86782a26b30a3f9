"""`generate` under the GPU strategy: static KV caches, and one CUDA graph replay for each step."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, MusicgenDecoderConfig, MusicgenForCausalLM

import tilewright
from tests import models
from tilewright.artifact.compaction import compact_model
from tilewright.frontend import generation


def create_prompt(device, *lengths):
    return {
        name: tensor.flip(1).to(device) for name, tensor in models.create_tokens(*lengths).items()
    }


def generate_tokens(model, prompt, token_count, **settings):
    return model.generate(**prompt, max_new_tokens=token_count, do_sample=False, **settings)


@pytest.mark.parametrize("protect", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_generate_500_steps_matches_eager_with_at_most_8_cuda_graphs(protect, gpu_strategy):
    model = models.build_decoder(layers=1).to(gpu_strategy.device)
    compiled = tilewright.compile(model, protect=protect, dynamic=True)
    for lengths, token_count in [((9, 4), 101), ((5, 7), 301), ((3, 12), 101)]:
        prompt = create_prompt(model.device, *lengths)
        assert torch.equal(*(generate_tokens(m, prompt, token_count) for m in (compiled, model)))
    assert gpu_strategy.count <= 8
    # Each KV cache has two direct steps before its first replay.
    assert gpu_strategy.replay_count == 500 - 2 * gpu_strategy.count
    assert not tilewright.faults().replays


def test_generate_repairs_decode_fault_without_corrupting_kv_cache(gpu_strategy):
    model = models.build_decoder(layers=1).to(gpu_strategy.device)
    compiled, prompt = tilewright.compile(model, protect=True), create_prompt(model.device, 6, 3)
    with tilewright.inject(bit=30, count=5, layer="model.layers.0.self_attn.k_proj"):
        actual = generate_tokens(compiled, prompt, 10)
    assert torch.equal(actual, generate_tokens(model, prompt, 10))
    assert [event.outcome for event in tilewright.faults().events] == ["repaired"] * 5


def test_generate_uses_separate_kv_caches_for_concurrent_requests(gpu_strategy):
    model = models.build_decoder(kind="gpt2", layers=1).to(gpu_strategy.device)
    compiled, prompts = (
        tilewright.compile(model),
        [create_prompt(model.device, 6) for _ in "abcdef"],
    )
    generate_tokens(compiled, prompts[0], 3)
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(lambda prompt: generate_tokens(compiled, prompt, 20), prompts))
    assert all(map(torch.equal, actual, (generate_tokens(model, prompt, 20) for prompt in prompts)))


def test_generate_reuses_kv_cache_in_and_out_of_inference_mode(gpu_strategy):
    model = models.build_decoder(layers=1).to(gpu_strategy.device)
    compiled, prompt = tilewright.compile(model), create_prompt(model.device, 5)
    for is_inference in (True, True, False):
        with torch.inference_mode(is_inference):
            assert torch.equal(
                generate_tokens(compiled, prompt, 1), generate_tokens(model, prompt, 1)
            )


def test_generate_uses_default_cache_when_cache_is_returned(gpu_strategy):
    model = models.build_decoder(layers=1).to(gpu_strategy.device)
    prompt = create_prompt(model.device, 5)
    output = generate_tokens(tilewright.compile(model), prompt, 1, return_dict_in_generate=True)
    assert type(output.past_key_values) is DynamicCache


def test_generate_accepts_a_model_that_prepares_its_cache_by_keywords():
    sizes = {"hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = MusicgenDecoderConfig(
        vocab_size=20, pad_token_id=20, bos_token_id=20, num_codebooks=2, **sizes
    )
    model, prompt = MusicgenForCausalLM(config).eval(), {"inputs": torch.full((2, 1), 20)}
    settings = {"decoder_start_token_id": 20, "num_beams": 1, "num_return_sequences": 1}
    with torch.compiler.set_stance("force_eager"):
        actual = generate_tokens(tilewright.compile(model), prompt, 5, **settings)
    assert torch.equal(actual, generate_tokens(model, prompt, 5, **settings))


def test_static_cache_has_the_key_heads_of_a_compact_model(monkeypatch):
    monkeypatch.setattr(generation, "uses_gpu_strategy", lambda _: True)
    model, prompt = models.build_decoder(layers=2), create_prompt("cpu", 6, 6)
    model.model.layers[0].self_attn.o_proj.weight.data[:, :32] = 0
    compact, _ = compact_model(model, (), prompt)
    with torch.compiler.set_stance("force_eager"):
        actual = generate_tokens(compiled := tilewright.compile(compact), prompt, 3)
    assert torch.equal(actual, generate_tokens(model, prompt, 3))
    ((_, layers),) = generation._idle_caches[compiled]
    assert [layer.keys.shape[1] for layer in layers] == [1, 2]
