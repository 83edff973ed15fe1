load("//tensorflow:tensorflow.bzl", "cuda_py_test", "py_library", "py_test")

package(default_visibility = ["//tensorflow:internal"])

cuda_py_test(
    name = "api_test",
    srcs = ["api_test.py"],
    data = ["api.txt"],
    tags = ["core"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "docs_test",
    size = "large",
    srcs = ["docs_test.py"],
    data = ["//:manual"],
    tags = ["newest"],
    deps = [
        ":reference",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "golden_test",
    srcs = ["golden_test.py"],
    data = glob(["golden/**"]),
    tags = ["between"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "keras_models_testlib",
    srcs = ["keras_models_testlib.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "language_models_test",
    size = "large",
    srcs = ["language_models_test.py"],
    data = ["//:manual"],
    tags = ["models"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_test(
    name = "messages_test",
    srcs = ["messages_test.py"],
    data = ["//:manual"],
    tags = ["newest"],
    deps = [
        ":source_testlib",
        "@absl_py//absl/testing:absltest",
    ],
)

py_test(
    name = "onednn_test",
    srcs = ["onednn_test.py"],
    tags = [
        "between",
        "newest",
    ],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:src_graph",
        "//tensorflow/python/training/experimental:src_testing_keras_testlib",
        "//tensorflow/python/training/experimental:src_testing_training_testlib",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_test(
    name = "real_models_no_onednn_test",
    size = "large",
    srcs = ["real_models_no_onednn_test.py"],
    tags = [
        "extended",
        "models",
    ],
    deps = [
        ":keras_models_testlib",
        ":real_models_testlib",
        ":session_models_testlib",
        "@absl_py//absl/testing:absltest",
    ],
)

py_test(
    name = "real_models_onednn_test",
    size = "large",
    srcs = ["real_models_onednn_test.py"],
    shard_count = 2,
    tags = ["models"],
    deps = [
        ":keras_models_testlib",
        ":real_models_testlib",
        ":session_models_testlib",
        "@absl_py//absl/testing:absltest",
    ],
)

py_library(
    name = "real_models_testlib",
    srcs = ["real_models_testlib.py"],
    deps = [
        ":keras_models_testlib",
        ":session_models_testlib",
        "//tensorflow/python/training/experimental:src_compat",
        "//tensorflow/python/training/experimental:src_offloading",
        "//tensorflow/python/training/experimental:src_recompute",
        "//tensorflow/python/training/experimental:src_testing_splitting_testlib",
        "//tensorflow/python/training/experimental:src_testing_training_testlib",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_test(
    name = "real_models_xla_test",
    size = "large",
    srcs = ["real_models_xla_test.py"],
    shard_count = 2,
    tags = [
        "extended",
        "models",
    ],
    deps = [
        ":keras_models_testlib",
        ":real_models_testlib",
        ":session_models_testlib",
        "@absl_py//absl/testing:absltest",
    ],
)

py_library(
    name = "reference",
    srcs = ["reference.py"],
    deps = ["//tensorflow/python/training/experimental:tf_headroom"],
)

py_test(
    name = "runner_test",
    srcs = ["runner_test.py"],
    tags = ["newest"],
    deps = [
        "//tensorflow/python/training/experimental:mixed_precision_global_state",
        "@absl_py//absl/testing:absltest",
    ],
)

py_library(
    name = "session_models_testlib",
    srcs = ["session_models_testlib.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "source_testlib",
    srcs = ["source_testlib.py"],
    deps = ["//tensorflow/python/training/experimental:tf_headroom"],
)

py_test(
    name = "structure_test",
    srcs = ["structure_test.py"],
    data = ["//:manual"],
    deps = [
        ":source_testlib",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:headroom",
        "//tensorflow/python/training/experimental:tf_headroom",
        "@absl_py//absl/testing:absltest",
    ],
)

py_test(
    name = "wheel_test",
    srcs = ["wheel_test.py"],
    tags = [
        "external",
        "local",
    ],
    deps = ["@absl_py//absl/testing:absltest"],
)

py_test(
    name = "workspace_test",
    srcs = ["workspace_test.py"],
    tags = [
        "external",
        "local",
        "newest",
    ],
    deps = ["@absl_py//absl/testing:absltest"],
)
