"""The graph toolkit: traversal, op types, control flow and ordering."""
