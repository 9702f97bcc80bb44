"""Metrics, and scoring a model on a data set."""
