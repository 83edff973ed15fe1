"""Replaces TensorFlow's Python macros with rules that use an installed TensorFlow.

These rules exist because Bazel's own `py_test` needs a download. They are never
copied into a fork.
"""

load("@host_python//:defs.bzl", "PACKAGES", "PYTHON")

_LIBRARY = Label("//tensorflow/python/training/experimental:tf_headroom")

# This folder of the runfiles goes on Python's path, and holds `tf_headroom/`.
_SITE = "tf_headroom_site"

_LAUNCHER = """#!/bin/sh
# A change in the installed packages changes this file, and so reruns the test:
# {packages}
export PYTHONPATH="{path}"
exec '{python}' -B {runner} {test} "$@"
"""

def _is_in_library(label):
    return label.same_package_label(_LIBRARY.name) == _LIBRARY

def _make_python_info(sources, imports, deps):
    infos = [dep[PyInfo] for dep in deps if PyInfo in dep]
    return PyInfo(
        transitive_sources = depset(
            sources,
            transitive = [info.transitive_sources for info in infos],
            order = "postorder",
        ),
        imports = depset(imports, transitive = [info.imports for info in infos]),
    )

def _add_runfiles_of_deps(ctx, runfiles):
    return runfiles.merge_all([
        target[DefaultInfo].default_runfiles
        for target in ctx.attr.deps + ctx.attr.data
    ])

def _map_site_links(ctx):
    """Maps each path in the package `tf_headroom` to this target's file for it."""
    folder = _SITE + "/tf_headroom/"
    links = {folder + "__init__.py": ctx.file._partial_package}
    for file in ctx.files.srcs + ctx.files.data:
        name = file.owner.name
        if name == "__init__.py":
            name = "__init__.real"  # See tools/partial_package.py.
        links[folder + name] = file
    return links

def _library_impl(ctx):
    if _is_in_library(ctx.label):
        # The files must not appear at their source paths. Bazel's own rules would
        # then give tensorflow/ an __init__.py, which hides the installed TensorFlow.
        runfiles, imports = ctx.runfiles(root_symlinks = _map_site_links(ctx)), [_SITE]
    else:
        runfiles, imports = ctx.runfiles(ctx.files.srcs + ctx.files.data), []
    return [
        DefaultInfo(files = depset(ctx.files.srcs), runfiles = _add_runfiles_of_deps(ctx, runfiles)),
        _make_python_info(ctx.files.srcs, imports, ctx.attr.deps),
    ]

def _test_impl(ctx):
    info = _make_python_info(ctx.files.srcs, [], ctx.attr.deps + ctx.attr.data)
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
        DefaultInfo(executable = launcher, runfiles = _add_runfiles_of_deps(ctx, runfiles)),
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
    """Defines a CPU test, and a `<name>_gpu` test that fails without a GPU.

    Args:
      name: The name of the CPU test.
      tags: Tags of both tests. The GPU test also has `gpu`, for `--config=cuda`.
      **kwargs: Other attributes of `py_test`.
    """
    py_test(name = name, tags = tags, env = {"CUDA_VISIBLE_DEVICES": ""}, **kwargs)
    py_test(
        name = name + "_gpu",
        tags = tags + ["gpu", "exclusive"],
        env = {"TF_HEADROOM_REQUIRE_GPU": "1"},
        **kwargs
    )
