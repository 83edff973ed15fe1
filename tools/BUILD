load("//tensorflow:tensorflow.bzl", "py_test")

package(default_visibility = ["//tensorflow:internal"])

exports_files(["run_test.py"])

filegroup(
    name = "fork",
    srcs = ["import_into_fork"] + glob(["fork/*.py"]),
)

py_library(
    name = "fork_testlib",
    srcs = ["fork_testlib.py"],
)

py_test(
    name = "import_into_fork_source_test",
    srcs = ["import_into_fork_source_test.py"],
    data = [":fork"],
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
    deps = [":fork_testlib"],
)
