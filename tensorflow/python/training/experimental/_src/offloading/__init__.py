"""Keeps an optimizer's state, and its update, on the host's CPU."""
