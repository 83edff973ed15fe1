"""Helpers that the tests share. They are not in the wheel."""
