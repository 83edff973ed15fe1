"""Sums over replicas, workers and processes."""
