"""Rewires a backward pass so that it recomputes activations."""
