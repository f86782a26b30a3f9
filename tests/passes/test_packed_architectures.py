"""Sequence packing of relative-position scores, routed experts, audio and returned padding."""

from operator import attrgetter

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from torch.testing import assert_close

import tilewright
from tests import architectures, models
from tests.graphs import FunctionModule, record_operators, run_compiled
from tests.passes.test_sequence_packing import generate_masks, list_row_counts

STATIC = {"dynamic": False}
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
DEBERTA = architectures.UNUSUAL["deberta_v2"].settings | {"share_att_key": True}
WAV2VEC2 = architectures.ENCODER | {
    "conv_dim": (16,),
    "conv_stride": (5,),
    "conv_kernel": (5,),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "feat_extract_norm": "layer",
    "num_hidden_layers": 1,
}
EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"shared_expert_intermediate_size": 32},
    "deepseek_v3": architectures.UNUSUAL["deepseek_v3"].settings
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 32, "first_k_dense_replace": 0, "head_dim": 8},
}


def build_model(head, kind, settings, attention=None):
    config = transformers.AutoConfig.for_model(kind, **settings)
    auto_class = getattr(transformers, f"AutoModel{head}")
    model = auto_class.from_config(config, attn_implementation=attention).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def create_prompts(*lengths):
    return {name: tensor.flip(1) for name, tensor in models.create_tokens(*lengths).items()}


def list_tensors(output):
    """The logits, and the cached keys and values at every position."""
    layers = output.past_key_values.layers if output.past_key_values is not None else []
    return [output.logits, *(tensor for layer in layers for tensor in (layer.keys, layer.values))]


def check_masks(run, compiled, model, shape):
    """Assert that `run(module, mask)` is the same for both modules under arbitrary masks."""

    @settings(max_examples=15, deadline=None, derandomize=True)
    @given(generate_masks(*shape))
    @torch.no_grad()
    def check_mask(mask):
        assert_close(run(compiled, mask), run(model, mask), **TOLERANCE)

    check_mask()


@torch.no_grad()
def record_call(run, compiled, mask):
    with record_operators() as operators:
        run(compiled, mask)
    return operators


@pytest.mark.parametrize(
    "options", [STATIC, pytest.param({"dynamic": True, "protect": True}, marks=pytest.mark.slow)]
)
def test_deberta_is_packed_and_matches_eager_for_any_mask(options):
    def classify(module, mask):
        return module(ids, mask).logits

    model = build_model("ForSequenceClassification", "deberta-v2", DEBERTA)
    compiled, ids = tilewright.compile(model, **options), torch.randint(1, 50, (3, 20))
    check_masks(classify, compiled, model, ids.shape)
    operators = record_call(classify, compiled, models.create_tokens(20, 3, 8)["attention_mask"])
    # The relative embeddings have 16 rows, and the first token of each sequence has one.
    assert set(list_row_counts(operators)) == {32, 16, 3}
    assert not tilewright.faults().replays


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", STATIC),
        pytest.param("qwen2_moe", {"dynamic": True, "protect": True}, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", STATIC, marks=pytest.mark.slow),
    ],
)
def test_experts_run_only_on_valid_tokens(kind, options):
    def prefill(module, mask):
        return module(ids, mask, logits_to_keep=1, use_cache=False).logits

    model = build_model("ForCausalLM", kind, architectures.DECODER | EXPERTS[kind])
    compiled, ids = tilewright.compile(model, **options), torch.randint(1, 50, (3, 20))
    check_masks(prefill, compiled, model, ids.shape)
    operators = record_call(prefill, compiled, create_prompts(20, 3, 8)["attention_mask"])
    assert operators.shapes["aten::sort"][0][0] == [2 * 32]
    assert max(list_row_counts(operators)) <= 2 * 32 and 60 not in list_row_counts(operators)


@pytest.mark.slow
@pytest.mark.parametrize(("head", "row_count"), [("ForAudioClassification", 52), ("ForCTC", 60)])
@torch.no_grad()
def test_wav2vec2_skips_padded_frames(head, row_count):
    model, mask = build_model(head, "wav2vec2", WAV2VEC2), models.create_tokens(200, 20, 40)
    mask = mask["attention_mask"]
    audio = torch.randn(mask.shape) * mask
    actual, operators = run_compiled(model, audio, mask, options=STATIC)
    assert_close(actual.logits, model(audio, mask).logits, **TOLERANCE)
    assert list_row_counts(operators)[1:5] == [row_count] * 4


@pytest.mark.parametrize(
    ("attention", "options"),
    [
        ("sdpa", STATIC),
        pytest.param("sdpa", {"dynamic": True, "protect": True}, marks=pytest.mark.slow),
        pytest.param("eager", STATIC, marks=pytest.mark.slow),
    ],
)
def test_prefill_returns_eager_kv_cache_at_every_position(attention, options):
    def prefill(module, mask):
        return list_tensors(module(ids * mask + (1 - mask) * padding_ids, mask))

    model, ids = models.build_decoder(attention), torch.randint(1, 50, (3, 20))
    compiled, padding_ids = tilewright.compile(model, **options), torch.arange(20) // 15
    check_masks(prefill, compiled, model, ids.shape)
    operators = record_call(prefill, compiled, create_prompts(20, 3, 6)["attention_mask"])
    # Under a finite mask value, a padding query attends to every key, so nothing is dropped.
    assert set(list_row_counts(operators)) == {32 if attention == "sdpa" else 60}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "cache"), [("gpt2", None), ("llama", "static")])
def test_generate_packs_prefill_and_returns_eager_kv_cache(kind, cache):
    def generate(module):
        settings = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 1}
        return list_tensors(module.generate(**prompts, cache_implementation=cache, **settings))

    model, prompts = models.build_decoder(kind=kind), create_prompts(20, 3, 6)
    compiled = tilewright.compile(model, **STATIC)
    assert_close(generate(compiled), generate(model), **TOLERANCE)
    with record_operators() as operators:
        generate(compiled)
    assert set(list_row_counts(operators)) == {32, 3}


@pytest.mark.slow
@torch.no_grad()
def test_prefill_with_kv_cache_runs_packed_under_gpu_strategy(gpu_strategy):
    model = models.build_decoder().to(gpu_strategy.device)
    prompts = {k: v.to(model.device) for k, v in create_prompts(100, 3, 6).items()}
    actual, operators = run_compiled(model, **prompts, logits_to_keep=1)
    expected = model(**prompts, logits_to_keep=1)
    assert_close(list_tensors(actual), list_tensors(expected), **TOLERANCE)
    assert max(list_row_counts(operators)) == 128


@pytest.mark.slow
def test_roberta_returns_eager_hidden_states_at_every_position():
    def encode(module, mask):
        return module(ids * mask, mask).last_hidden_state

    model, ids = build_model("", "roberta", architectures.ENCODER), torch.randint(1, 50, (3, 20))
    compiled = tilewright.compile(model, **STATIC)
    check_masks(encode, compiled, model, ids.shape)
    operators = record_call(encode, compiled, models.create_tokens(20, 3, 6)["attention_mask"])
    assert set(list_row_counts(operators)) == {32, 3}


@pytest.mark.parametrize("mask_shape", [(3,), (3, 4)])
@torch.no_grad()
def test_assignment_under_a_mask_matches_eager(mask_shape):
    def assign(x, mask):
        x = x.cos()
        x[mask] = 2.5
        return x

    x, mask = torch.randn(3, 4, 4), torch.rand(mask_shape) < 0.5
    actual, operators = run_compiled(FunctionModule(assign), x, mask)
    assert_close(actual, assign(x, mask))
    assert operators["aten::where"] and not operators["aten::index_put"]


@torch.no_grad()
def test_mask_computed_by_a_matmul_is_not_treated_as_scores():
    def forward(x, mask, qkv, out):
        q, k, v = (x @ qkv)[:, None].chunk(3, -1)
        bias = torch.where(q @ k.mT > 0, 0, -1e30)
        scores = (q @ k.mT + bias).masked_fill(~mask[:, None, None], -1e30)
        return F.layer_norm((scores.softmax(-1) @ v)[:, 0] @ out, (8,))[:, 0]

    model = FunctionModule(forward, qkv=torch.randn(8, 24), out=torch.randn(8, 8))
    x, mask = torch.randn(8, 12, 8), (torch.arange(12) < 1).repeat(8, 1)
    actual, operators = run_compiled(model, x, mask)
    assert_close(actual, model(x, mask), **TOLERANCE)
    assert not operators["tilewright::find_token_order"]


@pytest.mark.slow
@pytest.mark.inductor
@pytest.mark.parametrize("kind", ["mixtral", "deberta-v2"])
@torch.no_grad()
def test_inductor_compiles_packed_graph_with_dynamic_shapes(kind):
    if kind == "mixtral":
        settings = architectures.DECODER | EXPERTS[kind] | {"num_hidden_layers": 1}
        model, read_tensors = build_model("ForCausalLM", kind, settings), list_tensors
    else:
        model = build_model("ForSequenceClassification", kind, DEBERTA)
        read_tensors = attrgetter("logits")
    compiled = tilewright.compile(model, dynamic=True)
    create_batch = create_prompts if kind == "mixtral" else models.create_tokens
    for batch in (create_batch(20, 3, 6), create_batch(2, 33, 1, 7, 9)):
        assert_close(read_tensors(compiled(**batch)), read_tensors(model(**batch)), **TOLERANCE)
    with record_operators() as operators:
        compiled(**batch)
    assert max(list_row_counts(operators)) == 56
