import json

import pytest
import torch
from transformers import BertConfig, LlamaConfig

from tilewright.measure import calibrate


@pytest.fixture
def config(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"], **sizes).save_pretrained(
        tmp_path / "model"
    )
    return tmp_path / "model"


def test_sweep_prints_json_and_writes_plot(run, config, tmp_path):
    pytest.importorskip("matplotlib")
    arguments = ("--phase", "decode", "--cache", 960, "--cache", 60, "--bandwidth", 1)
    arguments += ("--dtype", "bf16")
    status, stdout, _ = run("sweep", config, *arguments, "--json", "--plot", tmp_path / "sweep.svg")
    base, larger = json.loads(stdout)["points"]
    assert (status, base["speedup"], larger["dram_bytes"]) == (0, 1, 0)
    assert larger["speedup"] > 1.3
    assert base["is_pareto_optimal"] and larger["is_pareto_optimal"]
    assert "Pareto-optimal" in (tmp_path / "sweep.svg").read_text()


def test_sweep_pins_weights_that_lru_would_evict(run, config):
    arguments = ("--phase", "decode", "--dtype", "bf16", "--cache", 120, "--bandwidth", 1, "--json")
    (lru,), (pinned,) = (
        json.loads(run("sweep", config, *arguments, *flag)[1])["points"] for flag in ([], ["--pin"])
    )
    assert (lru["pinned_mb"], pinned["pinned_mb"]) == (0, 120)
    assert lru["dram_bytes"] - pinned["dram_bytes"] == pytest.approx(120 * 2**20, rel=0.05)


def test_sweep_reports_model_that_exceeds_dram(run, config):
    _, stdout, _ = run("sweep", config, "--gpu", "p4", "--batch", 512, "--seq", 1024)
    assert stdout.splitlines()[1].split()[:2] == ["2", "1x"]
    assert "does not fit" in stdout


def test_sweep_labels_requested_layout_that_exceeds_dram(run, config):
    arguments = ("--gpu", "p4", "--batch", 512, "--seq", 1024, "--cache", 2, "--bandwidth", 1)
    arguments += ("--tensor-parallel", 1, "--pipeline-parallel", 1)
    assert "as if DRAM were larger" in run("sweep", config, *arguments)[1]


def test_explain_labels_prefill_that_exceeds_dram_of_decode_layout(run, config):
    arguments = ("--gpu", "p4", "--gpu", "b200", "--phase", "decode", "--batch", 256, "--seq", 1024)
    _, stdout, _ = run("explain", config, *arguments)
    p4, b200 = stdout.partition("time to first token")[2].splitlines()[1:3]
    assert "as if DRAM were larger" in p4 and "DRAM" not in b200


def test_scale_needs_fewer_of_a_faster_gpu(run, config):
    arguments = ("--gpu", "a100", "--gpu", "h100", "--gpu", "p4", "--global-batch", 16)
    _, stdout, _ = run("scale", config, *arguments, "--count", 8, "--dtype", "bf16", "--seq", 2048)
    _, a100, h100, p4, note = stdout.splitlines()
    assert "several GPUs" in note
    assert (a100.split()[:3], int(h100.split()[1]) < 8) == (["a100", "8", "2"], True)
    assert p4.endswith("slower at any count")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep --cache -3", "cache size of -3"),
        ("sweep --bandwidth nan", "bandwidth of nan"),
        ("sweep --plot sweep.doc", "must end in"),
        ("sweep --plot old.png", "already exists"),
        ("explain --kv-cache dynamic", "needs --phase decode"),
        ("explain --eager --protect", "cannot have --protect"),
        ("explain --scheme all", "protect='all' is not"),
        ("explain --padding 1", "--padding 1 is not"),
        ("explain --optimizer sgd", "needs --phase train"),
        ("explain --dtype fp8 --phase train", "is for inference"),
        ("scale --gpu h100 --global-batch 4", "8 GPUs cannot share"),
    ],
)
def test_prediction_commands_report_invalid_input_in_one_line(
    run, config, monkeypatch, arguments, message
):
    monkeypatch.chdir(config)
    (config / "old.png").write_text("mine")
    status, stdout, stderr = run(*arguments.split(), config)
    assert (status, stdout, stderr.count("\n")) == (1, "", 1) and message in stderr
    assert (config / "old.png").read_text() == "mine"


def test_calibrate_reports_each_family(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no GPU" in run("calibrate")[2]
    results = [
        calibrate.FamilyResult("gemm", 0.3, 0.05),
        calibrate.FamilyResult("memory", 0.02, 0.03),
    ]
    monkeypatch.setattr(calibrate, "calibrate_current_gpu", lambda progress: ("gpu.toml", results))
    assert [line.split()[-1] for line in run("calibrate")[1].splitlines()[1:3]] == [
        "new",
        "shipped",
    ]
    assert json.loads(run("calibrate", "--json")[1])["families"][0]["kept"]


def test_explain_reports_serving_figures(run, config):
    def predict(*arguments):
        stdout = run("explain", config, "--batch", 16, "--seq", 2048, "--json", *arguments)[1]
        return json.loads(stdout)["predictions"][0]

    static = predict("--phase", "decode", "--dtype", "bf16")
    assert static["tokens_per_second"] == pytest.approx(16e6 / static["call_us"])
    prefill = predict("--dtype", "bf16")
    assert static["time_to_first_token_us"] == prefill["host_us"] + prefill["latency_us"]
    dynamic = predict("--phase", "decode", "--dtype", "bf16", "--kv-cache", "dynamic")
    cache_bytes = 2 * 16 * 2047 * 2048 * 2
    assert dynamic["memory_bytes"] - static["memory_bytes"] == cache_bytes


def test_explain_labels_unvalidated_figures(run, config):
    _, stdout, _ = run(
        "explain", config, "--dtype", "fp8", "--tensor-parallel", 2, "--pipeline-parallel", 2
    )
    assert stdout.count("4 x h100 (tensor 2, pipeline 2)  torch.compile") == 1
    assert "4 x h100" in stdout and " MiB" in stdout and " MB" not in stdout
    assert stdout.count("no published timing checks the figures for fp8, several GPUs") >= 3


def test_explain_compares_runtimes(run, config):
    def predict(*arguments):
        report = json.loads(run("explain", config, "--dtype", "bf16", "--json", *arguments)[1])
        return report["latency_us"], {r["runtime"]: r for r in report["predictions"][0]["runtimes"]}

    latency_us, runtimes = predict()
    assert list(runtimes) == ["torch.compile", "tilewright", "tilewright, protected"]
    assert latency_us == runtimes["tilewright"]["latency_us"]
    assert predict("--protect") == (runtimes["tilewright, protected"]["latency_us"], runtimes)
    assert predict("--scheme", "full")[0] > runtimes["tilewright, protected"]["latency_us"]
    eager_us, with_eager = predict("--eager")
    eager = with_eager.pop("eager")
    assert with_eager == runtimes and eager_us == eager["latency_us"] > latency_us
    assert eager["launch_count"] > 2 * runtimes["torch.compile"]["launch_count"]


def test_explain_predicts_padding_without_weights(run, tmp_path):
    BertConfig(
        num_hidden_layers=2, architectures=["BertForSequenceClassification"]
    ).save_pretrained(tmp_path)
    arguments = ("explain", tmp_path, "--dtype", "fp16", "--batch", 64, "--json")
    full, padded = (json.loads(run(*arguments, *flags)[1]) for flags in ([], ["--padding", 0.5]))
    assert full["padding"] is None
    assert padded["padding"]["token_count"] == pytest.approx(64 * 64, abs=2)
    (baseline, compiled, _), (padded_baseline, padded_compiled, _) = (
        report["predictions"][0]["runtimes"] for report in (full, padded)
    )
    assert (
        padded_baseline == baseline and padded_compiled["latency_us"] < 0.8 * compiled["latency_us"]
    )
