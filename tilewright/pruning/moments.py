"""Second moments accumulated over batches, and the damping that makes them invertible."""

import torch
from torch import Tensor

from tilewright.errors import CalibrationError

_BLOCK_SIZE = 512
_MAX_ATTEMPTS = 24
_CONJUGATE_GRADIENT_STEPS = 16


class GramAccumulator:
    """The sum of `x.T @ x`. Only the blocks on and above the diagonal are computed."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._upper = torch.zeros(width, width, device=device)

    def add(self, x: Tensor) -> None:
        columns = x.T.contiguous()
        for start in range(0, len(columns), _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            self._upper[block, start:].addmm_(columns[block], columns[start:].T)

    def get_last_column(self) -> Tensor:
        return self._upper[:, -1]

    def to_matrix(self) -> Tensor:
        """Mirror the upper triangle in place. The result aliases the accumulator."""
        for start in range(0, len(self._upper), _BLOCK_SIZE):
            block, stop = slice(start, start + _BLOCK_SIZE), start + _BLOCK_SIZE
            diagonal_block = self._upper[block, block]
            diagonal_block.copy_(diagonal_block.triu() + diagonal_block.triu(1).T)
            self._upper[stop:, block] = self._upper[block, stop:].T
        return self._upper


def compute_covariance(gram: Tensor, centered: bool) -> Tensor:
    """Drop the constant last feature of `gram`. With `centered`, subtract the mean.

    Center only where a bias can absorb the mean.
    """
    sums, total = gram[:-1, -1], gram[-1, -1].clamp(min=1e-30)
    return gram[:-1, :-1].addr(sums, sums / total, alpha=-1) if centered else gram[:-1, :-1]


def compute_damping(covariance: Tensor, ridge: float) -> Tensor:
    """Return `ridge` times a typical variance, plus 0.1% of each feature's own variance."""
    variances = covariance.diagonal().clamp(min=0)
    # Average standard deviations, not variances: language models have a few outlier features.
    # Features that an earlier stage has pruned are constant, and are not counted.
    deviation = variances.sqrt().sum() / variances.count_nonzero().clamp(min=1)
    return ridge * deviation.square() + 1e-3 * variances + 1e-20


def compute_cholesky(covariance: Tensor, ridge: float) -> Tensor:
    """Return the damped Cholesky factor. Damping grows if rounding makes the matrix indefinite."""
    diagonal = compute_damping(covariance, ridge)
    for _ in range(_MAX_ATTEMPTS):
        damped = covariance.diagonal_scatter(covariance.diagonal() + diagonal)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return lower
        diagonal = diagonal * 10
    raise CalibrationError(
        "Cholesky factorization failed: the calibration activations are too large or collinear"
    )


def solve_masked_least_squares(
    covariance: Tensor, cross_moment: Tensor, keep_mask: Tensor, ridge: float
) -> Tensor:
    """Return the ridge regression's `[k, n]` coefficients that are zero outside `keep_mask`.

    Each column is a separate problem. Preconditioned conjugate gradients solves them in parallel.
    """
    lower = compute_cholesky(covariance, ridge)
    covariance = lower @ lower.T  # It is damped until it is positive definite.
    preconditioner = 1 / covariance.diagonal()[:, None]
    tiny = torch.finfo(covariance.dtype).tiny
    result, residual = torch.zeros_like(cross_moment), cross_moment * keep_mask
    direction = residual * preconditioner
    residual_norm = (residual * direction).sum(0)
    for _ in range(_CONJUGATE_GRADIENT_STEPS):
        matvec = covariance @ direction * keep_mask
        curvature = (direction * matvec).sum(0)
        step_size = torch.where(curvature > tiny, residual_norm / curvature, 0)
        result.addcmul_(direction, step_size)
        residual.addcmul_(matvec, step_size, value=-1)
        preconditioned = residual * preconditioner
        residual_norm, previous_norm = (residual * preconditioned).sum(0), residual_norm
        direction = preconditioned + direction * (residual_norm / previous_norm.clamp(min=tiny))
    return result
