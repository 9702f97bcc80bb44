"""What the shape of a class's scores says about its prevalence, whichever labels were chosen."""

import torch
from torch import Tensor
from torch.nn.functional import softplus


def fit_mixture(counts: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit two Gaussians of one variance to each class's scores, by EM. `t` are the bins' centres.

    Returns, each [C]: the upper one's logit share, the slope of its log odds, and the variance of that share
    as a guess of the prevalence. That grows as the two overlap, and as known positives miss the upper one.
    """
    density = counts.sum(2) / counts.sum((1, 2))[:, None]
    mean = density @ t
    variance = density @ t**2 - mean**2
    starts = t.new_tensor([1.5, 4])  # For a common class and for a rare one. The better fit is kept.
    upper = (4 * (t - starts[:, None, None])).sigmoid()
    for _ in range(50):
        share = (density * upper).sum(2).clamp(1e-6, 1 - 1e-6)
        gap = ((density * upper) @ t / share - mean) / (1 - share)
        within = (variance - share * (1 - share) * gap**2).clamp(min=0) + 1e-3
        above = t - (mean - share * gap)[..., None]
        logits = share.logit()[..., None] + (gap / within)[..., None] * (above - gap[..., None] / 2)
        upper = logits.sigmoid()
    fit = (
        (density * (softplus(logits) - above**2 / within[..., None] / 2)).sum(2)
        + (1 - share).log()
        - within.log() / 2
    )
    best = fit.argmax(0), torch.arange(len(counts), device=t.device)
    upper, share, slope = upper[best], share[best], (gap / within)[best]
    lift = (upper - share[:, None]) / (1 - share[:, None])
    hits, positives = (counts[..., 0] * lift).sum(1), counts[..., 0].sum(1)
    agreement = (hits + 4 * (hits.sum() + 1) / (positives.sum() + 1)) / (positives + 4)
    separation = ((density * upper * lift).sum(1) / share).minimum(agreement).clamp(1e-3, 1)
    return share.logit(), slope * separation, (1 + (1 / separation - 1) ** 2) / 4
