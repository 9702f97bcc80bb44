"""Weighted logistic regression on a few columns."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def fit(rows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """[F] coefficients for [n, F] rows, under a unit L2 penalty: Newton's steps, halved until they help."""
    rows, targets, weights = rows.double(), targets.double(), weights.double()
    penalty = torch.eye(rows.shape[1], device=rows.device)

    def cost(at: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(rows @ at, targets, weights, reduction="sum") + at @ at / 2

    coefficients = rows.new_zeros(rows.shape[1])
    for _ in range(50):
        probabilities = (rows @ coefficients).sigmoid()
        hessian = (rows.T * (weights * probabilities * (1 - probabilities))) @ rows + penalty
        step = torch.linalg.solve(hessian, rows.T @ (weights * (probabilities - targets)) + coefficients)
        if step.abs().max() < 1e-4:
            break
        before = cost(coefficients)
        while cost(coefficients - step) > before:
            step /= 2
        coefficients -= step
    return coefficients.float()
