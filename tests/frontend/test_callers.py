"""`encode`, `predict`, `pipeline` and `generate` compute only what they read, with no option."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import tilewright
from tests import models, tiny_models
from tests.graphs import record_operators
from tilewright.frontend import callers

TEXTS = [" ".join(tiny_models.WORDS[5 : 5 + length]) for length in (1, 6, 2)] * 4
PADDED_ROW_COUNT, PACKED_ROW_COUNT = 96, 60
TOLERANCE = {"atol": 1e-5, "rtol": 1e-4}


def compile_static(model):
    """Static shapes trace several times faster."""
    return tilewright.compile(model, dynamic=False)


def compile_in_place(model):
    model = copy.deepcopy(model)
    model.compile(backend="tilewright")
    return model


def compile_wrapper(model):
    return torch.compile(model, backend="tilewright")


def mark_slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def count_rows(run, compiled, model, compare=assert_close):
    """The row count of the first GEMM in `run(compiled)`, whose result must match eager's."""
    compare(run(compiled), run(model), **TOLERANCE)
    with record_operators() as operators:
        run(compiled)
    return operators.gemms[0][0]


def compare_predictions(actual, expected, atol, rtol):
    if isinstance(expected, list | dict):
        assert len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            compare_predictions(actual[key], expected[key], atol, rtol)
    elif isinstance(expected, str):
        assert actual == expected
    else:
        assert actual == pytest.approx(expected, abs=atol, rel=rtol)


@pytest.fixture
def embedder(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tiny_models.save_bert(tmp_path, transformers.BertModel)
    return library.SentenceTransformer(str(tmp_path), device="cpu")


@pytest.mark.parametrize("compile_model", [compile_static, *mark_slow(compile_in_place)])
def test_encode_skips_padding_unless_it_returns_every_feature(embedder, compile_model):
    compiled = compile_model(embedder)
    assert count_rows(lambda m: m.encode_query(TEXTS), compiled, embedder) == PACKED_ROW_COUNT
    features = [m.encode(TEXTS, output_value=None) for m in (compiled, embedder)]
    assert_close(*([item["token_embeddings"] for item in items] for items in features), **TOLERANCE)


def test_encode_returns_token_embeddings_without_computing_padding(embedder):
    def encode(model):
        return model.encode(TEXTS, output_value="token_embeddings", truncate_dim=8)

    embedder.tokenizer.padding_side = "left"
    assert count_rows(encode, compile_static(embedder), embedder) == PACKED_ROW_COUNT


@pytest.mark.parametrize("is_on_child", mark_slow(False, True))
def test_hook_receives_every_feature_during_encode(embedder, is_on_child):
    features = []
    observed = embedder[1] if is_on_child else embedder
    observed.register_forward_hook(lambda _, __, result: features.append(result))
    compile_static(embedder).encode(TEXTS)
    embedder.encode(TEXTS)
    assert_close(*(result["token_embeddings"] for result in features), **TOLERANCE)


@pytest.mark.slow
def test_predict_skips_padding_of_a_pooling_cross_encoder(embedder):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Dense

    modules = [*embedder, Dense(32, 1, module_output_name="scores")]
    model, pairs = CrossEncoder(modules=modules, device="cpu"), [(text, "a") for text in TEXTS]
    assert count_rows(lambda m: m.predict(pairs), compile_static(model), model) == 88 < 120


@pytest.mark.slow
def test_sparse_encode_skips_padding(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tiny_models.save_bert(tmp_path, transformers.BertForMaskedLM)
    model = library.SparseEncoder(str(tmp_path), device="cpu")
    model.encode(TEXTS)  # The first call stores the embedding dimension.
    row_count = count_rows(lambda m: m.encode(TEXTS).to_dense(), compile_static(model), model)
    assert row_count == PACKED_ROW_COUNT


def create_pipeline(task, model, **settings):
    tokenizer = tiny_models.build_tokenizer()
    return transformers.pipeline(task, model, tokenizer=tokenizer, batch_size=12, **settings)


@pytest.mark.parametrize("compile_model", [compile_static, *mark_slow(compile_wrapper)])
def test_token_classification_pipeline_skips_padding(compile_model):
    def tag(model):
        return create_pipeline("token-classification", model)(TEXTS)

    model = tiny_models.build_bert(transformers.BertForTokenClassification)
    compiled = compile_model(model)
    assert count_rows(tag, compiled, model, compare_predictions) == PACKED_ROW_COUNT
    batch = tiny_models.build_tokenizer()(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        assert count_rows(lambda m: m(**batch).logits, compiled, model) == PADDED_ROW_COUNT


@pytest.mark.slow
def test_fill_mask_pipeline_skips_padding():
    def fill(model):
        return create_pipeline("fill-mask", model, top_k=1)([f"[MASK] {text}" for text in TEXTS])

    model = tiny_models.build_bert(transformers.BertForMaskedLM)
    assert count_rows(fill, compile_static(model), model, compare_predictions) == 72 < 108


@pytest.mark.slow
@pytest.mark.parametrize("task", ["text-classification", "zero-shot-classification"])
def test_classifier_pipeline_drops_hidden_states(task):
    def classify(model):
        labels = {"candidate_labels": ["good"]} if task.startswith("zero") else {}
        return create_pipeline(task, model)(TEXTS, **labels)

    model = tiny_models.build_bert(output_hidden_states=True, label2id={"not": 0, "entailment": 1})
    with torch.no_grad():
        model(torch.ones(1, 2, dtype=torch.long))  # This installs the hooks that capture them.
    with record_operators() as operators:
        classify(model)
    batch, length, _ = operators.shapes["aten::linear"][0][0]
    row_count = count_rows(classify, compile_static(model), model, compare_predictions)
    assert row_count < batch * length


def test_pipeline_exposes_eager_logits_to_user_code():
    class LogitsPipeline(transformers.TokenClassificationPipeline):
        def postprocess(self, outputs, **_):
            return outputs[0]["logits"]

    def run_subclass(model):
        return create_pipeline("token-classification", model, pipeline_class=LogitsPipeline)(TEXTS)

    def run_patched(model):
        pipeline = create_pipeline("token-classification", model)
        pipeline.postprocess = lambda outputs, **_: outputs[0]["logits"]
        return pipeline(TEXTS)

    def run_forward(model):
        tokenizer = tiny_models.build_tokenizer()
        batch = tokenizer(TEXTS, padding=True, return_tensors="pt", return_special_tokens_mask=True)
        inputs = {**batch, "sentence": None, "is_last": True}
        return create_pipeline("token-classification", model).forward(inputs)["logits"]

    model = tiny_models.build_bert(transformers.BertForTokenClassification)
    compiled = compile_static(model)
    for run in (run_subclass, run_patched, run_forward):
        assert count_rows(run, compiled, model) == PADDED_ROW_COUNT


def build_encoder_decoder(kind):
    sizes = {"d_model": 32, "decoder_start_token_id": 1, "pad_token_id": 0, "eos_token_id": 2}
    if "t5" in kind:
        sizes |= {"d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    else:
        for stack in ("encoder", "decoder"):
            sizes |= {f"{stack}_layers": 1, f"{stack}_attention_heads": 4, f"{stack}_ffn_dim": 48}
    config = transformers.AutoConfig.for_model(kind, vocab_size=models.VOCABULARY_SIZE, **sizes)
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


@pytest.mark.parametrize("kind", sorted(callers.MASKED_CROSS_ATTENTION_MODELS))
@torch.no_grad()
def test_listed_decoders_ignore_masked_encoder_outputs(kind):
    model, mask = build_encoder_decoder(kind), models.create_tokens(6, 2)["attention_mask"]
    states, ids = torch.randn(2, 6, 32), torch.ones(2, 3, dtype=torch.long)
    results = [
        model(attention_mask=mask, encoder_outputs=(x,), decoder_input_ids=ids).logits
        for x in (states, states * mask[..., None])
    ]
    assert_close(*results)


@pytest.mark.slow
def test_generate_skips_encoder_padding_unless_the_cache_is_returned():
    def generate_scores(model):
        scores = []
        processors = [lambda _, logits: scores.append(logits) or logits]
        model.generate(**batch, max_new_tokens=1, logits_processor=processors)
        return scores

    def generate_keys(model):
        result = model.generate(**batch, max_new_tokens=1, return_dict_in_generate=True)
        return result.past_key_values.cross_attention_cache.layers[0].keys

    model, batch = build_encoder_decoder("t5"), models.create_tokens(20, 3, 6)
    model.generation_config.forced_eos_token_id = None
    compiled = compile_static(model)
    assert count_rows(generate_scores, compiled, model) == 30
    assert count_rows(generate_keys, compiled, model) == 60
