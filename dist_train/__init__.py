"""Training: config, model, losses, engines, the loop, checkpoints and metrics."""
