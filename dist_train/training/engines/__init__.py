"""Engines: how ranks share the model, the gradients and the optimiser."""
