"""Exporting and loading models whose weights torchao has quantized."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import tilewright
from tests.quantized import quantize_model
from tests.tiny_models import build_bert, build_tokenizer
from tilewright.artifact import export_directory, quantized
from tilewright.errors import ArtifactError

FORMS = [
    "int8 dynamic",
    "int8 dynamic asymmetric",
    "int8 weight groups",
    "int4 weight groups",
    "fp8 weight",
    "fp8 dynamic rows",
]
FILES = (quantized.TENSORS_FILE, quantized.ATTRIBUTES_FILE)


def build_linear(form):
    return quantize_model(nn.Sequential(nn.Linear(32, 16)), form)


@pytest.mark.parametrize("form", FORMS)
def test_weight_round_trips_with_its_attributes(form, tmp_path):
    weight = build_linear(form)[0].weight
    quantized.write_weights(tmp_path, {"weight": weight})
    loaded = quantized.read_weights(tmp_path, FILES)["weight"]
    assert (type(loaded), loaded.__tensor_flatten__()) == (
        type(weight),
        weight.__tensor_flatten__(),
    )
    if form == "fp8 dynamic rows" and torch.__version__ < "2.14":  # Its CPU has no such matmul.
        assert torch.equal(loaded.dequantize(), weight.dequantize())
    else:
        x = torch.randn(3, 32)
        assert torch.equal(nn.functional.linear(x, loaded), nn.functional.linear(x, weight))


@pytest.mark.parametrize(
    "attribute",
    [{"class": "Popen", "fields": {}}, {"dtype": "load"}, {"class": "MappingType", "member": "x"}],
)
def test_read_rejects_attribute_outside_allowlist(attribute, tmp_path):
    quantized.write_weights(tmp_path, {"weight": build_linear("int8 dynamic")[0].weight})
    entries = json.loads((tmp_path / quantized.ATTRIBUTES_FILE).read_text())
    entries["weight"]["attributes"]["dtype"] = attribute
    (tmp_path / quantized.ATTRIBUTES_FILE).write_text(json.dumps(entries))
    with pytest.raises(ArtifactError, match="cannot be read"):
        quantized.read_weights(tmp_path, FILES)


def test_transformers_model_is_stored_once_in_8_bits(tmp_path):
    model, tokens = quantize_model(build_bert(), "int8 dynamic"), torch.randint(32, (2, 5))
    path = tmp_path / "out"
    tilewright.export(model, (tokens,), path=path, protect=True, tokenizer=build_tokenizer())
    stored = {file.name: load_file(file) for file in path.glob("*.safetensors")}
    assert stored.pop(quantized.TENSORS_FILE)["classifier.weight.qdata"].dtype == torch.int8
    assert "model.safetensors" not in stored, "from_pretrained would initialize the missing weights"
    assert not any("classifier.weight" in tensors for tensors in stored.values())
    rng_state = torch.get_rng_state()
    loaded, options = export_directory.load_model(path)
    assert options.protect and torch.equal(torch.get_rng_state(), rng_state)
    assert type(loaded) is type(model) and torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.slow
def test_graph_is_loaded_quantized_and_protected(tmp_path):
    model, x = build_linear("int8 dynamic"), torch.randn(3, 32)
    tilewright.export(model, (x,), path=tmp_path / "out", protect=True)
    assert list(load_file(tmp_path / "out" / "model.safetensors")) == ["0.bias"]
    with torch.no_grad():
        torch.testing.assert_close(tilewright.load(tmp_path / "out")(x), model(x))
    assert tilewright.faults().checks >= len(x)


@pytest.mark.slow
def test_compact_model_stays_compact_after_quantization(tmp_path):
    model, tokens = build_bert(), torch.randint(32, (2, 5))
    model.bert.encoder.layer[0].output.dense.weight.data[:, 16:] = 0
    settings = {"compact": True, "tokenizer": build_tokenizer()}
    tilewright.export(model, (tokens,), path=tmp_path / "compact", **settings)
    with pytest.raises(ArtifactError, match="quantized model cannot be made compact"):
        tilewright.export(
            quantize_model(model, "fp8 weight"), (tokens,), path=tmp_path / "x", **settings
        )
    small = quantize_model(tilewright.load(tmp_path / "compact"), "fp8 weight")
    tilewright.export(small, (tokens,), path=tmp_path / "quantized", **settings)
    loaded, _ = export_directory.load_model(tmp_path / "quantized")
    assert loaded.bert.encoder.layer[0].output.dense.weight.qdata.shape == (32, 16)
