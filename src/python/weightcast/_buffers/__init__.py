"""Shared buffers that processes pass to each other: pools and batchers."""
