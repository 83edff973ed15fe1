"""Stand-ins for TensorFlow's Python macros, which run an installed TensorFlow.

Bazel's own `py_test` needs a download, hence these rules. They are never copied
into a fork.
"""

load("@host_python//:defs.bzl", "PACKAGES", "PYTHON")

_LIBRARY = Label("//tensorflow/python/training/experimental:tf_headroom")

# The folder of the runfiles in which the library has its name, `tf_headroom`.
_SITE = "tf_headroom_site"

_LAUNCHER = """#!/bin/sh
# A change in the installed packages changes this file, and so reruns the test:
# {packages}
export PYTHONPATH="{path}"
exec '{python}' -B {runner} {test} "$@"
"""

def _is_in_library(label):
    return label.same_package_label(_LIBRARY.name) == _LIBRARY

def _python_info(sources, imports, deps):
    infos = [dep[PyInfo] for dep in deps if PyInfo in dep]
    return PyInfo(
        transitive_sources = depset(
            sources,
            transitive = [info.transitive_sources for info in infos],
            order = "postorder",
        ),
        imports = depset(imports, transitive = [info.imports for info in infos]),
    )

def _with_inherited(ctx, runfiles):
    return runfiles.merge_all([
        target[DefaultInfo].default_runfiles
        for target in ctx.attr.deps + ctx.attr.data
    ])

def _site_links(ctx):
    """Where a library target's files stand in the package `tf_headroom`."""
    folder = _SITE + "/tf_headroom/"
    links = {folder + "__init__.py": ctx.file._partial_package}
    for file in ctx.files.srcs + ctx.files.data:
        name = file.owner.name
        links[folder + ("__init__.real" if name == "__init__.py" else name)] = file
    return links

def _library_impl(ctx):
    if _is_in_library(ctx.label):
        # Not at their own paths: Bazel's own rules would give the folder
        # tensorflow/ an __init__.py, which hides the installed TensorFlow.
        runfiles, imports = ctx.runfiles(root_symlinks = _site_links(ctx)), [_SITE]
    else:
        runfiles, imports = ctx.runfiles(ctx.files.srcs + ctx.files.data), []
    return [
        DefaultInfo(files = depset(ctx.files.srcs), runfiles = _with_inherited(ctx, runfiles)),
        _python_info(ctx.files.srcs, imports, ctx.attr.deps),
    ]

def _test_impl(ctx):
    info = _python_info(ctx.files.srcs, [], ctx.attr.deps + ctx.attr.data)
    path = ["$PWD/../" + folder for folder in info.imports.to_list()]
    if ctx.label.workspace_name != _LIBRARY.workspace_name:
        path.append("$PWD")  # Another workspace imports its modules from its root.
    launcher = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.write(launcher, _LAUNCHER.format(
        packages = PACKAGES,
        path = ":".join(path),
        python = PYTHON,
        runner = ctx.file._runner.short_path,
        test = ctx.files.srcs[0].short_path,
    ), is_executable = True)
    runfiles = ctx.runfiles(
        files = ctx.files.data + [ctx.file._runner, ctx.file._quick_start],
        transitive_files = depset(transitive = [info.transitive_sources]),
    )
    return [
        DefaultInfo(executable = launcher, runfiles = _with_inherited(ctx, runfiles)),
        testing.TestEnvironment(ctx.attr.env),
    ]

_ATTRS = {
    "data": attr.label_list(allow_files = True),
    "deps": attr.label_list(),
    "srcs": attr.label_list(allow_files = [".py"]),
}

py_library = rule(
    implementation = _library_impl,
    attrs = dict(
        _ATTRS,
        _partial_package = attr.label(
            default = "//tools:partial_package.py",
            allow_single_file = True,
        ),
    ),
    provides = [PyInfo],
)

py_test = rule(
    implementation = _test_impl,
    attrs = dict(
        _ATTRS,
        env = attr.string_dict(),
        _quick_start = attr.label(default = "//tools:quick_start.py", allow_single_file = True),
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
