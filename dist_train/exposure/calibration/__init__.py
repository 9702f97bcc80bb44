"""From the teacher's scores to probabilities: positive-unlabelled learning with a model of the selection.

An entry became known in one of two ways. *Tagging* finds only positives, and may prefer the obvious ones.
*Checking* ignores the answer, and may prefer high scores. With `q` an unknown's probability of being present,

    positive : negative : unknown  =  q (tagging + checking) : (1 - q) checking : 1

All three are curves over the score. Each class has its own, shrunk towards the others' by empirical Bayes.
Where the labels leave the level of `q` open, the shape of the scores settles it. docs/method.md has more.
"""
