"""Checks on a sample whether a model's gradients accumulate exactly."""
