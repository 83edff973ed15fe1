"""Keras: the step of `fit`, and the optimizer."""
