"""Tests that span modules. They are not in the wheel."""
