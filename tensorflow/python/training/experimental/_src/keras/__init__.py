"""Keras support: the split training step and the accumulating optimizer."""
