"""Saves and restores the state of gradient accumulation."""
