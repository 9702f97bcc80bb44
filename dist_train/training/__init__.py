"""The jobs, the loop, the optimiser and the metrics log."""
