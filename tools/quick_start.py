"""Makes tests faster by running Python's garbage collector less often.

tools/run_test.py runs this file, and makes it the `sitecustomize` of every
process that a test starts.

Importing TensorFlow and building graphs make millions of objects that stay
alive. By default Python searches them for cycles again and again, and several
more times at exit.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
