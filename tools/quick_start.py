"""The `sitecustomize` of each test's process, and of those that it starts.

Importing TensorFlow and building graphs make millions of objects that stay
alive. By default Python searches them for cycles again and again, and several
times more on the way out.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
