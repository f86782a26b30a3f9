import copy
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForSeq2SeqLM, Conv1D

import tilewright
from tests import models
from tests.pruning.cases import Block, create_token_batches, create_vector_batches
from tilewright.errors import OptionError
from tilewright.pruning import narrowed, store, training
from tilewright.pruning.distillation import plan_stages
from tilewright.pruning.prune import prune

pytestmark = pytest.mark.filterwarnings("ignore::tilewright.errors.PruningWarning")


def create_closeness_metric(model, select_output=lambda output: output):
    """The negative RMS error. Unlike a count of equal labels, it has no ties."""

    def closeness(output, batch):
        if not isinstance(batch, dict):
            return -(output - model(batch)).float().square().mean().sqrt()
        error = select_output(output) - select_output(model(**batch))
        if error.shape[:2] == batch["attention_mask"].shape:
            error = error[batch["attention_mask"] != 0]
        return -error.float().square().mean().sqrt()

    return closeness


def get_zero_masks(model):
    return {name: parameter == 0 for name, parameter in model.named_parameters()}


def assert_weights_equal(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "pattern", ["structured", "row", "column", "tile", "irregular", "attention-aware"]
)
def test_distillation_lowers_error_and_preserves_zeros_of_pattern(pattern):
    model, batches = nn.Sequential(Block(), Block()), torch.randn(32, 256, 32).unbind()
    options = {"sparsity": 0.3, "pattern": pattern, "metric": create_closeness_metric(model)}
    one_shot, result = (prune(model, batches, **options, distill_steps=steps) for steps in (0, 40))

    distillation = result.summary.distillation
    assert one_shot.summary.distillation is None
    assert distillation.is_kept and distillation.before == one_shot.summary.agreement
    assert result.summary.agreement == distillation.after
    torch.testing.assert_close(get_zero_masks(result.model), get_zero_masks(one_shot.model))
    x = torch.randn(4096, 32)
    assert (result.model(x) - model(x)).norm() < (one_shot.model(x) - model(x)).norm()


def test_distillation_is_deterministic_and_has_no_side_effects(monkeypatch):
    model, batches = models.build_classifier(layers=1).train(), create_token_batches()
    before, random_state, stages = copy.deepcopy(model), torch.get_rng_state(), []
    metric = create_closeness_metric(copy.deepcopy(model).eval(), lambda output: output.logits)
    options = {"sparsity": 0.5, "pattern": "row", "metric": metric, "distill_steps": 20}
    result = prune(model, batches, **options, progress=lambda *stage: stages.append(stage))

    assert result.summary.distillation.is_kept
    assert stages[-20:] == [("Distilling", step, 20) for step in range(1, 21)]
    assert_weights_equal(model, before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(p.grad is None for module in (model, result.model) for p in module.parameters())
    assert result.model.training
    assert torch.equal(result.model.classifier.weight, model.classifier.weight)
    monkeypatch.setattr(store, "MEMORY_BUDGET_BYTES", 0)
    with torch.inference_mode():
        assert_weights_equal(prune(copy.deepcopy(model), batches, **options).model, result.model)


def test_distillation_does_not_train_on_held_out_batches():
    model, batches = Block(), create_vector_batches()
    options = {"sparsity": 0.5, "pattern": "row", "metric": create_closeness_metric(model)}
    first = prune(model, batches, **options, distill_steps=20)
    batches[4] = torch.randn(64, 32)
    second = prune(model, batches, **options, distill_steps=20)
    assert first.summary.distillation.is_kept
    assert_weights_equal(first.model, second.model)


@pytest.mark.parametrize(("learning_rate", "has_finite_output"), [(10.0, True), (1e30, False)])
def test_diverged_distillation_is_discarded(monkeypatch, learning_rate, has_finite_output):
    monkeypatch.setattr(training, "_LEARNING_RATE", learning_rate)
    model, batches = Block(64, 256), create_vector_batches(width=64)
    one_shot, result = (prune(model, batches, sparsity=0.8, distill_steps=n) for n in (0, 1))
    assert_weights_equal(result.model, one_shot.model)
    assert result.summary.agreement == one_shot.summary.agreement
    assert (result.summary.distillation.after is not None) == has_finite_output
    assert "discarded" in str(result.summary)


@pytest.mark.parametrize("pattern", ["structured", "tile"])
def test_distillation_reaches_high_sparsity_in_stages(pattern):
    model = nn.Sequential(Block(32, 160), Block(32, 160))
    summary = prune(
        model,
        create_vector_batches(24),
        sparsity=0.9,
        pattern=pattern,
        metric=create_closeness_metric(model),
        distill_steps=70,
    ).summary
    assert summary.distillation.stage_count == 3 and summary.distillation.is_kept
    assert 0.9 <= summary.sparsity < 0.92


@settings(max_examples=200, derandomize=True)
@given(st.integers(1, 1000), st.integers(0, 1000), st.integers(1, 500))
def test_plan_stages_uses_all_steps_and_ends_at_goal(removed_count, remaining_count, step_count):
    stages = plan_stages(removed_count, removed_count + remaining_count, step_count)
    assert stages[-1][0] == removed_count and stages[0][0] > 0
    assert sum(steps for _, steps in stages) == step_count
    assert all(a[0] < b[0] and 0 < a[1] <= b[1] for a, b in pairwise(stages))


def test_distillation_raises_sparsity_for_max_drop():
    model, batches = nn.Sequential(Block(), Block()), create_vector_batches(16)
    options = {"pattern": "row", "metric": create_closeness_metric(model)}
    max_drop = 0.99 * prune(model, batches, sparsity=0.5, **options).summary.agreement.drop
    one_shot, result = (
        prune(model, batches, max_drop=max_drop, **options, distill_steps=n) for n in (0, 30)
    )
    assert result.summary.sparsity > one_shot.summary.sparsity
    assert result.summary.distillation.before.drop > max_drop >= result.summary.agreement.drop
    held_out_scores = [options["metric"](result.model(x), x).item() for x in batches[2::4]]
    assert sum(held_out_scores) / 4 == pytest.approx(result.summary.agreement.pruned, rel=1e-4)


@pytest.mark.slow
def test_distillation_in_stages_meets_speedup():
    model, batches = Block(256, 1024), [torch.randn(2048, 256) for _ in range(8)]
    metric = create_closeness_metric(model)
    result = prune(model, batches, speedup=4.5, gpu="t4", metric=metric, distill_steps=21)
    dense, pruned = (tilewright.explain(m, batches[0], gpu="t4") for m in (model, result.model))
    assert result.summary.distillation.stage_count > 1 and result.summary.distillation.is_kept
    assert dense.latency_us / pruned.latency_us >= 4.5


@pytest.mark.slow
@pytest.mark.parametrize("sparsity", [0.5, 0.8])
def test_distilled_uniform_model_is_smaller_and_has_reported_agreement(sparsity, tmp_path):
    model, batches = models.build_decoder(), create_token_batches()
    metric = create_closeness_metric(model, lambda output: output.logits.softmax(-1))
    result = prune(model, batches, sparsity=sparsity, uniform=True, metric=metric, distill_steps=30)
    result.model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)

    assert result.summary.distillation.is_kept
    assert loaded.num_parameters() <= model.num_parameters() - sparsity * result.summary.weights
    actual = metric(loaded(**batches[4]), batches[4]).item()
    assert actual == pytest.approx(result.summary.agreement.pruned, rel=1e-3)


def build_t5():
    sizes = {"d_model": 32, "d_kv": 8, "num_heads": 4, "d_ff": 64, "num_layers": 1}
    config = AutoConfig.for_model("t5", vocab_size=models.VOCABULARY_SIZE, **sizes)
    return AutoModelForSeq2SeqLM.from_config(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    "build_model",
    [
        pytest.param(lambda: models.build_decoder(kind="gpt2", layers=1), id="gpt2"),
        pytest.param(lambda: models.build_decoder(layers=1).bfloat16(), id="llama-bf16"),
        pytest.param(lambda: models.build_decoder(layers=1).half(), id="llama-fp16"),
        pytest.param(build_t5, id="t5"),
    ],
)
def test_distillation_lowers_error_of_language_model(build_model):
    model, batches = build_model(), create_token_batches(16)
    if model.config.is_encoder_decoder:
        batches = [batch | {"decoder_input_ids": batch["input_ids"][:, :3]} for batch in batches]
    metric = create_closeness_metric(model, lambda output: output.logits.float().softmax(-1))
    result = prune(model, batches, sparsity=0.5, metric=metric, distill_steps=40)
    assert result.summary.distillation.is_kept
    assert {parameter.dtype for parameter in result.model.parameters()} == {model.dtype}


def test_distillation_trains_weights_that_are_not_called_as_linear_layers():
    model = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval()
    model.self_attn.in_proj_weight.data *= 3
    batches = [torch.randn(32, 8, 32) for _ in range(16)]
    options = {"sparsity": 0.5, "pattern": "row", "metric": create_closeness_metric(model)}
    one_shot, distilled = (
        prune(model, batches, **options, distill_steps=n).model.self_attn.in_proj_weight
        for n in (0, 20)
    )
    assert torch.equal(one_shot == 0, distilled == 0) and not torch.equal(one_shot, distilled)


class TokenModel(nn.Module):
    def __init__(self, is_padding_used):
        super().__init__()
        self.embedding, self.block = nn.Embedding(500, 32), Block()
        self.is_padding_used = is_padding_used

    def forward(self, input_ids, attention_mask):
        x = self.block(self.embedding(input_ids))
        return (x if self.is_padding_used else x * attention_mask[..., None]).mean(1)


@pytest.mark.parametrize("is_padding_used", [False, True])
def test_distillation_skips_padding_only_if_model_ignores_it(monkeypatch, is_padding_used):
    token_masks = []

    def create_mode(weights, replacements, token_mask, observe_input):
        token_masks.append(token_mask)
        return narrowed.NarrowedLinearMode(weights, replacements, token_mask, observe_input)

    monkeypatch.setattr(training, "NarrowedLinearMode", create_mode)
    model = TokenModel(is_padding_used)
    batches = create_token_batches()
    for batch in batches:
        batch["input_ids"] = torch.randint(500, batch["input_ids"].shape)
    prune(model, batches, sparsity=0.5, distill_steps=1)
    assert (token_masks[-1] is None) == is_padding_used


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.booleans(), min_size=1, max_size=5),
    st.lists(st.booleans(), min_size=1, max_size=5),
    st.lists(st.booleans(), min_size=6, max_size=6),
    st.booleans(),
)
def test_narrowed_linear_matches_dense_and_computes_only_remaining_entries(
    input_flags, output_flags, token_flags, is_conv1d
):
    sizes = len(input_flags), len(output_flags)
    layer = (Conv1D(*sizes[::-1]) if is_conv1d else nn.Linear(*sizes)).double()
    keep_mask = torch.outer(torch.tensor(output_flags), torch.tensor(input_flags))
    keep_mask = keep_mask.T if is_conv1d else keep_mask
    layer.weight.data.normal_().mul_(keep_mask)
    layer.bias.data.normal_()
    x, token_mask = torch.randn(2, 3, sizes[0]).double(), torch.tensor(token_flags).view(2, 3)
    weight = narrowed.TrainableWeight(layer.weight.detach(), is_narrowed=True)
    mode = narrowed.NarrowedLinearMode(
        {"weight": layer.weight}, {"weight": weight}, token_mask, lambda *_: None
    )
    with FlopCounterMode(display=False) as counter, mode:
        actual = layer(x)[token_mask]
    expected = layer(x)[token_mask]

    torch.testing.assert_close(actual, expected)
    assert counter.get_total_flops() == 2 * keep_mask.sum() * token_mask.sum()
    (actual.square().sum() + expected.square().sum()).backward()
    if keep_mask.any():
        torch.testing.assert_close(weight.values.grad.flatten(), layer.weight.grad[keep_mask])
    expected_weight = 2 * layer.weight.detach()
    weight.values.data *= 2
    weight.write_back()
    assert torch.equal(layer.weight, expected_weight)


def test_distillation_runs_dense_model_once_for_each_batch():
    model, batches, calls, call_counts = Block(), create_vector_batches(), [], []
    model.register_forward_hook(lambda *_: calls.append(None))
    for distill_steps in (7, 20):  # One epoch, and nearly three.
        calls.clear()
        prune(model, batches, sparsity=0.5, distill_steps=distill_steps)
        call_counts.append(len(calls))
    assert call_counts[1] - call_counts[0] == 13


@pytest.mark.parametrize("distill_steps", [-1, 2.5, "10", True, None])
def test_prune_rejects_invalid_distill_steps(distill_steps):
    with pytest.raises(OptionError, match="distill_steps must be an integer"):
        prune(Block(), create_vector_batches(), sparsity=0.5, distill_steps=distill_steps)


def test_rejected_trials_of_max_drop_leave_no_trained_bias():
    def compute_closeness(output, batch):
        return -(output - model(batch)).square().mean().sqrt()

    model, goal = nn.Sequential(Block(), Block()), {"max_drop": 1e-6, "metric": compute_closeness}
    result = prune(model, create_vector_batches(), **goal, pattern="row", distill_steps=10)
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), rtol=0, atol=0)
