import itertools

import numpy as np
import torch

from dist_train.losses import Evidence
from dist_train.training.pairing import pair


def test_a_pair_has_the_classes_of_both_images():
    states = np.array(list(itertools.product([1, 0, -1], repeat=2)), np.int8).T
    targets, tokens = torch.tensor([[0.2], [0.7]]).expand(2, 9), torch.arange(2.0).view(2, 1, 1)
    joined, labels, evidence = pair(tokens, states, Evidence(targets))
    assert joined.flatten(1).tolist() == [[0, 1], [1, 0]]
    assert labels.tolist() == [[1, 1, 1, 1, 0, 0, 1, 0, -1]] * 2
    assert torch.equal(evidence.soft_targets[labels == 0], torch.tensor([0.7, 0.2, 0.7] * 2))
