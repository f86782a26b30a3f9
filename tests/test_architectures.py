"""Whole models: every attention is matched, and the output is as accurate as eager's."""

import copy

import pytest
import torch
from torch.testing import assert_close

import tilewright
from tests import models
from tests.architectures import COMMON, UNUSUAL
from tests.graphs import run_compiled
from tests.outputs import assert_as_accurate, compute_float64_output, list_declined_reasons

ALL = COMMON | UNUSUAL
CASES = [(name, form) for name, architecture in ALL.items() for form in architecture.forms]
QUICK = {("bert", "sdpa"), ("smollm2", "sdpa"), ("t5", "sdpa"), ("mixtral", "eager")}
"""An encoder, a decoder and an encoder-decoder through Inductor, and experts without it."""


def get_marks(name, form):
    """Each architecture goes through Inductor once, with the last of its attention variants."""
    marks = [pytest.mark.inductor] if form == ALL[name].forms[-1] else []
    return marks if (name, form) in QUICK else [*marks, pytest.mark.slow]


@pytest.mark.parametrize(("name", "form"), CASES)
def test_explain_matches_or_declines_every_attention(name, form):
    architecture = ALL[name]
    model = architecture.build(form)
    report = tilewright.explain(model, kwargs=architecture.example(), protect=True)
    if architecture.declined:
        declined = [
            reason for reason in list_declined_reasons(report) if architecture.declined in reason
        ]
        assert (len(report.attention), len(declined)) == (0, architecture.attentions)
    else:
        assert (len(report.attention), list_declined_reasons(report)) == (
            architecture.attentions,
            [],
        )
    assert not report.unprotected
    modules = dict(model.named_modules())
    assert all(entry.module in modules for entry in (*report.attention, *report.gemms))


def check_accuracy(name, form, dtype, dynamic=None):
    architecture = ALL[name]
    model = architecture.build(form).to(dtype)
    example = {
        key: tensor.to(dtype) if tensor.is_floating_point() else tensor
        for key, tensor in architecture.example().items()
    }
    # Under `protect`, every attention runs through `tilewright::attention` on a CPU too.
    actual, recorder = run_compiled(model, options={"protect": True, "dynamic": dynamic}, **example)
    assert len(recorder.attentions) == (0 if architecture.declined else architecture.attentions)
    with torch.no_grad():
        eager = model(**example)
    # The experts' grouped matmul has no float64 kernel.
    model.set_experts_implementation("eager")
    assert_as_accurate(actual[0], eager[0], compute_float64_output(model, **example)[0])
    log = tilewright.faults()
    assert log.checks and not log.events


@pytest.mark.filterwarnings("error::tilewright.errors.UnprotectedWarning")
@pytest.mark.parametrize(("name", "form"), [pytest.param(*c, marks=get_marks(*c)) for c in CASES])
def test_compiled_error_against_float64_is_within_twice_eager_error(name, form, caplog):
    check_accuracy(name, form, torch.float32)
    assert "compiled separately for each shape" not in caplog.text


@pytest.mark.inductor
def test_protected_training_step_through_inductor_matches_eager():
    model = models.build_decoder(layers=1).train()
    reference, batch = copy.deepcopy(model), models.create_tokens(8, 5)
    compiled = tilewright.compile(model, protect=True)

    def run_step(module):
        loss = module(**batch, labels=batch["input_ids"], use_cache=False).loss
        forward_checks = tilewright.faults().checks
        loss.backward()
        torch.optim.SGD(module.parameters(), lr=1).step()
        return loss, forward_checks

    expected, _ = run_step(reference)
    actual, forward_checks = run_step(compiled)
    backward_log = tilewright.faults()
    assert forward_checks and backward_log.checks and not backward_log.events
    assert_close(actual, expected)
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"), [("gemma2", "eager"), ("mixtral", "sdpa"), ("gptj", "eager")]
)
def test_compiled_bfloat16_error_is_within_twice_eager_error(name, form):
    check_accuracy(name, form, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "bloom"])
def test_compiled_dynamic_shape_error_is_within_twice_eager_error(name):
    check_accuracy(name, "eager", torch.float32, dynamic=True)
