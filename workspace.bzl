"""What a workspace calls to depend on tf-headroom. See docs/bazel.md."""

load("//tools:python.bzl", "host_python")
load("//tools:stand_in.bzl", "stand_in")

# The labels are TensorFlow's, so that the library's targets fit a fork.
_STAND_INS = {
    "absl_py": {
        "absl": ["app"],
        "absl/flags": ["flags"],
        "absl/logging": ["logging"],
        "absl/testing": ["absltest", "flagsaver", "parameterized"],
    },
    "six_archive": {"": ["six"]},
}

# buildifier: disable=unnamed-macro
def tf_headroom_workspace():
    """Declares the repositories that we need and the workspace lacks."""
    if not native.existing_rule("host_python"):
        host_python(name = "host_python")
    for name, targets in _STAND_INS.items():
        if not native.existing_rule(name):
            stand_in(name = name, targets = targets)
