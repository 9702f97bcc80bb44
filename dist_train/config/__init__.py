"""The settings: their schema, parsing and defaults."""
