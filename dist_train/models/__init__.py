"""timm networks."""
