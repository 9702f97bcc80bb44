"""Training recipes, usable by name."""
