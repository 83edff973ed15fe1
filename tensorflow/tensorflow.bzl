"""Stand-ins for TensorFlow's Python macros, which run an installed TensorFlow.

Bazel's own `py_test` needs a download, hence these rules. They are never copied
into a fork.
"""

load("@host_python//:defs.bzl", "PACKAGES", "PYTHON")

_LAUNCHER = """#!/bin/sh
# A change in the installed packages changes this file, and so reruns the test:
# {packages}
exec '{python}' -B {runner} {test} "$@"
"""

def _runfiles(ctx, extra = []):
    own = ctx.runfiles(files = ctx.files.srcs + ctx.files.data + extra)
    return own.merge_all([
        target[DefaultInfo].default_runfiles
        for target in ctx.attr.deps + ctx.attr.data
    ])

def _library_impl(ctx):
    return [DefaultInfo(files = depset(ctx.files.srcs), runfiles = _runfiles(ctx))]

def _test_impl(ctx):
    launcher = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.write(launcher, _LAUNCHER.format(
        packages = PACKAGES,
        python = PYTHON,
        runner = ctx.file._runner.short_path,
        test = ctx.files.srcs[0].short_path,
    ), is_executable = True)
    return [
        DefaultInfo(executable = launcher, runfiles = _runfiles(ctx, [ctx.file._runner])),
        testing.TestEnvironment(ctx.attr.env),
    ]

_ATTRS = {
    "data": attr.label_list(allow_files = True),
    "deps": attr.label_list(),
    "srcs": attr.label_list(allow_files = True),
}

py_library = rule(implementation = _library_impl, attrs = _ATTRS)

py_test = rule(
    implementation = _test_impl,
    attrs = dict(
        _ATTRS,
        env = attr.string_dict(),
        _runner = attr.label(default = "//tools:run_test.py", allow_single_file = True),
    ),
    test = True,
)

def cuda_py_test(name, tags = [], **kwargs):
    """A test on CPU, and a `_gpu` twin that fails when it finds no GPU.

    Args:
      name: The name of the CPU test.
      tags: Tags of both tests. The twin has `gpu` too, for `--config=cuda`.
      **kwargs: Other attributes of `py_test`.
    """
    py_test(name = name, tags = tags, env = {"CUDA_VISIBLE_DEVICES": ""}, **kwargs)
    py_test(
        name = name + "_gpu",
        tags = tags + ["gpu", "exclusive"],
        env = {"TF_HEADROOM_REQUIRE_GPU": "1"},
        **kwargs
    )
