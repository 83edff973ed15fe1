"""Tells whether a user's own model accumulates exactly."""
