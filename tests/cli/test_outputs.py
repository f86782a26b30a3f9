"""`--outputs`, and the padding that it lets a model skip."""

import json

import pytest
import torch
import transformers
from torch.testing import assert_close

import tilewright
from tests import models, tiny_models
from tests.graphs import record_operators


def save_encoder(directory):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.BertConfig(
        vocab_size=models.VOCABULARY_SIZE, num_hidden_layers=2, **sizes
    )
    model = transformers.BertModel(config).eval()
    model.save_pretrained(directory)
    tiny_models.build_tokenizer().save_pretrained(directory)
    return model


@pytest.mark.slow
def test_optimize_exports_only_the_named_outputs(run, tmp_path):
    source, directory = tmp_path / "bert", tmp_path / "out"
    model = save_encoder(source)
    status, _, stderr = run("optimize", source, "--outputs", "pooler_output", "-o", directory)
    assert (status, stderr) == (0, "")
    loaded, batch = tilewright.load(directory), models.create_tokens(20, 3, 6)
    with torch.no_grad():
        expected = model(**batch).pooler_output
        assert_close(dict(loaded(**batch)), {"pooler_output": expected})
        with record_operators() as operators:
            loaded(**batch)
    assert max(row_count for row_count, _, _ in operators.gemms) == 30


def test_optimize_rejects_an_unknown_output(run, tmp_path):
    source = tiny_models.save_bert(tmp_path / "bert")
    status, _, stderr = run("optimize", source, "--outputs", "logit", "-o", tmp_path / "out")
    assert status == 1 and "'logit'" in stderr and "['logits']" in stderr
    assert not (tmp_path / "out").exists()


def test_explain_names_the_outputs_that_allow_packing(run, tmp_path):
    save_encoder(tmp_path)
    arguments = ("explain", tmp_path / "config.json", "--batch", 64, "--seq", 16, "--padding", 0.5)
    _, stdout, _ = run(*arguments)
    assert "returns 'last_hidden_state' at the padded" in stdout and "['pooler_output']" in stdout
    report = json.loads(run(*arguments, "--outputs", "pooler_output", "--json")[1])
    assert report["packing_blocker"] is None
    assert report["padding"]["token_count"] == pytest.approx(512, abs=4)


def test_explain_predicts_a_packed_prefill_that_returns_its_kv_cache(run, tmp_path):
    models.build_decoder().save_pretrained(tmp_path)
    arguments = ("--batch", 8, "--seq", 128, "--padding", 0.5, "--json")
    report = json.loads(run("explain", tmp_path / "config.json", *arguments)[1])
    # One padding token is computed for each of the seven padded sequences.
    assert 512 <= report["padding"]["token_count"] <= 512 + 8
