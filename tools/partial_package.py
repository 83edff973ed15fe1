"""The `__init__.py` of `tf_headroom` in a Bazel target's runfiles.

The library's real `__init__.py` imports every module, so only the target
`:tf_headroom` can provide it. That target links it as `__init__.real`, and this
file runs it if it is there. Targets for a part of the library need this file
too: Python would prefer an installed `tf_headroom` to a folder without an
`__init__.py`.
"""

import pathlib as _pathlib

_REAL = _pathlib.Path(__file__).with_name("__init__.real")
if _REAL.exists():
  exec(compile(_REAL.read_bytes(), str(_REAL), "exec"))
