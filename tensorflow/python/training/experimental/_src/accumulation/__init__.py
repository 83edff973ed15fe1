"""The engine that sums micro-batches and makes one update of them."""
