"""How likely a label is to be present, given its class and score, as far as some answers tell.

The model is a Bayesian logistic regression: a penalised spline of the score that all classes share, and a
random intercept and slope for each class, so that a class with few answers follows those like it. Totals
are predicted from it as in Chen, Elliott and Little, "Bayesian penalized spline model-based inference for
finite population proportion in unequal probability sampling" (2010). The answers may have been chosen by
score and class in any way. The posterior is a Gaussian variational approximation (Opper and Archambeau,
2009), since a Laplace approximation overstates totals of small probabilities.
"""

from collections.abc import Iterator

import numpy as np

from dist_train.labelling.census import CENTRES

DRAWS = 1000
MAX_VALUES = 1 << 22
"""Probabilities held at once while drawing."""
ITERATIONS = 60
TOLERANCE = 2e-3
LINE_PRIOR = 5.0
"""Standard deviations, in logits: of the shared intercept, and of the slope for each deviation of scores."""
BEND_PRIOR = 0.7
"""Of the change in that slope, over one deviation of scores."""
KNOTS = 20
CLASS_PRIOR = np.array([1.0, 0.3])
"""Of a class's intercept and slope, before the answers revise them."""
PRIOR_CLASSES = 4
"""How many classes' worth of evidence `CLASS_PRIOR` has."""
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)


class Posterior:
    def __init__(
        self,
        population: np.ndarray,
        answered: np.ndarray,
        present: np.ndarray,
        known: np.ndarray | None = None,
    ) -> None:
        """From [C, BINS] counts: all labels, those of them that are answered, and those found present.

        `known` counts the positives beside the population. They help to tell which classes are alike.
        """
        self.population, self.answered, self.present = population, answered, present
        curve, self._own = _bases(population.sum(0), present.sum(0))
        traits = _traits(population, known)
        # The shared weights are those of the curve, and then those that give a class its prior intercept.
        self._shared = np.pad(curve, ((0, 0), (0, traits.shape[1])))
        self._traits = np.zeros((len(traits), 2, self._shared.shape[1]))
        self._traits[:, 0, curve.shape[1] :] = traits
        self._fit(*np.nonzero(answered))

    def probabilities(self) -> np.ndarray:
        """[C, BINS] posterior means."""
        bins = np.arange(len(CENTRES))
        moments = (self._moments(np.full_like(bins, at), bins) for at in range(len(self.population)))
        return np.stack([_expected(*own)[0] for own in moments])

    def totals(self, shares: np.ndarray, unseen: bool = False) -> np.ndarray:
        """[DRAWS, K] draws of the number of positives in each of the parts `shares`, [K, C, BINS].

        Answers count as they are, so that checking everything leaves no doubt. `unseen` asks instead
        about as many other labels with these scores.
        """
        rest = self.population if unseen else self.population - self.answered
        classes, bins = np.nonzero(rest * shares.any(0))
        weights = shares[:, classes, bins].T * rest[classes, bins, None].astype(np.float32)
        weights = weights.astype(np.float32)
        expected = np.concatenate([block @ weights for block in self._draws(classes, bins)])
        sizes = weights.sum(0, dtype=np.float64)
        rates = (expected / np.maximum(sizes, 1e-9)).clip(0, 1)
        whole = np.ceil(sizes).astype(np.int64)
        drawn = np.random.default_rng(1).binomial(whole, rates) * sizes / np.maximum(whole, 1)
        return drawn if unseen else drawn + [(part * self.present).sum() for part in shares]

    def class_rates(self, shares: np.ndarray) -> np.ndarray:
        """[DRAWS, C] draws of the probability of being present in each class's part `shares`, [C, BINS]."""
        weights = shares * self.population
        classes, bins = np.nonzero(weights)
        rates = np.zeros((DRAWS, len(weights)), np.float32)
        if len(classes):
            found, starts = np.unique(classes, return_index=True)
            own = weights[classes, bins] / weights.sum(1)[classes]
            blocks = [np.add.reduceat(block * own, starts, 1) for block in self._draws(classes, bins)]
            rates[:, found] = np.concatenate(blocks)
        return rates

    def _fit(self, classes: np.ndarray, bins: np.ndarray) -> None:
        """Damped natural-gradient steps. The classes' 2 x 2 blocks are eliminated by a Schur complement."""
        count, width = len(self.population), self._shared.shape[1]
        trials, successes = self.answered[classes, bins], self.present[classes, bins]
        shared, own, informed = self._shared[bins], self._own[bins], np.unique(classes)
        self._curve, self._effects = np.zeros(width), np.zeros((count, 2))
        variances = CLASS_PRIOR**2
        curvature, gradient = np.zeros((2, *self.population.shape))
        means, spreads = np.zeros((2, len(bins)))
        for iteration in range(ITERATIONS):
            rates, slopes = _expected(means, spreads)
            curvature[classes, bins] = trials * slopes
            gradient[classes, bins] = successes - trials * rates
            blocks = (curvature @ _outer(self._own, self._own)).reshape(count, 2, 2)
            cross = (curvature @ _outer(self._own, self._shared)).reshape(count, 2, width)
            scaled = self._traits / variances[:, None]
            cross -= scaled
            self._effect_covariance = np.linalg.inv(blocks + np.diag(1 / variances))
            self._coupling = self._effect_covariance @ cross
            precision = np.eye(width) + self._shared.T * curvature.sum(0) @ self._shared
            precision += scaled[:, 0].T @ self._traits[:, 0]
            self._covariance = np.linalg.inv(precision - np.einsum("cip,ciq->pq", cross, self._coupling))
            residuals = self._effects - self._traits @ self._curve
            pull = gradient @ self._own - residuals / variances
            push = gradient.sum(0) @ self._shared - self._curve - np.einsum("cip,ci->p", self._coupling, pull)
            push += residuals[:, 0] @ scaled[:, 0]
            step = self._covariance @ push
            steps = np.einsum("cij,cj->ci", self._effect_covariance, pull) - self._coupling @ step
            change = np.abs(shared @ step + (own * steps[classes]).sum(1)).max()
            rate = min(0.7, 3 / max(change, 1e-9))
            self._curve += rate * step
            self._effects += rate * steps
            means, latest = self._moments(classes, bins)
            spreads = (spreads + latest) / 2
            if iteration > 5:  # Empirical Bayes, by EM: how much the classes differ.
                net = self._coupling + self._traits
                squares = residuals**2 + np.diagonal(self._effect_covariance, axis1=1, axis2=2)
                squares += (net @ self._covariance * net).sum(2)
                total = squares[informed].sum(0) + PRIOR_CLASSES * CLASS_PRIOR**2
                variances = total / (len(informed) + PRIOR_CLASSES)
                if change < TOLERANCE:
                    break

    def _moments(self, classes: np.ndarray, bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and standard deviation of each cell's logit."""
        shared, own = self._shared[bins], self._own[bins]
        net = shared - np.einsum("ni,nip->np", own, self._coupling[classes])
        variances = (net @ self._covariance * net).sum(1)
        variances += np.einsum("ni,nij,nj->n", own, self._effect_covariance[classes], own)
        return shared @ self._curve + (own * self._effects[classes]).sum(1), np.sqrt(variances)

    def _draws(self, classes: np.ndarray, bins: np.ndarray) -> Iterator[np.ndarray]:
        """float32 [some draws, cells] probabilities, until there have been `DRAWS`."""
        generator, count = np.random.default_rng(0), len(self.population)
        root, roots = np.linalg.cholesky(self._covariance), np.linalg.cholesky(self._effect_covariance)
        scores, lengths = self._own[bins, 1].astype(np.float32), np.bincount(classes, minlength=count)
        block = max(MAX_VALUES // max(len(bins), count), 1)
        for start in range(0, DRAWS, block):
            size = min(block, DRAWS - start)
            shifts = generator.standard_normal((size, len(root))) @ root.T
            effects = roots @ generator.standard_normal((count, 2, size)) - self._coupling @ shifts.T
            intercepts, slopes = (effects + self._effects[..., None]).astype(np.float32).transpose(1, 0, 2)
            logits = (self._shared @ (self._curve + shifts).T).astype(np.float32)[bins]
            logits += intercepts.repeat(lengths, 0)
            logits += slopes.repeat(lengths, 0) * scores[:, None]
            yield _sigmoid(logits).T


def _bases(population: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[BINS, P] for the shared curve, scaled for standard normal weights, and [BINS, 2] for a class.

    Scores are standardised, since each loss puts them on a scale of its own.
    """
    mean = np.average(CENTRES, weights=population)
    deviation = max(np.sqrt(np.average((CENTRES - mean) ** 2, weights=population)), CENTRES[1] - CENTRES[0])
    occupied = CENTRES[population > 0]
    scores = (CENTRES.clip(occupied[0], occupied[-1]) - mean) / deviation
    pivot = np.average(scores, weights=present) if present.any() else 0.0
    knots, spacing = np.linspace(scores[0], scores[-1] + 1e-9, KNOTS, retstep=True)
    # Truncated lines that open away from the pivot: the slope takes a random walk in both directions.
    hinges = np.maximum((scores[:, None] - knots) * np.where(knots < pivot, -1, 1), 0)
    line = np.column_stack([np.ones_like(scores), scores - pivot])
    return np.column_stack([LINE_PRIOR * line, BEND_PRIOR * np.sqrt(spacing) * hinges]), line


def _traits(population: np.ndarray, known: np.ndarray | None) -> np.ndarray:
    """[C, T] logarithms of how many positives a class has by its scores, and by its known labels.

    The answers decide what these say, so nothing is assumed about how the known labels were chosen.
    """
    counts = [population @ _sigmoid(CENTRES)] + ([] if known is None else [known.sum(1)])
    traits = np.log1p(np.transpose(counts))
    return traits - np.average(traits, 0, counts[0])


def _expected(means: np.ndarray, deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sigmoid and its derivative, averaged over normal logits by Gauss-Hermite quadrature."""
    values = _sigmoid(means[:, None] + deviations[:, None] * _NODES)
    weights = _WEIGHTS / _WEIGHTS.sum()
    return values @ weights, (values * (1 - values)) @ weights


def _outer(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left[:, :, None] * right[:, None]).reshape(len(left), -1)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits.clip(-60, 60)))
