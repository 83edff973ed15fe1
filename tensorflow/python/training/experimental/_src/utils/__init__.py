"""Argument checks, per-graph state and warnings that are logged once."""
