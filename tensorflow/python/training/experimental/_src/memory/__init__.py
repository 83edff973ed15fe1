"""Reads how much memory a run needs."""
