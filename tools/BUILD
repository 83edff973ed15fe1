load("//tensorflow:tensorflow.bzl", "py_library", "py_test")

package(default_visibility = ["//tensorflow:internal"])

exports_files([
    "partial_package.py",
    "quick_start.py",
    "run_test.py",
])

filegroup(
    name = "fork",
    srcs = ["import_into_fork"] + glob(["fork/*.py"]),
)

py_library(
    name = "build_files",
    srcs = ["build_files.py"],
    deps = [
        ":fork_labels",
        ":fork_sources",
        ":fork_starlark",
        ":fork_trees",
    ],
)

py_library(
    name = "fork_builds",
    srcs = ["fork/builds.py"],
    deps = [
        ":fork_labels",
        ":fork_modules",
        ":fork_sources",
        ":fork_starlark",
        ":fork_trees",
    ],
)

py_library(
    name = "fork_labels",
    srcs = ["fork/labels.py"],
    deps = [
        ":fork_starlark",
        ":fork_trees",
    ],
)

py_library(
    name = "fork_modules",
    srcs = ["fork/modules.py"],
    deps = [
        ":fork_sources",
        ":fork_trees",
    ],
)

py_library(
    name = "fork_plan",
    srcs = ["fork/plan.py"],
    deps = [
        ":fork_builds",
        ":fork_labels",
        ":fork_modules",
        ":fork_starlark",
        ":fork_trees",
    ],
)

py_library(
    name = "fork_sources",
    srcs = ["fork/sources.py"],
    deps = [":fork_trees"],
)

py_library(
    name = "fork_starlark",
    srcs = ["fork/starlark.py"],
    deps = [":fork_trees"],
)

py_library(
    name = "fork_testlib",
    srcs = ["fork_testlib.py"],
)

py_library(
    name = "fork_trees",
    srcs = ["fork/trees.py"],
)

py_test(
    name = "import_into_fork_source_test",
    srcs = ["import_into_fork_source_test.py"],
    data = [":fork"],
    tags = ["newest"],
    deps = [":fork_testlib"],
)

py_test(
    name = "import_into_fork_test",
    size = "large",
    srcs = ["import_into_fork_test.py"],
    data = [
        ":fork",
        "//tensorflow/python/training/experimental:all_files",
    ],
    tags = ["newest"],
    deps = [":fork_testlib"],
)

py_library(
    name = "partial_package",
    srcs = ["partial_package.py"],
)

py_library(
    name = "quick_start",
    srcs = ["quick_start.py"],
)

py_library(
    name = "slowest_tests",
    srcs = ["slowest_tests.py"],
)

py_test(
    name = "slowest_tests_test",
    srcs = ["slowest_tests_test.py"],
    deps = [":slowest_tests"],
)

py_test(
    name = "update_build_test",
    srcs = ["update_build_test.py"],
    data = [
        "update_build",
        ":build_files",
    ],
    tags = ["newest"],
    deps = [":fork_starlark"],
)
