"""Arithmetic on dense and sparse gradients."""
