"""The subcommands. Each imports its work when called, so that `--help` is instant."""
