"""The engine that sums micro-batches and makes one update of them.

Start with `window.py`. It checks a micro-batch in `micro_batch.py`, adds it in
`sums.py`, counts it in `counters.py`, and runs `update.py` if the window is
full.
"""
