import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import tilewright
from tests.graphs import FunctionModule, record_operators, run_compiled
from tests.models import build_classifier, build_decoder, create_tokens
from tilewright import compat
from tilewright.ops.tokens import find_token_order
from tilewright.passes import sequence_packing
from tilewright.rewrite.analysis import padding

ATTENTION = pytest.mark.parametrize("attention", ["sdpa", "eager"])


class Embedder(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.encoder = build_classifier(attention).distilbert

    def forward(self, input_ids, attention_mask):
        hidden = self.encoder(input_ids, attention_mask).last_hidden_state
        weights = attention_mask[..., None].expand(hidden.shape).to(hidden.dtype)
        mean = (hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
        return {"tokens": hidden, "mean": mean}


class Blocks(nn.Module):
    """Two layers that add positions to the queries, and whose result is the last position's."""

    def __init__(self, fill):
        super().__init__()
        self.fill = fill
        self.layers = nn.ModuleList(nn.Linear(8, 24) for _ in range(2))
        self.positions = nn.Parameter(torch.randn(12, 8))

    def forward(self, x, mask):
        for layer in self.layers:
            q, k, v = layer(x).chunk(3, -1)
            scores = (q + self.positions) @ k.mT + torch.where(mask[:, None], 0, self.fill)
            x = F.layer_norm(x + scores.softmax(-1) @ v, (8,))
        return x[:, -1]


def list_row_counts(trace):
    # Older transformers compute the rotary angles with a matmul with k=1.
    return [m for m, k, _ in trace.gemms if k > 1]


@settings(derandomize=True, deadline=None)
@given(st.integers(2, 600), st.integers(0, 40))
def test_find_token_order_adds_at_most_an_eighth_and_never_exceeds_padded_size(
    count, padding_count
):
    order = find_token_order(torch.arange(count + padding_count)[None] < count)
    assert order[:count].tolist() == list(range(count)) and not order[count:].any()
    assert len(order) <= min(count + padding_count, 1.125 * count)


@ATTENTION
@pytest.mark.parametrize("protect", [False, True])
@torch.no_grad()
def test_packed_classifier_computes_only_valid_tokens(attention, protect):
    model, batch = build_classifier(attention), create_tokens(40, 3, 9, 10)
    actual, trace = run_compiled(model, **batch, options={"protect": protect})
    assert_close(actual.logits, model(**batch).logits)
    assert set(list_row_counts(trace)) == {64, 4}
    assert bool(tilewright.faults().checks) == protect


@ATTENTION
def test_packed_classifier_matches_eager_for_any_mask(attention):
    model = build_classifier(attention)
    compiled = tilewright.compile(model, dynamic=True)

    @settings(max_examples=40, deadline=None, derandomize=True)
    @given(st.lists(st.just(0) | st.integers(0, 2**11 - 1), min_size=2, max_size=5))
    @torch.no_grad()
    def check_mask(patterns):
        mask = torch.tensor(patterns)[:, None] >> torch.arange(11) & 1
        batch = {"input_ids": torch.randint(1, 50, mask.shape), "attention_mask": mask}
        assert_close(compiled(**batch).logits, model(**batch).logits)

    check_mask()
    with torch.no_grad(), record_operators() as trace:
        compiled(**create_tokens(11, 3, 2))
    assert trace["tilewright::find_token_order"]


@ATTENTION
@torch.no_grad()
def test_padding_is_computed_unless_outputs_excludes_it(attention):
    model, batch = Embedder(attention), create_tokens(40, 3, 9, 10)
    expected = model(**batch)
    actual, trace = run_compiled(model, **batch)
    assert_close(actual, expected)
    assert set(list_row_counts(trace)) == {160}
    actual, trace = run_compiled(model, **batch, options={"outputs": ["mean"]})
    assert_close(actual, {"mean": expected["mean"]})
    assert set(list_row_counts(trace)) == {64}


@pytest.mark.parametrize(
    ("fill", "expected_row_count"), [(-torch.inf, 24), (-1e30, 24), (-3.0, 48)]
)
@torch.no_grad()
def test_packing_keeps_weakly_masked_keys_and_returned_rows(fill, expected_row_count):
    model, x = Blocks(fill), torch.randn(4, 12, 8)
    mask = torch.arange(12) < torch.tensor([[2], [5], [1], [12]])
    actual, trace = run_compiled(model, x, mask)
    assert_close(actual, model(x, mask))
    assert list_row_counts(trace)[0] == expected_row_count


@torch.no_grad()
def test_packing_does_not_spread_nan_between_sequences():
    model, x = Blocks(-torch.inf), torch.randn(4, 12, 8)
    x[0] = torch.nan
    mask = torch.arange(12) < torch.tensor([[2], [5], [1], [12]])
    actual, _ = run_compiled(model, x, mask)
    assert_close(actual, model(x, mask), equal_nan=True)
    assert actual[1:].isfinite().all()


@pytest.mark.inductor
@torch.no_grad()
def test_inductor_compiles_a_packed_pruned_protected_graph_with_dynamic_shapes():
    model = build_classifier()
    model.distilbert.transformer.layer[0].attention.out_lin.weight[:, 16:32] = 0
    compiled = tilewright.compile(model, protect=True, dynamic=True)
    for lengths in [(40, 3, 9), (5, 5), (2, 33, 1, 7, 20)]:
        batch = create_tokens(*lengths)
        assert_close(compiled(**batch).logits, model(**batch).logits)
    log = tilewright.faults()
    assert log.checks and not log.events


def build_attention_model(function, **weights):
    """A model that applies `function(hidden, mask)` after one masked attention layer."""

    def forward(x, mask, qkv, out, **rest):
        q, k, v = (x @ qkv)[:, None].chunk(3, -1)
        hidden = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])[:, 0] @ out
        return function(F.layer_norm(hidden, (8,)), mask, **rest)

    return FunctionModule(forward, qkv=torch.randn(8, 24), out=torch.randn(8, 8), **weights)


def sum_valid_tokens(hidden, mask):
    return (hidden.tanh().cos() * mask[..., None]).sum(1)


LEFT_PADDED = torch.arange(7) >= torch.tensor([[5], [0], [3]])


@torch.no_grad()
def test_packing_clamps_an_out_of_range_slice_start():
    model, x = (
        build_attention_model(lambda h, mask: h[:, -20::10].sum(1) + sum_valid_tokens(h, mask)),
        torch.randn(3, 7, 8),
    )
    actual, trace = run_compiled(model, x, LEFT_PADDED)
    assert_close(actual, model(x, LEFT_PADDED))
    assert trace["tilewright::find_token_order"]


@torch.no_grad()
def test_scalar_reduced_over_all_positions_includes_padding():
    model = build_attention_model(
        lambda h, mask: sum_valid_tokens(h * (h > 0).sum().item() / 100, mask)
    )
    compiled, x = torch.compile(model, backend="tilewright", fullgraph=True), torch.randn(3, 7, 8)
    assert_close(compiled(x, LEFT_PADDED), model(x, LEFT_PADDED))


@torch.no_grad()
def test_gemm_with_several_rows_per_token_is_not_packed():
    def project_per_head(hidden, mask, w):
        return sum_valid_tokens((hidden.unflatten(-1, (2, 4)).sin() @ w).flatten(2), mask)

    model, x = build_attention_model(project_per_head, w=torch.randn(4, 4)), torch.randn(3, 7, 8)
    actual, trace = run_compiled(model, x, LEFT_PADDED)
    assert_close(actual, model(x, LEFT_PADDED))
    assert trace.gemms[-1] == (42, 4, 4)


def generate_masks(batch, length):
    """A strategy for masks: arbitrary, empty, left-padded and right-padded."""
    runs = st.integers(0, length).map(lambda n: 2**n - 1)
    row = st.integers(0, 2**length - 1) | runs | runs.map(lambda bits: 2**length - 1 - bits)
    patterns = st.lists(row, min_size=batch, max_size=batch)
    return patterns.map(lambda bits: torch.tensor(bits)[:, None] >> torch.arange(length) & 1)


def find_first_valid(mask):
    return mask.int().argmax(1)


POOLINGS = {
    "mask after a linear layer": lambda h, mask, w: (h @ w * mask[..., None]).cumsum(1),
    "zeros after a linear layer": lambda h, mask, w: (h @ w).masked_fill(~mask[..., None], 0),
    "maximum": lambda h, mask, w: h.masked_fill(mask[..., None].expand_as(h) == 0, -9).amax(1),
    "where": lambda h, mask, w: torch.where(mask[..., None], h, w[0]),
    "gather": lambda h, mask, w: h.gather(
        1, find_first_valid(mask)[:, None, None].expand(-1, 1, 8)
    ),
    "index": lambda h, mask, w: h[torch.arange(len(h)), mask.sum(1) - 1],
}


@pytest.mark.parametrize("pooling", POOLINGS)
def test_each_pooling_is_packed_and_matches_eager_for_any_mask(pooling):
    model, x = build_attention_model(POOLINGS[pooling], w=torch.randn(8, 8)), torch.randn(3, 12, 8)
    compiled = tilewright.compile(model)

    @settings(max_examples=25, deadline=None, derandomize=True)
    @given(generate_masks(3, 12))
    @torch.no_grad()
    def check_mask(mask):
        assert_close(compiled(x, mask.bool()), model(x, mask.bool()), atol=1e-4, rtol=1e-4)

    check_mask()
    with torch.no_grad(), record_operators() as trace:
        compiled(x, torch.arange(12) < torch.tensor([[2], [5], [1]]))
    assert set(list_row_counts(trace)) == {8}


@torch.no_grad()
def test_packing_preserves_a_nonzero_fill_in_the_output():
    model = build_attention_model(
        lambda h, mask, w: (h @ w).masked_fill(~mask[..., None], 3), w=torch.randn(8, 8)
    )
    x = torch.randn(3, 7, 8)
    assert_close(run_compiled(model, x, LEFT_PADDED)[0], model(x, LEFT_PADDED))


@ATTENTION
def test_left_padded_prefill_is_packed_and_matches_eager_for_any_mask(attention):
    model, ids = build_decoder(attention), torch.randint(1, 50, (3, 12))
    compiled, options = tilewright.compile(model), {"logits_to_keep": 1, "use_cache": False}

    @settings(max_examples=40, deadline=None, derandomize=True)
    @given(generate_masks(3, 12))
    @torch.no_grad()
    def check_mask(mask):
        assert_close(compiled(ids, mask, **options).logits, model(ids, mask, **options).logits)

    check_mask()
    with torch.no_grad(), record_operators() as trace:
        compiled(ids, (torch.arange(12) >= torch.tensor([[9], [4], [10]])).long(), **options)
    assert set(list_row_counts(trace)) == {13, 3}


@torch.no_grad()
def test_fully_masked_returned_query_keeps_its_whole_sequence():
    def forward(x, mask, w, out):
        visible = mask[:, None] & torch.ones(12, 12, dtype=torch.bool).tril()
        for layer in w:
            q, k, v = (x @ layer).chunk(3, -1)
            x = (q @ k.mT).masked_fill(~visible, -1e30).softmax(-1) @ v @ out
        return x[:, 1]

    model = FunctionModule(forward, w=torch.randn(3, 8, 24) / 3, out=torch.randn(8, 8) / 3)
    x = torch.randn(4, 12, 8)
    mask = (torch.arange(12) < 2).repeat(4, 1)
    mask[0] = torch.arange(12) >= 10
    actual, trace = run_compiled(model, x, mask)
    assert_close(actual, model(x, mask))
    assert list_row_counts(trace)[0] == 18


@torch.no_grad()
def test_outputs_option_drops_keys_that_the_model_adds_to_its_input():
    class Pipeline(Embedder):
        def forward(self, features):
            features.update(super().forward(**features))
            return features

    model, batch = Pipeline("sdpa"), create_tokens(40, 3, 9, 10)
    compiled, features = tilewright.compile(model, outputs="mean"), dict(batch)
    compiled(dict(batch))
    with record_operators() as trace:
        assert_close(compiled(features)["mean"], model(dict(batch))["mean"])
    assert set(list_row_counts(trace)) == {64}
    assert list(features) == [*batch, "mean"]


@pytest.mark.slow
@pytest.mark.inductor
@torch.no_grad()
def test_inductor_compiles_a_packed_decoder_with_last_token_indexing():
    class LastToken(nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = build_decoder("eager", layers=1).model

        def forward(self, input_ids, attention_mask):
            hidden = self.decoder(input_ids, attention_mask).last_hidden_state
            return hidden[torch.arange(len(hidden)), attention_mask.sum(1) - 1]

    model, batch = LastToken(), create_tokens(30, 0, 4)
    actual, trace = run_compiled(model, **batch)
    assert_close(actual, model(**batch), atol=1e-4, rtol=1e-4)
    assert set(list_row_counts(trace)) == {64}


@pytest.mark.parametrize(
    ("pooling", "is_packed"),
    [
        (lambda h, host: (h * host[..., None].to(h)).sum(1), True),
        (lambda h, host: h.cpu().tanh()[:, 0], False),
    ],
    ids=["the mask moves", "the tokens move"],
)
@torch.no_grad()
def test_two_device_graph_is_packed_unless_tokens_change_device(pooling, is_packed, monkeypatch):
    results = []

    def record_padding(graph):
        results.append(padding.find_padding(graph))
        return results[-1]

    monkeypatch.setattr(sequence_packing, "find_padding", record_padding)
    monkeypatch.setattr(compat, "compile_with_inductor", lambda *_, **__: lambda _: [None])
    model = build_attention_model(lambda h, _: pooling(h, LEFT_PADDED)).to("meta")
    tilewright.compile(model)(torch.empty(3, 7, 8, device="meta"), LEFT_PADDED.to("meta"))
    assert bool(results[0]) == is_packed
