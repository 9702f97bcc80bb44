"""Data: importers, the label table, shards, decoding and the sample stream."""
