"""Turns nested weights into flat lists of named tensors, and back."""
