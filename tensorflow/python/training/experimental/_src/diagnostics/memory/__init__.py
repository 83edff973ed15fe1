"""Measures and predicts how much memory a training step needs."""
