"""Finds a Python that has TensorFlow: $PYTHON_BIN_PATH, else .venv, else PATH."""

# This program prints the Python's path and a hash of its installed packages. It
# checks TensorFlow's origin, since any folder named tensorflow/ can be imported.
_PROBE = """
import hashlib, importlib.util, os, sys
origin = getattr(importlib.util.find_spec("tensorflow"), "origin", None)
if not origin:
  sys.exit("TensorFlow is not installed")
names = sorted(os.listdir(os.path.dirname(os.path.dirname(origin))))
print(sys.executable)
print(hashlib.sha256(str([n for n in names if "-info" in n]).encode()).hexdigest())
"""

def _host_python_impl(ctx):
    venv = ctx.workspace_root.get_child(ctx.os.environ.get("TF_HEADROOM_VENV", ".venv"))

    # Bazel reruns this rule when the environment is created, removed or rebuilt.
    ctx.watch(venv.get_child("pins.txt"))
    chosen = ctx.os.environ.get("PYTHON_BIN_PATH")
    candidates = [chosen] if chosen else [venv.get_child("bin/python"), ctx.which("python3")]
    failures = []
    for python in [python for python in candidates if python]:
        probe = ctx.execute([python, "-I", "-c", _PROBE])
        if probe.return_code == 0:
            ctx.file("BUILD")
            ctx.file("defs.bzl", "PYTHON = %r\nPACKAGES = %r\n" % tuple(probe.stdout.splitlines()))
            return
        failures.append("  %s: %s" % (python, probe.stderr.strip()))
    fail("No Python with TensorFlow. Run tools/test, or set PYTHON_BIN_PATH. Tried:\n" + "\n".join(failures))

host_python = repository_rule(
    implementation = _host_python_impl,
    environ = ["PYTHON_BIN_PATH", "TF_HEADROOM_VENV", "PATH"],
    local = True,
)
