"""Ranks, devices, signals, files and Ray."""
