"""A model and the way that it is served or trained: what `explain`, `sweep` and `scale` predict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tilewright.cli.request import ModelRequest
from tilewright.errors import OptionError
from tilewright.spec.gpu import GPU
from tilewright.spec.options import Options
from tilewright.spec.plan import Deployment, Plan
from tilewright.spec.protection import Protection
from tilewright.spec.workload import Workload

if TYPE_CHECKING:
    from tilewright.frontend.capture import CapturedGraph
    from tilewright.inputs.models import ModelWithInputs


@dataclass(frozen=True)
class Scenario:
    request: ModelRequest
    quantization: Any = None
    protect: Protection = False
    eager: bool = False
    padding: float | None = None
    kv_cache: str | None = None
    optimizer: Any = None
    tensor_parallel: int | None = None
    pipeline_parallel: int | None = None

    @classmethod
    def parse(
        cls,
        model: str,
        *,
        task: str | None,
        dtype: str | None,
        seq: int | None,
        phase: str,
        batch: int | None = None,
        outputs: Sequence[str] | None = None,
        **settings: Any,
    ) -> "Scenario":
        """Reject the options that contradict each other, without importing torch."""
        quantization = str(dtype) if dtype in ("fp8", "int8") else None
        dtype = "bf16" if quantization else dtype
        request = ModelRequest.parse(
            model, task=task, dtype=dtype, batch=batch, seq=seq, phase=phase, outputs=outputs
        )
        scenario = cls(request, quantization, **settings)
        if scenario.kv_cache and phase != "decode":
            raise OptionError("--kv-cache needs --phase decode")
        if scenario.padding is not None:
            if not 0 <= scenario.padding < 1:
                raise OptionError(f"--padding {scenario.padding:g} is not in the range [0, 1)")
            if request.source.kind != "huggingface":
                raise OptionError(
                    f"--padding is for Hugging Face models; {model} has its own example"
                )
        if scenario.eager and scenario.protect:
            raise OptionError(
                "--eager predicts PyTorch alone, so it cannot have --protect or --scheme"
            )
        if scenario.optimizer and phase != "train":
            raise OptionError("--optimizer needs --phase train")
        if quantization and phase == "train":
            raise OptionError(f"--dtype {quantization} is for inference, not --phase train")
        if phase == "decode":
            return replace(scenario, kv_cache=str(scenario.kv_cache or "static"))
        return scenario

    def with_request(self, **changes: Any) -> "Scenario":
        return replace(self, request=replace(self.request, **changes))

    def create_plan(self, gpu: GPU | None, *, compare: bool = False) -> Plan:
        """The plan for one call, with the other runtimes as its alternatives if `compare`."""
        from tilewright import pipeline
        from tilewright.planning.baseline import describe_baseline

        loaded = self.request.load_for_prediction()
        captured = self._capture_model(loaded)

        def plan_tilewright(protect: Any) -> Plan:
            return pipeline.plan_captured(captured, Options.parse({"protect": protect, "gpu": gpu}))

        def describe_pytorch(eager: bool) -> Workload:
            graph, weight_count = captured.module.graph, len(captured.weights)
            return describe_baseline(graph, weight_count, captured.gradient_inputs, eager=eager)

        protect = not self.eager and self.request.resolve_protection(self.protect)
        plan = plan_tilewright(protect)
        workloads = [describe_pytorch(eager=True)] if self.eager else []
        workloads.append(plan.workload)
        if compare:
            workloads.append(describe_pytorch(eager=False))
            if not self.quantization:
                workloads.append(plan_tilewright(not protect).workload)
        workload, *alternatives = map(self._apply_deployment, workloads)
        token_count = _count_tokens(loaded)
        if token_count and self.padding and self.request.phase != "decode":
            token_count = round(token_count * (1 - self.padding))
        is_prompt = self.request.phase == "prefill" and _can_generate(loaded)
        deployment = Deployment(
            self.tensor_parallel,
            self.pipeline_parallel,
            token_count=token_count,
            prefill=workload if is_prompt else None,
            kv_cache=self.kv_cache,
        )
        return replace(
            plan, workload=workload, deployment=deployment, alternatives=tuple(alternatives)
        )

    def create_report_plan(self, gpu: GPU | None) -> Plan:
        """With alternatives, and in the decode phase with the prefill of `seq` tokens."""
        plan = self.create_plan(gpu, compare=True)
        if self.request.phase != "decode":
            return plan
        prefill = self.with_request(phase="prefill").create_plan(gpu).workload
        return replace(plan, deployment=replace(plan.deployment, prefill=prefill))

    def _capture_model(self, loaded: "ModelWithInputs") -> "CapturedGraph":
        from tilewright.frontend.capture import capture_graph
        from tilewright.frontend.compiled_module import select_outputs
        from tilewright.planning.baseline import FusedDropout
        from tilewright.planning.masks import with_padding

        train = self.request.phase == "train"
        model = select_outputs(loaded.model, self.request.outputs)
        with FusedDropout():
            captured = capture_graph(model, loaded.args, loaded.kwargs, train=train)
        if not self.padding:
            return captured
        if (mask := _get_features(loaded).get("attention_mask")) is None:
            raise OptionError(f"--padding needs an attention_mask, which {captured.call} lacks")
        config = getattr(loaded.model, "config", None)
        inputs = with_padding(
            captured.inputs,
            mask,
            self.padding,
            token_ids=_get_features(loaded).get("input_ids"),
            pad_token_id=getattr(config, "pad_token_id", None) or 0,
            pads_left=_can_generate(loaded) and not getattr(config, "is_encoder_decoder", False),
        )
        return replace(captured, inputs=inputs)

    def _apply_deployment(self, workload: Workload) -> Workload:
        from tilewright import cost

        if self.kv_cache == "static":
            workload = cost.with_static_cache(workload)
        if self.quantization:
            workload = cost.with_quantization(workload, self.quantization)
        if self.request.phase == "train":
            workload = cost.with_optimizer(workload, self.optimizer or "adamw-fused")
        return workload


def _can_generate(loaded: "ModelWithInputs") -> bool:
    return hasattr(loaded.model, "can_generate") and loaded.model.can_generate()  # type: ignore[operator]


def _get_features(loaded: "ModelWithInputs") -> Mapping[str, Any]:
    """The named inputs. A sentence-transformers model takes them as one argument."""
    return next((arg for arg in loaded.args if isinstance(arg, Mapping)), loaded.kwargs)


def _count_tokens(loaded: "ModelWithInputs") -> int | None:
    features = _get_features(loaded)
    tokens = features.get("input_ids", features.get("decoder_input_ids"))
    return None if tokens is None else tokens.numel()
