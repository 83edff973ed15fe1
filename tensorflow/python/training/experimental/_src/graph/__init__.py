"""Builds control flow, and reads a graph."""
