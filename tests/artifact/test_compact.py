"""`export(compact=True)`: the pruned model's outputs, without its removed weights."""

import copy
import math
import shutil

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright
from examples.encoder import Encoder
from tests import models, tiny_models
from tests.architectures import COMMON, UNUSUAL
from tests.artifact import test_embedders
from tests.artifact.test_export_directory import TEXTS, edit_and_rehash
from tests.graphs import record_compilations, run_compiled
from tests.pruning.cases import create_token_batches
from tilewright.artifact import export_directory, manifest
from tilewright.artifact.compaction import compact_model
from tilewright.artifact.structure import list_leaves
from tilewright.errors import ArtifactError, OptionError, PruningWarning
from tilewright.inputs.compact import WEIGHTS_FILE, CompactLinear
from tilewright.inputs.models import load_model_with_inputs
from tilewright.inputs.source import find_source
from tilewright.pruning.structure import analyze_structure

pytestmark = pytest.mark.filterwarnings("error::tilewright.errors.PruningWarning")


def keep_odd_units(rows):
    return rows[1::2]


def keep_one_query_head_and_half_its_channels(rows):
    return rows[1:, -1:, ::2]


def keep_nothing(rows):
    return rows[:0]


def find_structure(model, args=(), kwargs=None):
    def select_tensors(output):
        return [leaf for leaf in list_leaves(output) if isinstance(leaf, torch.Tensor)]

    return analyze_structure(model, args, kwargs or {}, select_tensors)[0]


def zero_pruned_rows(model, select_rows, args=(), kwargs=None):
    """Zero what pruning would, and return the names of the attention and feed-forward weights."""
    structure = find_structure(model, args, kwargs)
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    for group in structure.groups:
        group.zero_pruned_weights(weights, select_rows(group.row_indices))
    return structure.matrix_names


def count_nonzero_weights(model):
    return sum(int(p.count_nonzero()) for p in model.parameters() if p.ndim == 2)


def count_weights(model):
    return sum(p.numel() for p in model.parameters() if p.ndim == 2)


def export_compact(model, path, args=(), kwargs=None, **options):
    tilewright.export(model, args, kwargs, path=path, compact=True, **options)
    return export_directory.load_model(path)[0]


ARCHITECTURES = COMMON | UNUSUAL
FAST_ARCHITECTURES = ("gpt2", "qwen2", "t5")
UNGROUPED_WEIGHT_COUNTS = {"deepseek_v3": 2560, "falcon": 2048, "gptj": 8192}
"""The weights in one layer's projections that no group zeroes. Deleting the layer removes them."""


@pytest.mark.parametrize("select_rows", [keep_one_query_head_and_half_its_channels, keep_nothing])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n in FAST_ARCHITECTURES else pytest.mark.slow)
        for n in ARCHITECTURES
    ],
)
@torch.no_grad()
def test_compact_export_preserves_outputs_and_stores_no_zero_weights(name, select_rows, tmp_path):
    architecture = ARCHITECTURES[name]
    model = architecture.build(architecture.forms[-1])
    zero_pruned_rows(model, select_rows, kwargs=architecture.example())
    original_state = copy.deepcopy(model.state_dict())
    loaded = export_compact(model, tmp_path / "out", kwargs=architecture.example())
    assert_close(model.state_dict(), original_state, rtol=0, atol=0)
    assert type(loaded) is type(model) and not hasattr(model.config, "tilewright_compact")
    deleted_count = UNGROUPED_WEIGHT_COUNTS.get(name, 0) if select_rows is keep_nothing else 0
    assert count_weights(loaded) == count_nonzero_weights(model) - deleted_count
    inputs = {name: tensor[:3] for name, tensor in architecture.example().items()}
    assert_close(loaded(**inputs)[0], model(**inputs)[0], rtol=1e-4, atol=1e-4)


@settings(derandomize=True, max_examples=8, deadline=None)
@given(st.integers(0, 2**16), st.sampled_from([0.1, 0.5, 0.9]))
@torch.no_grad()
def test_compact_model_preserves_outputs_for_any_zero_rows_and_columns(seed, fraction):
    torch.manual_seed(seed)
    model = models.build_decoder(layers=1)
    for weight in (p for p in model.model.layers.parameters() if p.ndim == 2):
        for axis, size in enumerate(weight.shape):
            is_zero = (torch.rand(size // 8) < fraction).repeat_interleave(8)
            weight.movedim(axis, 0)[is_zero] = 0
    compacted, dense_names = compact_model(model, (), models.create_tokens(5, 3))
    assert not dense_names and count_weights(compacted) <= count_nonzero_weights(model)
    inputs = models.create_tokens(9, 9, 9)
    assert_close(compacted(**inputs).logits, model(**inputs).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_generate_uses_a_cache_without_the_removed_heads(kind, tmp_path):
    model, prompt = models.build_decoder(kind=kind, layers=1), models.create_tokens(6, 6)
    zero_pruned_rows(model, keep_odd_units, kwargs=prompt)
    loaded = export_compact(model, tmp_path / "out", kwargs=prompt)
    assert not any(isinstance(module, CompactLinear) for module in loaded.modules())
    head_counts = [m(**prompt).past_key_values.layers[0].keys.shape[1] for m in (loaded, model)]
    assert 2 * head_counts[0] == head_counts[1]
    for options in ({}, {"cache_implementation": "static"}, {"num_beams": 2}):
        options |= {"max_new_tokens": 4, **prompt}
        assert_close(loaded.generate(**options), model.generate(**options))
    options = {"max_new_tokens": 2, **prompt}
    assert_close(tilewright.load(tmp_path / "out").generate(**options), model.generate(**options))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A BERT with narrowed layers and with gathering ones, its inputs, and its directory."""
    model, path = (
        tiny_models.build_bert(initializer_range=0.3),
        tmp_path_factory.mktemp("compact") / "out",
    )
    inputs = dict(tiny_models.build_tokenizer()(TEXTS, padding=True, return_tensors="pt"))
    zero_pruned_rows(model, keep_one_query_head_and_half_its_channels, kwargs=inputs)
    export_compact(
        model, path, kwargs=inputs, tokenizer=tiny_models.build_tokenizer(), protect=True
    )
    return model, inputs, path


@pytest.fixture
def directory(classifier, tmp_path):
    return shutil.copytree(classifier[2], tmp_path / "copy")


def test_pipeline_runs_the_protected_model(classifier):
    model, _, path = classifier
    actual, expected = (
        transformers.pipeline("text-classification", model=variant, tokenizer=str(path))(TEXTS[0])
        for variant in (tilewright.load(path), model)
    )
    assert actual == [expected[0] | {"score": pytest.approx(expected[0]["score"], rel=1e-4)}]
    assert tilewright.faults().checks


def test_fine_tuned_model_exports_and_loads_again(classifier, tmp_path):
    _, inputs, path = classifier
    loaded = tilewright.load(path).train()
    optimizer, labels = torch.optim.SGD(loaded.parameters(), lr=0.1), torch.tensor([0, 1])
    loaded(**inputs, labels=labels).loss.backward()
    assert all(parameter.grad is not None for parameter in loaded.parameters())
    optimizer.step()
    tilewright.export(loaded, kwargs=inputs, path=tmp_path / "out")
    assert manifest.read_manifest(tmp_path / "out").format == 2
    assert_close(export_directory.load_model(tmp_path / "out")[0].state_dict(), loaded.state_dict())


def test_load_allocates_no_dense_weight(classifier):
    class ShapeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result.is_meta:
                shapes.add(tuple(result.shape))
            return result

    shapes = set()
    with ShapeRecorder():
        export_directory.load_model(classifier[2])
    assert (63, 32) in shapes and not shapes & {(64, 32), (32, 64)}


@pytest.mark.slow
@torch.no_grad()
def test_loaded_compact_model_copies_no_weight_unless_compiled_again(tmp_path):
    model, inputs = models.build_classifier(layers=1), models.create_tokens(5, 3)
    zero_pruned_rows(model, keep_odd_units, kwargs=inputs)
    tilewright.export(model, kwargs=inputs, path=tmp_path / "out", compact=True)
    loaded = tilewright.load(tmp_path / "out")
    with record_compilations() as compilations:
        for variant in (loaded, tilewright.compile(loaded)):
            assert_close(variant(**inputs).logits, model(**inputs).logits)
    assert [bool(call.args[0].folded_constants) for call in compilations] == [False, True]


def test_compact_export_fails_in_from_pretrained_and_loads_in_cli(classifier, tmp_path):
    model, inputs, path = classifier
    for options in ({}, {"ignore_mismatched_sizes": True}):
        with pytest.raises(OSError, match=r"no file named model\.safetensors"):
            transformers.AutoModel.from_pretrained(path, **options)
    export_directory.load_model(path)[0].save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatched"):
        type(model).from_pretrained(tmp_path)
    assert_close(
        load_model_with_inputs(find_source(str(path))).model(**inputs)[0], model(**inputs)[0]
    )


@pytest.mark.filterwarnings("error::tilewright.errors.UnprotectedWarning")
@pytest.mark.parametrize("select_rows", [keep_one_query_head_and_half_its_channels, keep_nothing])
@torch.no_grad()
def test_compiled_compact_model_computes_no_more_than_the_pruned_one(select_rows):
    model, inputs = models.build_classifier(), models.create_tokens(16, 9, 3)
    zero_pruned_rows(model, select_rows, kwargs=inputs)
    compacted, _ = compact_model(model, (), inputs)
    (actual, actual_ops), (_, expected_ops) = (
        run_compiled(variant, options={"protect": True}, **inputs) for variant in (compacted, model)
    )
    assert_close(actual.logits, model(**inputs).logits, rtol=1e-4, atol=1e-4)
    assert 0 < sum(map(math.prod, actual_ops.gemms)) <= sum(map(math.prod, expected_ops.gemms))


def test_default_export_is_format_1(classifier, tmp_path):
    model, inputs, path = classifier
    tilewright.export(model, kwargs=inputs, path=tmp_path / "out")
    assert (
        manifest.read_manifest(tmp_path / "out").format,
        manifest.read_manifest(path).format,
    ) == (1, 2)
    assert_close(type(model).from_pretrained(tmp_path / "out").state_dict(), model.state_dict())
    with pytest.raises(OptionError, match="compact"):
        tilewright.export(model, kwargs=inputs, path=tmp_path / "out.pt2", compact=True)


def corrupt_indices(file, suffix, value):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = next(name for name in tensors if name.endswith(suffix))
    tensors[name][0] = value
    save_file(tensors, file)
    edit_and_rehash(file.parent)
    return name


@pytest.mark.parametrize("suffix", ["input_indices", "output_sources"])
@pytest.mark.parametrize("value", [-1, 24])
def test_load_rejects_out_of_range_index_and_names_the_tensor(directory, suffix, value):
    name = corrupt_indices(directory / WEIGHTS_FILE, suffix, value)
    with pytest.raises(ArtifactError, match=name):
        export_directory.load_model(directory)


QUERY = "bert.encoder.layer.0.attention.self.query"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda layout: layout["layers"][QUERY].update(out_features=99), "out of range"),
        (lambda layout: layout["layers"].pop(QUERY), "cannot build"),
        (lambda layout: layout["layers"].update(bert=layout["layers"][QUERY]), "is not linear"),
        (lambda layout: layout["attributes"].update({"bert.forward": 1}), "bert.forward"),
    ],
)
def test_load_rejects_invalid_compact_layout(directory, edit, message):
    edit_and_rehash(directory, "config.json", lambda config: edit(config["tilewright_compact"]))
    with pytest.raises(ArtifactError, match=message):
        export_directory.load_model(directory)


def test_load_rejects_truncated_weights_and_names_the_file(directory):
    (directory / WEIGHTS_FILE).write_bytes((directory / WEIGHTS_FILE).read_bytes()[:-1])
    with pytest.raises(ArtifactError, match=WEIGHTS_FILE):
        export_directory.load_model(directory)


@pytest.mark.parametrize("build", [test_embedders.build_splade, test_embedders.build_router])
def test_compact_embedder_loads_in_tilewright_but_not_in_sentence_transformers(build, tmp_path):
    model = build(tmp_path / "source")
    example = (model.preprocess(TEXTS),)
    zero_pruned_rows(model.eval(), keep_one_query_head_and_half_its_channels, example)
    loaded = export_compact(model, tmp_path / "out", example)
    assert any(isinstance(module, CompactLinear) for module in loaded.modules())
    for method in ("encode_query", "encode_document"):
        actual, expected = (
            getattr(variant, method)(TEXTS, convert_to_tensor=True) for variant in (loaded, model)
        )
        assert_close(actual.to_dense(), expected.to_dense())
    with pytest.raises(OSError, match=r"model\.safetensors"):
        type(model)(str(tmp_path / "out"))


def build_custom_encoder():
    model = Encoder(words=50, width=32, heads=4, layers=1)
    return model, lambda batch: (torch.randint(50, (batch, 6)), torch.ones(batch, 6).bool())


def build_decoder_layer():
    model = nn.TransformerDecoderLayer(32, 4, 64, batch_first=True)
    return model, lambda batch: (torch.randn(batch, 6, 32), torch.randn(batch, 7, 32))


@pytest.mark.parametrize("build", [build_custom_encoder, build_decoder_layer])
@pytest.mark.parametrize("is_loaded", [False, True], ids=["module", "loaded graph"])
def test_graph_is_compact_at_any_batch_size(build, is_loaded, tmp_path):
    model, create_inputs = build()
    zero_pruned_rows(model.eval(), keep_one_query_head_and_half_its_channels, create_inputs(2))
    source = model
    if is_loaded:
        tilewright.export(model, create_inputs(2), path=tmp_path / "dense")
        source = tilewright.load(tmp_path / "dense")
    loaded = export_compact(source, tmp_path / "out", create_inputs(2))
    assert count_weights(loaded) == count_nonzero_weights(model)
    inputs = create_inputs(5)
    with torch.no_grad():
        assert_close(tilewright.load(tmp_path / "out")(*inputs), model(*inputs))
    name = corrupt_indices(tmp_path / "out" / "model.safetensors", "input_indices", 999)
    with pytest.raises(ArtifactError, match=name):
        export_directory.load_model(tmp_path / "out")


def test_weight_that_is_not_used_as_a_linear_layer_stays_dense_with_a_warning(tmp_path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)

        def forward(self, x):
            return (x @ self.up.weight.T).relu() @ self.down.weight.T

    model, x = Block(), torch.randn(4, 8)
    model.down.weight.data[:, ::2] = model.up.weight.data[:, 0] = 0
    model.up.weight.data[1] = 0
    with pytest.warns(PruningWarning, match="2 pruned weights"):
        loaded = export_compact(model, tmp_path / "out", (x,))
    assert_close(loaded(x), model(x))


@pytest.mark.parametrize("kind", [pytest.param("llama", marks=pytest.mark.slow), "gpt2"])
def test_compact_export_deletes_an_empty_layer(kind, tmp_path):
    model, prompt = models.build_decoder(kind=kind, layers=3), models.create_tokens(6, 6)
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    for group in find_structure(model, kwargs=prompt).groups[2:4]:
        group.zero_pruned_weights(weights, keep_nothing(group.row_indices))
    expected = model(**prompt).logits
    loaded = export_compact(model, tmp_path / "out", kwargs=prompt)
    for variant in (loaded, type(model).from_pretrained(tmp_path / "out")):
        assert variant.config.num_hidden_layers == 2
        assert_close(variant(**prompt).logits, expected)
    assert model.config.num_hidden_layers == 3
    assert_close(model(**prompt).logits, expected, rtol=0, atol=0)


@torch.no_grad()
def test_constant_example_does_not_hide_a_wrong_head_width():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.o = (nn.Linear(64, 64) for _ in range(4))

        def forward(self, x):
            q, k, v = (f(x).unflatten(2, (4, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
            y = nn.functional.scaled_dot_product_attention(q, k, v)
            return x + self.o(y.transpose(1, 2).flatten(2))

    model, x = Attention().eval(), torch.randn(2, 6, 64)
    zero_pruned_rows(model, keep_odd_units, (x,))
    compact, _ = compact_model(model, (torch.ones_like(x),), {})
    assert count_weights(compact) == count_weights(model) // 2
    assert_close(compact(x), model(x))


@pytest.mark.slow
@torch.no_grad()
def test_compact_export_of_a_checkpoint_with_fused_qkv_preserves_outputs(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96}
    config = transformers.NomicBertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model, inputs = transformers.NomicBertModel(config).eval(), models.create_tokens(6, 6)
    attention, is_removed = model.layers[0].self_attn, torch.arange(64) % 32 >= 16
    attention.v_proj.weight[is_removed] = attention.o_proj.weight[:, is_removed] = 0
    loaded = export_compact(model, tmp_path / "out", kwargs=inputs)
    assert count_weights(loaded) < count_weights(model)
    assert_close(loaded(**inputs)[0], model(**inputs)[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tilewright.errors.PruningWarning")
def test_compact_model_exports_after_its_layers_are_pruned(tmp_path):
    model, prompt = models.build_decoder(layers=3), models.create_tokens(6, 6)
    for layer in model.model.layers[1:]:
        layer.mlp.down_proj.weight.data[:, 32:] = 0
    loaded = export_compact(model, tmp_path / "first", kwargs=prompt)
    pruned = tilewright.prune(loaded, create_token_batches(), sparsity=0.2, pattern="layers")
    reloaded = export_compact(pruned, tmp_path / "second", kwargs=prompt)
    assert_close(reloaded(**prompt).logits, pruned(**prompt).logits)
