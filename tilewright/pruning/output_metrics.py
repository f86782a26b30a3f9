"""For each kind of model output: a sensitivity probe, a distillation loss and an agreement."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div, normalize

from tilewright.compat import tree_leaves
from tilewright.errors import PruningError
from tilewright.pruning.batches import ModelCall
from tilewright.pruning.token_masks import get_token_mask, select_token_rows
from tilewright.spec.outputs import OutputName, get_named_outputs
from tilewright.spec.pruning import Agreement

OutputPairs = Iterable[tuple[ModelCall, Sequence[Tensor], Sequence[Tensor]]]
"""For each held-out batch: the call, and the selected dense and pruned outputs."""

_EMBEDDING_FIELDS = ("sentence_embedding", "last_hidden_state")
_SPAN_FIELDS = ("start_logits", "end_logits")
_DEFAULT_FIELDS = (_SPAN_FIELDS, ("logits",), *((name,) for name in _EMBEDDING_FIELDS))
_MAX_CLASSES = 31
_MAX_RANKED_SCORES = 2048
_NEIGHBOR_COUNT = 10
_LOSS_CHUNK_TOKENS = 128
_TARGET_TOKEN_COUNT = 256


def _draw_signs(reference: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty(reference.shape).bernoulli_(generator=generator).to(reference.device) * 2 - 1


def _compute_relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the squared error, relative to the squared norm of `expected`."""
    return (actual - expected).square().sum() / expected.square().sum().clamp(min=1e-20)


def _create_agreement(measure: str, pruned: float, example_count: int) -> Agreement:
    return Agreement(measure, 1.0, pruned, 1 - pruned, example_count)


def _find_float_tensors(output: Any) -> list[Tensor]:
    leaves = (t for t in tree_leaves(output) if isinstance(t, Tensor))
    return [t for t in leaves if t.is_floating_point() and t.ndim]


@dataclass(frozen=True)
class OutputMetric:
    """`names` selects the output fields; if empty, the first floating-point tensor is used."""

    names: tuple[OutputName, ...]

    @property
    def submetrics(self) -> tuple["OutputMetric", ...]:
        """The metrics that are evaluated separately."""
        return (self,)

    @property
    def is_per_token(self) -> bool:
        """Whether gate gradients are squared per token, rather than summed per example first."""
        return False

    def select_outputs(self, output: Any) -> list[Tensor]:
        if not self.names:
            return _find_float_tensors(output)[:1]
        # If a field has a tensor for each layer, use the last: it depends on all the others.
        return [
            t
            for name in self.names
            for t in _find_float_tensors(get_named_outputs(output)[name])[-1:]
        ]

    def compute_probe(
        self, call: ModelCall, outputs: Sequence[Tensor], generator: torch.Generator
    ) -> Tensor:
        """Return a random projection of `outputs`, whose squared change estimates saliency."""
        raise NotImplementedError

    def create_target(self, call: ModelCall, outputs: Sequence[Tensor]) -> Any:
        """Return the tensors that `compute_loss` needs of the dense model's `outputs`."""
        return select_token_rows(call, outputs[0]).clone()

    def compute_loss(self, call: ModelCall, outputs: Sequence[Tensor], target: Any) -> Tensor:
        """Return the distillation loss, which is zero for the dense model's `outputs`."""
        return _compute_relative_error(select_token_rows(call, outputs[0]), target)

    def compute_agreement(self, pairs: OutputPairs) -> Agreement:
        raise NotImplementedError


class ClassificationMetric(OutputMetric):
    """Logits over classes, for each example or each token."""

    measure: ClassVar[str] = "same label"

    def get_logits(self, call: ModelCall, outputs: Sequence[Tensor]) -> Tensor:
        """Return one row of logits for each prediction."""
        return select_token_rows(call, outputs[0])

    def compute_probe(
        self, call: ModelCall, outputs: Sequence[Tensor], generator: torch.Generator
    ) -> Tensor:
        # Use the margin between the top class and the likely alternatives. The softmax Hessian
        # would ignore confident examples, and on training data every example is confident.
        logits = self.get_logits(call, outputs)
        top_label = logits.detach().argmax(-1, keepdim=True)
        alternatives = logits.detach().scatter(-1, top_label, -torch.inf).softmax(-1)
        direction = alternatives.sqrt() * _draw_signs(alternatives, generator)
        direction.scatter_(-1, top_label, -direction.sum(-1, keepdim=True))
        return (logits * direction).sum()

    def compute_agreement(self, pairs: OutputPairs) -> Agreement:
        match_count = prediction_count = example_count = 0
        for call, dense, pruned in pairs:
            dense_labels = self.get_logits(call, dense).argmax(-1)
            pruned_labels = self.get_logits(call, pruned).argmax(-1)
            match_count += int((dense_labels == pruned_labels).sum())
            prediction_count += len(dense_labels)
            example_count += call.example_count
        return _create_agreement(self.measure, match_count / prediction_count, example_count)


class SpanMetric(ClassificationMetric):
    """Logits over positions, for the start and the end of a span in question answering."""

    measure = "same start or end"

    def get_logits(self, call: ModelCall, outputs: Sequence[Tensor]) -> Tensor:
        padding = ~get_token_mask(call, outputs[0])
        return torch.cat([logits.float().masked_fill(padding, -1e9) for logits in outputs])

    def create_target(self, call: ModelCall, outputs: Sequence[Tensor]) -> Any:
        return self.get_logits(call, outputs).softmax(-1)

    def compute_loss(self, call: ModelCall, outputs: Sequence[Tensor], target: Any) -> Tensor:
        return kl_div(self.get_logits(call, outputs).log_softmax(-1), target, reduction="batchmean")


@dataclass(frozen=True)
class PerplexityMetric(ClassificationMetric):
    """Logits over a vocabulary. With `predicts_next_token`, targets are the shifted inputs."""

    predicts_next_token: bool

    @property
    def is_per_token(self) -> bool:
        # Each position samples its own target. A sum over a long sequence would reduce many samples
        # to one noisy sample.
        return True

    def compute_probe(
        self, call: ModelCall, outputs: Sequence[Tensor], generator: torch.Generator
    ) -> Tensor:
        logits = self.get_logits(call, outputs)
        cumulative = logits.detach().softmax(-1).cumsum_(-1)
        uniform_samples = torch.rand(len(logits), 1, generator=generator).to(logits.device)
        targets = torch.searchsorted(cumulative, uniform_samples).clamp_(max=logits.shape[-1] - 1)
        return cross_entropy(logits, targets[:, 0], reduction="sum")

    def create_target(self, call: ModelCall, outputs: Sequence[Tensor]) -> Any:
        # Only the likeliest tokens: all logits of 1,024 positions would take 200 MB or more.
        probabilities = self.get_logits(call, outputs).softmax(-1)
        return tuple(probabilities.topk(min(_TARGET_TOKEN_COUNT, probabilities.shape[-1])))

    def compute_loss(self, call: ModelCall, outputs: Sequence[Tensor], target: Any) -> Tensor:
        """Return the KL divergence, with all tokens outside `target` merged into one class."""
        expected, token_ids = target
        actual = self.get_logits(call, outputs).log_softmax(-1).gather(-1, token_ids)
        expected_rest, actual_rest = (
            (1 - probabilities.sum(-1)).clamp(min=1e-6)
            for probabilities in (expected, actual.exp())
        )
        rest_loss = kl_div(actual_rest.log(), expected_rest, reduction="batchmean")
        return kl_div(actual, expected, reduction="batchmean") + rest_loss

    def _get_next_tokens(self, call: ModelCall, logits: Tensor) -> Tensor | None:
        """Return the targets of `logits[:, :-1]`, or None unless every input token has logits."""
        tokens = call.named_inputs.get("decoder_input_ids", call.named_inputs.get("input_ids"))
        if not self.predicts_next_token or tokens is None or tokens.shape != logits.shape[:2]:
            return None
        return tokens[:, 1:].long() if tokens.shape[1] > 1 else None

    def _compute_losses(self, call: ModelCall, dense: Tensor, logits: Tensor) -> Tensor:
        token_mask, next_tokens = get_token_mask(call, logits), self._get_next_tokens(call, logits)
        if next_tokens is not None:
            token_mask = token_mask[:, :-1] & token_mask[:, 1:]
        losses = []
        # In chunks, because one float32 copy of the logits can be larger than a layer.
        for positions in token_mask.nonzero().split(_LOSS_CHUNK_TOKENS):
            index = positions.unbind(1)
            targets = (
                dense[index].float().softmax(-1) if next_tokens is None else next_tokens[index]
            )
            losses.append(cross_entropy(logits[index].float(), targets, reduction="none"))
        return torch.cat(losses)

    def compute_agreement(self, pairs: OutputPairs) -> Agreement:
        sums = torch.zeros(2, dtype=torch.float64)
        token_count = example_count = 0
        measure = "perplexity"
        for call, (dense,), (pruned,) in pairs:
            losses = torch.stack([self._compute_losses(call, dense, x) for x in (dense, pruned)])
            sums += losses.sum(-1).cpu()
            token_count += losses.shape[-1]
            example_count += call.example_count
            if self._get_next_tokens(call, dense) is None:
                measure = "perplexity on the dense model's predictions"
        dense_perplexity, pruned_perplexity = (sums / token_count).exp().tolist()
        drop = pruned_perplexity / dense_perplexity - 1
        return Agreement(measure, dense_perplexity, pruned_perplexity, drop, example_count)


class RankingMetric(OutputMetric):
    """One scalar for each example, as from a reranker, or for each token."""

    def compute_probe(
        self, call: ModelCall, outputs: Sequence[Tensor], generator: torch.Generator
    ) -> Tensor:
        scores = select_token_rows(call, outputs[0])
        return (scores * _draw_signs(scores, generator)).sum()

    def compute_agreement(self, pairs: OutputPairs) -> Agreement:
        scores, example_count = [], 0
        for call, dense, pruned in pairs:
            rows = [select_token_rows(call, output).flatten() for output in (*dense, *pruned)]
            scores.append(torch.stack(rows))
            example_count += call.example_count
        stacked = torch.cat(scores, 1)[:, :_MAX_RANKED_SCORES]
        dense_signs, pruned_signs = (stacked[:, :, None] - stacked[:, None]).sign()
        is_untied = dense_signs != 0
        concordant_count = int((dense_signs == pruned_signs)[is_untied].sum())
        concordance = concordant_count / max(int(is_untied.sum()), 1)
        return _create_agreement("pairs ranked alike", concordance, example_count)


class EmbeddingMetric(OutputMetric):
    """A vector for each example, or for each token."""

    def _pool_tokens(self, call: ModelCall, vectors: Tensor) -> Tensor:
        if vectors.ndim > 2:
            token_mask = get_token_mask(call, vectors)[..., None]
            vectors = vectors.flatten(2).float().masked_fill(~token_mask, 0).sum(1)
        return normalize(vectors.float(), dim=-1)

    def compute_probe(
        self, call: ModelCall, outputs: Sequence[Tensor], generator: torch.Generator
    ) -> Tensor:
        # Include every token, because the user's pooling is unknown.
        vectors = select_token_rows(call, outputs[0]).flatten(1)
        return (normalize(vectors, dim=-1) * _draw_signs(vectors, generator)).sum()

    def create_target(self, call: ModelCall, outputs: Sequence[Tensor]) -> Any:
        return super().create_target(call, outputs), self._pool_tokens(call, outputs[0])

    def compute_loss(self, call: ModelCall, outputs: Sequence[Tensor], target: Any) -> Tensor:
        vectors, pooled = target
        pooled_loss = _compute_relative_error(self._pool_tokens(call, outputs[0]), pooled)
        return super().compute_loss(call, outputs, vectors) + pooled_loss

    def compute_agreement(self, pairs: OutputPairs) -> Agreement:
        pooled = [
            torch.stack([self._pool_tokens(call, v) for v in (*dense, *pruned)])
            for call, dense, pruned in pairs
        ]
        stacked = torch.cat(pooled, 1)
        example_count = stacked.shape[1]
        neighbor_count = min(_NEIGHBOR_COUNT, example_count // 4)
        if not neighbor_count:
            return _create_agreement("cosine", float(stacked.prod(0).sum(-1).mean()), example_count)
        overlap = compute_neighbor_overlap(stacked[0], stacked[1], neighbor_count)
        return _create_agreement(
            f"nearest {neighbor_count} neighbours kept", overlap, example_count
        )


@dataclass(frozen=True)
class MultiOutputMetric(OutputMetric):
    """Several preserved outputs, with one metric for each entry of `names`."""

    metrics: tuple[OutputMetric, ...]

    @property
    def submetrics(self) -> tuple[OutputMetric, ...]:
        return self.metrics

    @property
    def is_per_token(self) -> bool:
        return all(metric.is_per_token for metric in self.metrics)

    def compute_probe(
        self, call: ModelCall, outputs: Sequence[Tensor], generator: torch.Generator
    ) -> Tensor:
        pairs = zip(self.metrics, outputs, strict=True)
        return torch.stack(
            [metric.compute_probe(call, [output], generator) for metric, output in pairs]
        ).sum()

    def create_target(self, call: ModelCall, outputs: Sequence[Tensor]) -> Any:
        pairs = zip(self.metrics, outputs, strict=True)
        return [metric.create_target(call, [output]) for metric, output in pairs]

    def compute_loss(self, call: ModelCall, outputs: Sequence[Tensor], target: Any) -> Tensor:
        triples = zip(self.metrics, outputs, target, strict=True)
        return torch.stack(
            [metric.compute_loss(call, [output], expected) for metric, output, expected in triples]
        ).sum()


def compute_neighbor_overlap(dense: Tensor, pruned: Tensor, count: int) -> float:
    """Return the fraction of each row's `count` nearest neighbors common to both sets.

    The rows of `dense` and `pruned` are unit vectors.
    """
    dense_indices, pruned_indices = (
        (v @ v.T).fill_diagonal_(-torch.inf).topk(count).indices for v in (dense, pruned)
    )
    return float((dense_indices[:, :, None] == pruned_indices[:, None]).any(-1).double().mean())


def select_output_metric(
    model: nn.Module, output: Any, requested_outputs: Sequence[OutputName] | None = None
) -> OutputMetric:
    """Return the metric for `requested_outputs`, or by default for the model's main output."""
    fields = get_named_outputs(output)
    if requested_outputs is None:
        default_names = next(
            (names for names in _DEFAULT_FIELDS if set(names) <= fields.keys()), ()
        )
        return _select_metric_for_fields(model, output, default_names)
    # Calibration drops the labels, so `loss` is absent. Caches and labels have no gradient.
    get_named_outputs(output, required=[name for name in requested_outputs if name != "loss"])
    names = tuple(name for name in requested_outputs if _find_float_tensors(fields.get(name)))
    if not names:
        raise PruningError(
            f"outputs={requested_outputs!r} has no floating-point tensor to preserve"
        )
    return MultiOutputMetric(
        names, tuple(_select_metric_for_fields(model, output, (name,)) for name in names)
    )


def _select_metric_for_fields(
    model: nn.Module, output: Any, names: tuple[OutputName, ...]
) -> OutputMetric:
    selected = OutputMetric(names).select_outputs(output)
    if not selected:
        raise PruningError("the model returns no floating-point tensor for pruning to preserve")
    first_output, is_logits = selected[0], any("logits" in str(name) for name in names)
    if names and names[0] in _SPAN_FIELDS:
        return SpanMetric(names)
    if first_output.ndim > 3 or (names and names[0] in _EMBEDDING_FIELDS):
        return EmbeddingMetric(names)
    if first_output.ndim == 1 or first_output.shape[-1] == 1:
        return RankingMetric(names)
    embedding_shapes = [
        module.weight.shape for module in model.modules() if isinstance(module, nn.Embedding)
    ]
    output_width = first_output.shape[-1]
    # An unnamed output may be a hidden state whose width equals some embedding's row count.
    is_vocabulary = any(
        row_count == output_width and (is_logits or width != output_width)
        for row_count, width in embedding_shapes
    )
    if first_output.ndim == 3 and output_width > _MAX_CLASSES and is_vocabulary:
        return PerplexityMetric(names, predicts_next_token=getattr(model, "can_generate", bool)())
    return (
        ClassificationMetric(names)
        if is_logits or output_width <= _MAX_CLASSES
        else EmbeddingMetric(names)
    )
