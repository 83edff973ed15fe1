"""Finds which tensors depend on the batch, and where examples mix."""
