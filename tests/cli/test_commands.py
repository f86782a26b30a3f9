import json
import random

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.testing import assert_close

import tilewright
import tilewright.api
from examples.encoder import build
from tests import tiny_models
from tilewright.artifact import export_directory
from tilewright.cli import optimize, request
from tilewright.measure import bench

ENCODER = "examples/encoder.py:build"


@pytest.fixture
def reviews(tmp_path):
    rng = random.Random(0)
    lines = [" ".join(rng.choices(tiny_models.WORDS[5:], k=rng.randint(2, 20))) for _ in range(256)]
    (tmp_path / "reviews.txt").write_text("\n".join(lines))
    return tmp_path / "reviews.txt"


def prune_bert(run, tmp_path, reviews, *extra_arguments):
    source, output_directory = tiny_models.save_bert(tmp_path / "bert"), tmp_path / "out"
    pruning = ["--sparsity", 0.5, "--calibration", reviews]
    status, stdout, stderr = run(
        "optimize", source, *pruning, "--protect", "-o", output_directory, *extra_arguments
    )
    assert (status, stderr) == (0, "")
    return stdout, output_directory


def test_optimize_writes_pruned_protected_model_kernels_and_report(run, tmp_path, reviews):
    stdout, output_directory = prune_bert(
        run, tmp_path, reviews, "--dtype", "bf16", "--gpu", "a100"
    )
    assert "1 attention, 8 GEMMs" in stdout and "8 of 8 GEMMs" in stdout
    assert "on a100" in stdout and "not measured" in stdout
    report = json.loads((output_directory / "report.json").read_text())
    assert report["pruning"]["sparsity"] == pytest.approx(0.5, abs=0.07)
    assert (
        {file.stem for file in (output_directory / "kernels").iterdir()}
        == set(report["kernels"])
        != set()
    )
    model, options = export_directory.load_model(output_directory)
    assert options.protect and model.dtype == torch.bfloat16
    assert (model.bert.encoder.layer[0].output.dense.weight == 0).all(0).any()


@pytest.mark.slow
def test_optimize_uniform_writes_a_model_for_from_pretrained(run, tmp_path, reviews):
    stdout, output_directory = prune_bert(run, tmp_path, reviews, "--uniform", "--sparsity", 0.25)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(output_directory)
    assert model.config.intermediate_size == 32 and "Before and after" in stdout
    assert json.loads((output_directory / "tilewright.json").read_text())["format"] == 1


def test_optimize_compact_stores_only_the_remaining_weights(run, tmp_path, reviews):
    arguments = "--compact", "--dtype", "bf16", "--distill-steps", 2
    stdout, output_directory = prune_bert(run, tmp_path, reviews, *arguments)
    assert "Before and after" in stdout and "pruned, protected" in stdout
    pruning = json.loads((output_directory / "report.json").read_text())["pruning"]
    assert pruning["distillation"]["step_count"] == 2
    layers = export_directory.load_model(output_directory)[0].bert.encoder.parameters()
    stored_count = sum(weight.numel() for weight in layers if weight.ndim == 2)
    assert stored_count == round(8192 * (1 - pruning["sparsity"]))
    assert run("explain", output_directory)[0] == 0


@pytest.mark.slow
def test_optimize_output_runs_checks_in_transformers_pipeline(run, tmp_path, reviews):
    _, output_directory = prune_bert(run, tmp_path, reviews)
    classify = transformers.pipeline(
        "text-classification", tilewright.load(output_directory), tokenizer=str(output_directory)
    )
    tilewright.faults()
    actual = classify("a very good film")
    assert tilewright.faults().checks > 0
    (expected,) = transformers.pipeline("text-classification", str(output_directory))(
        "a very good film"
    )
    assert actual == [expected | {"score": pytest.approx(expected["score"], abs=1e-5)}]


@pytest.mark.slow
def test_optimize_graph_output_repairs_faults_at_any_shape_and_names_layers(run, tmp_path):
    status, stdout, _ = run("optimize", ENCODER, "--protect", "--json", "-o", tmp_path / "out")
    assert status == 0 and len(json.loads(stdout)["gemms"]) == 13
    model, (tokens, mask) = build()
    loaded = tilewright.load(tmp_path / "out")
    with torch.no_grad():
        for inputs in [(tokens[:1, :5], mask[:1, :5]), (tokens, mask)]:
            with tilewright.inject(bit=30, count=1, seed=0):
                assert_close(loaded(*inputs), model(*inputs))
            (event,) = tilewright.faults().events
            assert set(event.layer.split(" + ")) <= dict(model.named_modules()).keys() - {""}


def test_optimize_rejects_uncapturable_model_before_pruning(run, tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) if x.sum() > 0 else x\n"
        "def build(): return Model(4, 4), torch.ones(2, 4)\n"
    )
    save_file({"x": torch.ones(16, 4)}, tmp_path / "x.safetensors")
    monkeypatch.delattr(tilewright.api, "prune")
    pruning = ["--sparsity", 0.5, "--calibration", tmp_path / "x.safetensors"]
    status, _, stderr = run(
        "optimize", f"{tmp_path}/model.py:build", *pruning, "-o", tmp_path / "o"
    )
    (line,) = stderr.splitlines()
    assert status == 1 and "model.py:4" in line and not (tmp_path / "o").exists()


def test_optimize_rejects_output_directory_that_contains_input_model(run, tmp_path):
    output_directory = tmp_path / "out"
    assert run("optimize", tiny_models.save_bert(tmp_path / "bert"), "-o", output_directory)[0] == 0
    assert (
        "contains the input model" in run("optimize", output_directory, "-o", output_directory)[2]
    )


def test_explain_needs_only_a_config_and_compares_gpus_and_phases(run, tmp_path):
    sizes = {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    reports = {}
    for phase in ("decode", "prefill", "train"):
        command = ["explain", tmp_path, "--gpu", "l4", "--gpu", "h100", "--batch", 4, "--seq", 256]
        status, stdout, stderr = run(*command, "--phase", phase, "--json")
        assert (status, stderr) == (0, "")
        reports[phase] = json.loads(stdout)
        l4, h100 = reports[phase]["predictions"]
        assert reports[phase]["latency_us"] == l4["latency_us"] > h100["latency_us"]
    (attention,) = reports["decode"]["attention"]
    assert (attention["queries"], attention["keys"], attention["dtype"]) == (1, 256, "bf16")
    decode, prefill, train = (report["latency_us"] for report in reports.values())
    assert decode < prefill < train / 2


def test_explain_writes_html_and_rejects_existing_file(run, tmp_path):
    html_file = tmp_path / "report.html"
    assert "2 attention, 13 GEMMs" in run("explain", ENCODER, "--html", html_file)[1]
    assert "Roofline" in html_file.read_text()
    assert "already exists" in run("explain", ENCODER, "--html", html_file)[2]


@pytest.mark.slow
def test_bench_times_every_case_on_calibration_examples(run, tmp_path, reviews):
    source, pruning = tiny_models.save_bert(tmp_path / "bert"), ["--sparsity", 0.5]
    command = ["bench", source, *pruning, "--calibration", reviews, "--rounds", 2, "--json"]
    status, stdout, _ = run(*command)
    results = json.loads(stdout)["measured"]
    assert status == 0 and all(result["agrees"] for result in results)
    assert [bool(result["checks"]) for result in results[-4:]] == [False, True, False, True]
    assert "pruned" in results[-1]["name"] and results[1]["name"].startswith("torch.compile")


@pytest.mark.slow
def test_optimize_times_export_on_benchmark_devices(run, tmp_path, monkeypatch):
    monkeypatch.setattr(optimize, "_BENCHMARK_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(
        bench,
        "create_baseline_cases",
        lambda model: [bench.BenchmarkCase("eager", model, lambda m: m)],
    )
    source = tiny_models.save_bert(tmp_path / "bert")
    status, stdout, _ = run("optimize", source, "--protect", "--json", "-o", tmp_path / "out")
    eager, *_, compiled = json.loads(stdout)["measured"]
    assert status == 0 and compiled["agrees"] and compiled["checks"] > eager["checks"] == 0


def test_optimize_stores_scheme_and_protect_does_not_weaken_it(run, tmp_path):
    source, first, second = tiny_models.save_bert(tmp_path / "bert"), tmp_path / "a", tmp_path / "b"
    assert run("optimize", source, "--scheme", "full", "-o", first)[0] == 0
    assert run("optimize", first, "--protect", "-o", second)[0] == 0
    assert export_directory.load_model(second)[1].protect == "full"


def test_optimize_preserves_protect_of_export_and_rejects_corrupt_export(run, tmp_path):
    source, first, second = tiny_models.save_bert(tmp_path / "bert"), tmp_path / "a", tmp_path / "b"
    assert run("optimize", source, "--protect", "-o", first)[0] == 0
    assert run("optimize", first, "-o", second)[0] == 0
    assert export_directory.load_model(second)[1].protect
    weights = bytearray((first / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (first / "model.safetensors").write_bytes(weights)
    status, _, stderr = run("optimize", first, "-o", tmp_path / "c")
    assert status == 1 and "model.safetensors is damaged" in stderr


def test_optimize_accepts_exported_graph_and_preserves_its_signature(run, tmp_path):
    model, (tokens, mask) = build()
    first, second = tmp_path / "a", tmp_path / "b"
    model.layers[0].down.weight.data[:, 128:] = 0
    report = tilewright.export(model, (tokens[:1], mask[:1]), path=first, protect=True).to_dict()
    status, stdout, stderr = run("optimize", first, "--json", "-o", second)
    assert (status, stderr) == (0, "")
    for key in ("module", "kept_m", "kept_n", "kept_k", "protected"):
        assert [g[key] for g in json.loads(stdout)["gemms"]] == [g[key] for g in report["gemms"]]
    assert_close(export_directory.load_model(second)[0](tokens, mask), model(tokens, mask))
    assert "has its own example" in run("explain", first, "--batch", 2)[2]


@pytest.fixture
def restore_precision():
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    saved_precisions = [backend.fp32_precision for backend in backends]
    yield
    torch.set_float32_matmul_precision("highest")
    for backend, precision in zip(backends, saved_precisions, strict=True):
        backend.fp32_precision = precision


@pytest.mark.usefixtures("restore_precision")
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_explain_scans_weights_for_zeros_unless_given_config_path(run, tmp_path, phase):
    config = transformers.GPT2Config(n_embd=32, n_head=2, n_layer=1, vocab_size=64)
    model = transformers.GPT2LMHeadModel(config)
    model.transformer.h[0].mlp.c_proj.weight.data[32:] = 0
    model.save_pretrained(tmp_path)
    # No machine could run this call, or hold its cache.
    options = ["--phase", phase, "--batch", 1 << 20, "--seq", 1024, "--dtype", "tf32", "--json"]
    for name, neurons in [(tmp_path, 32), (tmp_path / "config.json", 128)]:
        status, stdout, stderr = run("explain", name, *options)
        assert (status, stderr) == (0, "")
        up = json.loads(stdout)["gemms"][2]
        assert (up["kept_n"], up["dtype"]) == (neurons, "tf32")


def test_explain_warns_if_weights_are_too_large_to_scan(run, tmp_path, monkeypatch):
    monkeypatch.setattr(request, "_MAX_SCANNED_WEIGHT_BYTES", 100)
    status, _, stderr = run("explain", tiny_models.save_bert(tmp_path))
    assert status == 0 and "the prediction ignores their zeros" in stderr


def test_explain_rejects_config_that_references_hub_code(run, tmp_path):
    config = {"model_type": "bert", "attn_implementation": "someone/kernel"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, _, stderr = run("explain", tmp_path)
    assert status == 1 and "attn_implementation" in stderr
