"""The `__init__.py` of `tf_headroom` in a Bazel target's runfiles.

The real one imports every module, so it comes only with `:tf_headroom`, and
under another name. Without any, an installed copy would hide the declared one.
"""

import pathlib as _pathlib

_REAL = _pathlib.Path(__file__).with_name("__init__.real")
if _REAL.exists():
  exec(compile(_REAL.read_bytes(), str(_REAL), "exec"))
