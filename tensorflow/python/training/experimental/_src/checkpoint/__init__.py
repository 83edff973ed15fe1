"""Saves and restores the state of gradient accumulation.

`restoring.py` has the one policy: an open window is restored whole or dropped.
`by_name.py`, `by_object.py` and `keras_files.py` apply it to the three kinds of
file. `window_variables.py` creates the variables, under the names that
`format_1.py` fixes.
"""
