"""Cuts a batch into micro-batches, and loops over them in the graph."""
