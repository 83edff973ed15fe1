load("//tensorflow:tensorflow.bzl", "cuda_py_test", "py_library")

package(default_visibility = ["//tensorflow:internal"])

py_library(
    name = "exchange",
    srcs = ["exchange.py"],
    deps = [
        ":timing",
        ":window",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:src_testing_cluster_testlib",
        "//tensorflow/python/training/experimental:src_testing_horovod_testlib",
        "//tensorflow/python/training/experimental:src_testing_training_testlib",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

py_library(
    name = "growth",
    srcs = ["growth.py"],
    deps = [
        ":timing",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

py_library(
    name = "keras_budget",
    srcs = ["keras_budget.py"],
    deps = [
        ":process_jobs",
        ":timing",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:src_keras",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

py_library(
    name = "keras_fit",
    srcs = ["keras_fit.py"],
    deps = [
        ":keras_jobs",
        ":timing",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

py_library(
    name = "keras_jobs",
    srcs = ["keras_jobs.py"],
    deps = [
        ":process_jobs",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "long_contexts",
    srcs = ["long_contexts.py"],
    deps = [
        ":memory_models",
        ":timing",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

py_library(
    name = "memory",
    srcs = ["memory.py"],
    deps = [
        ":memory_models",
        ":process_jobs",
        ":timing",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

py_library(
    name = "memory_models",
    srcs = ["memory_models.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "memory_test",
    srcs = ["memory_test.py"],
    data = [":memory"],
    tags = ["extended"],
    deps = ["//tensorflow:tensorflow_py"],
)

py_library(
    name = "offload",
    srcs = ["offload.py"],
    deps = [
        ":process_jobs",
        ":timing",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:src_testing_keras_testlib",
        "//tensorflow/python/training/experimental:src_testing_training_testlib",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

py_library(
    name = "packing",
    srcs = ["packing.py"],
    deps = [
        ":timing",
        "//examples:byte_lm_transformer",
        "//examples:shared_text_corpus",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "packing_test",
    srcs = ["packing_test.py"],
    data = [":packing"],
    tags = ["extended"],
    deps = ["@absl_py//absl/testing:absltest"],
)

py_library(
    name = "process",
    srcs = ["process.py"],
    data = [":process_jobs"],
    deps = [
        ":timing",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

py_library(
    name = "process_jobs",
    srcs = ["process_jobs.py"],
    deps = [
        ":memory_models",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "smoke_test",
    srcs = ["smoke_test.py"],
    data = [
        ":exchange",
        ":growth",
        ":keras_budget",
        ":keras_fit",
        ":long_contexts",
        ":offload",
        ":process",
        ":window",
    ],
    tags = ["extended"],
    deps = [
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "timing",
    srcs = ["timing.py"],
    deps = ["//third_party/py/numpy"],
)

py_library(
    name = "window",
    srcs = ["window.py"],
    deps = [
        ":timing",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)
