"""Putting checks before a person: on a page of our own, in Label Studio or in CVAT."""
