load("//tensorflow:tensorflow.bzl", "cuda_py_test", "py_library", "py_test")

package(default_visibility = ["//tensorflow:internal"])

py_library(
    name = "bert_accumulation",
    srcs = ["bert_accumulation.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "bert_accumulation_test",
    srcs = ["bert_accumulation_test.py"],
    deps = [
        ":bert_accumulation",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "bert_classifier",
    srcs = ["bert_classifier.py"],
    deps = [
        ":bert_model",
        ":labelled_text",
        ":memory_cap",
        ":pretrained",
        ":training_loop",
        ":wordpiece",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl/flags",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "bert_classifier_test",
    srcs = ["bert_classifier_test.py"],
    tags = ["newest"],
    deps = [
        ":bert_classifier",
        ":bert_testlib",
        ":recipe_testlib",
        ":training_loop",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:flagsaver",
    ],
)

py_library(
    name = "bert_model",
    srcs = ["bert_model.py"],
    deps = [
        ":pretrained",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "bert_model_test",
    srcs = ["bert_model_test.py"],
    tags = ["newest"],
    deps = [
        ":bert_model",
        ":bert_testlib",
        ":pretrained",
        ":wordpiece",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "bert_testlib",
    srcs = ["bert_testlib.py"],
    deps = ["//third_party/py/numpy"],
)

py_library(
    name = "demo",
    srcs = ["demo.py"],
    deps = [
        ":mnist",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

cuda_py_test(
    name = "demo_test",
    srcs = ["demo_test.py"],
    tags = ["newest"],
    deps = [
        ":demo",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:flagsaver",
    ],
)

py_library(
    name = "float16_autoencoder",
    srcs = ["float16_autoencoder.py"],
    deps = [
        ":mnist",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

cuda_py_test(
    name = "float16_autoencoder_test",
    srcs = ["float16_autoencoder_test.py"],
    tags = ["newest"],
    deps = [
        ":float16_autoencoder",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "gpt2_model",
    srcs = ["gpt2_model.py"],
    deps = [
        ":pretrained",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "gpt2_tuning",
    srcs = ["gpt2_tuning.py"],
    deps = [
        ":gpt2_model",
        ":memory_cap",
        ":training_loop",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "gpt2_tuning_test",
    srcs = ["gpt2_tuning_test.py"],
    tags = ["newest"],
    deps = [
        ":gpt2_model",
        ":language_model",
        ":memory_cap",
        ":recipe_testlib",
        ":text_corpus",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "image_classifier",
    srcs = ["image_classifier.py"],
    deps = [
        ":mnist",
        ":training_loop",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl/flags",
    ],
)

cuda_py_test(
    name = "image_classifier_test",
    srcs = ["image_classifier_test.py"],
    tags = ["newest"],
    deps = [
        ":image_classifier",
        ":recipe_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "keras_classifier",
    srcs = ["keras_classifier.py"],
    deps = [
        ":memory_cap",
        ":mnist",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

py_test(
    name = "keras_classifier_test",
    srcs = ["keras_classifier_test.py"],
    tags = ["newest"],
    deps = [
        ":keras_classifier",
        ":recipe_testlib",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "labelled_text",
    srcs = ["labelled_text.py"],
    deps = [
        ":text_corpus",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "labelled_text_test",
    srcs = ["labelled_text_test.py"],
    tags = ["newest"],
    deps = [
        ":labelled_text",
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "language_model",
    srcs = ["language_model.py"],
    deps = [
        ":gpt2_model",
        ":gpt2_tuning",
        ":pretrained",
        ":text_corpus",
        ":training_loop",
        ":transformer",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "@absl_py//absl/flags",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "language_model_test",
    srcs = ["language_model_test.py"],
    tags = ["newest"],
    deps = [
        ":language_model",
        ":recipe_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "memory_cap",
    srcs = ["memory_cap.py"],
)

py_test(
    name = "memory_cap_test",
    srcs = ["memory_cap_test.py"],
    tags = ["newest"],
    deps = [
        ":memory_cap",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "@absl_py//absl/testing:absltest",
    ],
)

py_library(
    name = "mnist",
    srcs = ["mnist.py"],
    deps = ["//third_party/py/numpy"],
)

py_library(
    name = "pretrained",
    srcs = ["pretrained.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "recipe_testlib",
    srcs = ["recipe_testlib.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:flagsaver",
    ],
)

py_library(
    name = "text_corpus",
    srcs = ["text_corpus.py"],
)

py_test(
    name = "text_corpus_test",
    srcs = ["text_corpus_test.py"],
    tags = ["newest"],
    deps = [
        ":text_corpus",
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "training_loop",
    srcs = ["training_loop.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "@absl_py//absl:app",
        "@absl_py//absl/logging",
    ],
)

py_library(
    name = "transformer",
    srcs = ["transformer.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "transformer_test",
    srcs = ["transformer_test.py"],
    tags = ["newest"],
    deps = [
        ":transformer",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "two_towers",
    srcs = ["two_towers.py"],
    deps = [
        ":mnist",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

py_test(
    name = "two_towers_test",
    srcs = ["two_towers_test.py"],
    tags = ["newest"],
    deps = [
        ":recipe_testlib",
        ":two_towers",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "wordpiece",
    srcs = ["wordpiece.py"],
    deps = [
        ":pretrained",
        "//third_party/py/numpy",
    ],
)
