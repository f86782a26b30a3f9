import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import mse_loss

from tests import models
from tests.pruning.cases import Block, create_token_batches, create_vector_batches
from tilewright.errors import OptionError
from tilewright.pruning.lasso import GroupLasso
from tilewright.pruning.moments import solve_masked_least_squares
from tilewright.pruning.patterns import Region
from tilewright.pruning.prune import prune

pytestmark = pytest.mark.filterwarnings("ignore::tilewright.errors.PruningWarning")


def is_block_sparse(matrix, height, width):
    """A `height` or `width` of None means the whole axis."""
    height, width = height or matrix.shape[0], width or matrix.shape[1]
    zeros = (matrix == 0).unflatten(1, (-1, width)).unflatten(0, (-1, height)).float().mean((1, 3))
    return set(zeros.unique().tolist()) <= {0, 1}


@pytest.mark.parametrize(
    ("pattern", "block", "coarser"),
    [
        ("row", (1, None), (2, None)),
        ("column", (None, 1), (None, 2)),
        ("tile", (16, 16), (32, 32)),
        ("irregular", (1, 1), (1, 2)),
    ],
)
def test_prune_zeroes_blocks_of_pattern_shape(pattern, block, coarser):
    result = prune(Block(), create_vector_batches(), sparsity=0.75, pattern=pattern)
    assert 0.75 <= result.summary.sparsity < 0.77
    matrices = result.model.up.weight, result.model.down.weight
    assert all(is_block_sparse(matrix, *block) for matrix in matrices)
    assert not all(is_block_sparse(matrix, *coarser) for matrix in matrices)


def test_attention_aware_lasso_prunes_value_rows_and_other_tiles_of_fused_weight():
    model = models.build_decoder(kind="gpt2", layers=1)
    lasso = GroupLasso(model, models.create_tokens(5), pattern="attention-aware")
    lasso.prune(0.5, torch.optim.SGD(model.parameters()))
    block = model.transformer.h[0]
    queries_and_keys, values = block.attn.c_attn.weight.T.split([128, 64])
    assert is_block_sparse(values, 1, 64)
    assert not is_block_sparse(values, 16, 16)
    for matrix in (queries_and_keys, block.attn.c_proj.weight, block.mlp.c_fc.weight):
        assert is_block_sparse(matrix, 16, 16)
        assert (matrix == 0).float().mean() == 0.5


def test_prune_has_lower_error_with_finer_pattern():
    model, batches = models.build_decoder(layers=1), create_token_batches()
    expected = model(**batches[4]).logits
    irregular, tile = (
        (prune(model, batches, sparsity=0.5, pattern=pattern).model(**batches[4]).logits - expected)
        for pattern in ("irregular", "attention-aware")
    )
    assert irregular.norm() < 0.7 * tile.norm()


def test_solve_masked_least_squares_is_near_optimal():
    x = torch.randn(200, 12) @ (torch.eye(12) + 0.3 * torch.randn(12, 12))
    weight, keep_mask = torch.randn(12, 5), torch.rand(12, 5) < 0.6
    covariance, masked_weight = x.T @ x, weight * keep_mask
    cross_moment = covariance @ (weight - masked_weight)
    result = masked_weight + solve_masked_least_squares(covariance, cross_moment, keep_mask, 0.1)
    assert not result[~keep_mask].any()
    for column, rows in enumerate(keep_mask.T):
        expected = x @ weight[:, column]
        optimal_error = (x[:, rows] @ x[:, rows].pinverse() @ expected - expected).square().sum()
        errors = (
            x @ (candidate[:, column] - weight[:, column])
            for candidate in (result, weight * keep_mask)
        )
        fitted, masked = (error.square().sum() for error in errors)
        assert fitted < masked
        assert fitted < 1.2 * optimal_error


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.tuples(*[st.integers(1, 9)] * 4), st.integers(0, 1))
def test_region_blocks_partition_matrix_of_any_shape(sizes, axis):
    outputs, inputs, *block = sizes
    region = Region("w", axis, torch.arange(outputs), tuple(block))
    values = torch.rand(outputs, inputs).movedim(0, axis)
    block_mask = torch.rand(region.sum_blocks(values).shape) < 0.5
    mask = torch.zeros_like(values, dtype=torch.bool)
    region.write_mask(mask, block_mask)
    torch.testing.assert_close(region.sum_blocks(values)[block_mask].sum(), values[mask].sum())


def train_model(model, optimizer, steps, lasso=None):
    """Train on a function of the first 16 inputs and outputs, which needs few tiles."""
    for step in range(1, steps + 1):
        x = torch.randn(64, 32)
        target = x + torch.cat([x[:, :16].relu(), torch.zeros(64, 16)], 1)
        loss = mse_loss(model(x), target)
        (loss + lasso.penalty() if lasso else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        if lasso and step % 50 == 0:
            lasso.reweight()
    return loss.item()


@pytest.mark.parametrize(("strength", "expect_zero_tiles"), [(0, False), (2e-3, True)])
def test_lasso_penalty_drives_tiles_to_zero(strength, expect_zero_tiles):
    model = Block()
    lasso = GroupLasso(model, torch.randn(4, 32), strength=strength)
    assert train_model(model, torch.optim.Adam(model.parameters(), 5e-3), 400, lasso) < 0.02
    norms = torch.cat([norms.flatten() for norms in lasso.compute_norms()])
    assert ((norms < 0.01 * norms.max()).float().mean() >= 0.5) == expect_zero_tiles


def test_lasso_prune_holds_tiles_at_zero_under_momentum_and_updates_others():
    model = Block()
    lasso = GroupLasso(model, torch.randn(4, 32))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    train_model(model, optimizer, 5, lasso)
    lasso.prune(0.5, optimizer)
    before = model.up.weight.clone()
    train_model(model, optimizer, 5, lasso)
    assert (before == 0).float().mean() == 0.5
    assert torch.equal(model.up.weight == before, before == 0)
    assert model.up.weight.isfinite().all()


def test_prune_rejects_unknown_pattern():
    with pytest.raises(OptionError, match="the patterns are"):
        prune(Block(), create_vector_batches(), sparsity=0.5, pattern="diagonal")
