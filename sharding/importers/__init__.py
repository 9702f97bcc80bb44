"""Readers that turn annotations, as people have them, into what the one writer takes."""
