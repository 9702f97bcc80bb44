"""The `softexposure` command."""
