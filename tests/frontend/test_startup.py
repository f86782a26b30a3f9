"""One compilation serves every shape, and repeated layers share their code."""

import pytest
import torch
from torch import nn

import tilewright
from tests import models
from tilewright import compat, pipeline, target
from tilewright.cost import chunking
from tilewright.errors import OptionError
from tilewright.frontend.warmup import warm_up_model


class TokenModel(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.embedding, self.head, self.finish = nn.Embedding(50, 8), nn.Linear(8, 4), finish

    def forward(self, ids):
        return self.finish(self.head(self.embedding(ids)))


def check_shapes(compiled, model, shapes):
    for shape in shapes:
        ids = torch.randint(50, shape)
        torch.testing.assert_close(compiled(ids), model(ids))
        assert not vars(ids)


def test_first_call_compiles_for_every_batch_size_and_length(counts):
    model = TokenModel(lambda x: x.transpose(0, 1).reshape(-1, 4).relu() + x[:, -1].sum())
    check_shapes(tilewright.compile(model), model, [(1, 5), (3, 3), (1, 1), (4, 1), (70, 9)])
    assert (counts.traces, counts.variants) == (1, 1)
    assert not torch.fx.experimental._config.backed_size_oblivious


@pytest.mark.parametrize("shapes", [[(1, 5), (3, 4)], [(3, 4), (1, 5)]])
@pytest.mark.parametrize(
    "finish",
    [
        lambda x: x.squeeze(0),
        pytest.param(lambda x: x.sum(1).squeeze(), marks=pytest.mark.slow),
        pytest.param(lambda x: x if x.shape[0] > 1 else -x, marks=pytest.mark.slow),
        pytest.param(lambda x: x[1:].add_(1).sum(0), marks=pytest.mark.slow),
    ],
)
def test_model_that_treats_size_one_differently_matches_eager(finish, shapes, counts):
    model = TokenModel(finish)
    check_shapes(tilewright.compile(model), model, shapes)


TABLE = torch.arange(8.0)


@pytest.mark.parametrize(
    ("finish", "variant_count"),
    [
        (lambda x: x + TABLE[: x.shape[1]].sum(), 2),
        (lambda x: x[:, -8:] * TABLE[max(0, 8 - x.shape[1]) :, None], 2),
        (lambda x: x.sum() + torch.arange(x.shape[1], -x.shape[1], -1.0), 1),
    ],
)
def test_clamped_and_rounded_sizes_match_eager(finish, variant_count, counts):
    model = TokenModel(finish)
    check_shapes(tilewright.compile(model), model, [(2, 5), (1, 7), (3, 11), (2, 20)])
    assert counts.variants == variant_count


def test_assertion_on_a_size_still_raises_after_it_has_passed(counts):
    def assert_short(x):
        torch.ops.aten._assert_scalar(x.shape[1] < 9, "too long")
        return x

    compiled = tilewright.compile(model := TokenModel(assert_short))
    check_shapes(compiled, model, [(2, 5)])
    with pytest.raises(RuntimeError, match="too long"):
        compiled(torch.randint(50, (2, 9)))


def test_graph_that_fails_with_symbolic_sizes_compiles_for_each_shape(counts, monkeypatch, caplog):
    def reject_symbols(context):
        if any(compat.has_symbols(node.meta.get("val", ())) for node in context.graph.nodes):
            raise NotImplementedError

    monkeypatch.setattr(pipeline, "PASSES", (reject_symbols, *pipeline.PASSES))
    model = TokenModel(torch.relu)
    check_shapes(tilewright.compile(model), model, [(2, 5), (3, 4), (2, 5)])
    assert counts.variants == 2 and "compiled separately for each shape" in caplog.text


def test_write_through_reshape_that_is_a_view_only_for_one_sequence(counts):
    def zero_through_reshape(x):
        x.transpose(0, 1).reshape(-1).zero_()
        return x

    model = TokenModel(zero_through_reshape)
    check_shapes(tilewright.compile(model), model, [(3, 4), (1, 4)])


def test_inputs_of_equal_length_may_later_differ(counts):
    class Sum(nn.Module):
        def forward(self, first, second):
            return first.sum(1) + second.sum(1) * second.shape[1]

    compiled = tilewright.compile(model := Sum())
    for lengths in [(4, 4), (3, 5)]:
        inputs = [torch.randint(9, (2, length)) for length in lengths]
        assert torch.equal(compiled(*inputs), model(*inputs))


def test_size_guard_with_disjunction_keeps_other_conditions():
    fake_mode = compat.create_fake_mode()
    sizes = [compat.create_size_symbol(fake_mode, 6, name) for name in "ab"]
    assert (sizes[0] == 6) | (sizes[0] == 8)
    assert sizes[1] < 10
    guard = compat.compile_size_guards(fake_mode, sizes)
    assert [*map(guard, [(6, 6), (8, 6), (7, 6), (6, 10), (8, 10)])] == [True] * 2 + [False] * 3


def test_dynamic_false_keeps_shapes_static(counts):
    model = TokenModel(torch.relu)
    check_shapes(tilewright.compile(model, dynamic=False), model, [(2, 5), (3, 5)])
    assert counts.traces == 2


@pytest.mark.slow
def test_repeated_layers_compile_once_and_keep_their_fault_labels(counts, monkeypatch):
    monkeypatch.setattr(target, "get_cpu_cache_bytes", lambda: 1)
    monkeypatch.setattr(chunking, "_MIN_ROWS_PER_THREAD", 8)
    model = models.build_classifier(layers=7)
    compiled = tilewright.compile(model, protect=True)
    for layer, lengths in [(2, (5,)), (3, (9, 2, 4)), (4, (12, 3, 7, 9) * 8)]:
        tokens, name = (
            models.create_tokens(*lengths),
            f"distilbert.transformer.layer.{layer}.ffn.lin2",
        )
        with tilewright.inject(bit=30, layer=name):
            actual = compiled(**tokens).logits
        torch.testing.assert_close(actual, model(**tokens).logits, atol=1e-4, rtol=1e-4)
        assert [(e.layer, e.outcome) for e in tilewright.faults().events] == [(name, "repaired")]
    assert (counts.traces, counts.variants, counts.stages) == (1, 1, 3)


@pytest.mark.slow
def test_generate_compiles_one_prefill_and_one_decode_step(counts, cache_directory):
    model = models.build_decoder(layers=1)
    for expected in (2, 0):
        counts.restart()
        compiled = tilewright.compile(model)
        for lengths in [(6,), (5, 2, 4), (3, 3)]:
            prompt = {k: v.flip(1) for k, v in models.create_tokens(*lengths).items()}
            prompt |= {"max_new_tokens": 4, "do_sample": False}
            assert torch.equal(compiled.generate(**prompt), model.generate(**prompt))
        assert (counts.traces, counts.variants) == (expected, expected)


def test_warmup_covers_smaller_and_larger_batches_and_reports_progress(counts):
    model, reports = models.build_mlp(), []
    compiled, state = tilewright.compile(model), torch.get_rng_state()
    with torch.enable_grad():
        tilewright.warmup(compiled, [torch.ones(6, 8)], progress=lambda *r: reports.append(r[1:]))
    assert reports == [(done, 4) for done in range(5)]
    assert torch.equal(state, torch.get_rng_state())
    for batch_size in (1, 3, 100):
        x = torch.randn(batch_size, 8)
        torch.testing.assert_close(compiled(x), model(x))
    assert (counts.traces, counts.variants) == (1, 1)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "batches is empty"),
        (torch.ones(2, 8), {}, "must be a list of batches"),
        ([3], {}, "batch 0 has no batched tensor"),
        ([["a text"]], {}, "no method 'predict'"),
        ([torch.ones(2, 8)], {"method": "run"}, "no method 'run'"),
        ([{"unknown": torch.ones(2, 8)}], {}, "rejects warmup batch 0"),
    ],
)
def test_warmup_rejects_bad_input(batches, options, message):
    with pytest.raises(OptionError, match=message):
        tilewright.warmup(tilewright.compile(models.build_mlp()), batches, **options)


def test_warmup_rejects_uncompiled_model():
    with pytest.raises(OptionError, match="not compiled"):
        tilewright.warmup(models.build_mlp(), [torch.ones(2, 8)])


def test_warmup_generates_from_slices_of_a_left_padded_batch():
    model, shapes = models.build_decoder(layers=1), []
    prompt = {name: tensor.flip(1) for name, tensor in models.create_tokens(3, 2).items()}
    model.register_forward_pre_hook(
        lambda _, args, kwargs: shapes.append(tuple(kwargs["input_ids"].shape)), with_kwargs=True
    )
    warm_up_model(model, [prompt], None, None)
    assert shapes[::3] == [(2, 3), (2, 2), (2, 1), (1, 3), (1, 2), (1, 1)]
    assert set(shapes[1::3] + shapes[2::3]) == {(2, 1), (1, 1)}


@pytest.mark.parametrize("lengths", [(3, 0), (0, 3, 0)])
def test_empty_input_takes_the_models_branch_for_it(lengths, counts):
    class HistoryModel(nn.Module):
        def forward(self, ids, history):
            return ids + 1 if history.numel() == 0 else ids + history.max()

    compiled, ids = tilewright.compile(model := HistoryModel()), torch.randint(50, (2, 5))
    for history in map(torch.arange, lengths):
        assert torch.equal(compiled(ids, history), model(ids, history))


def test_warmup_in_inference_mode_covers_a_tensor_created_outside_it(counts):
    compiled, ids = tilewright.compile(TokenModel(torch.relu)), torch.randint(50, (2, 4))
    with torch.inference_mode():
        tilewright.warmup(compiled, [ids])
        trace_count = counts.traces
        compiled(ids)
    assert counts.traces == trace_count
