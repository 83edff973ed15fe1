"""Reads from a gradient's graph how that gradient reduces over the batch.

Micro-batches add up to the large batch if each gradient has the form

    (a sum over the examples) / divisor + (a penalty on the weights),

with one divisor that is itself a sum over the examples, such as their number.
Start at `reading.py`, which tells whether that is so, and builds the divisor.
"""
