load("//tensorflow:tensorflow.bzl", "cuda_py_test", "py_library", "py_test")

package(default_visibility = ["//tensorflow:internal"])

py_library(
    name = "bert_accumulation",
    srcs = ["google_bert/bert_accumulation.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "bert_accumulation_test",
    srcs = ["google_bert/bert_accumulation_test.py"],
    deps = [
        ":bert_accumulation",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "bert_classifier",
    srcs = ["bert/bert_classifier.py"],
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
    srcs = ["bert/bert_classifier_test.py"],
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
    srcs = ["bert/bert_model.py"],
    deps = [
        ":pretrained",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "bert_model_test",
    srcs = ["bert/bert_model_test.py"],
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
    srcs = ["bert/bert_testlib.py"],
    deps = ["//third_party/py/numpy"],
)

py_library(
    name = "demo",
    srcs = ["quickstart/demo.py"],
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
    srcs = ["quickstart/demo_test.py"],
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
    srcs = ["mixed_precision/float16_autoencoder.py"],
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
    srcs = ["mixed_precision/float16_autoencoder_test.py"],
    tags = ["newest"],
    deps = [
        ":float16_autoencoder",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "gpt2_baseline",
    srcs = ["gpt2/gpt2_baseline.py"],
    deps = [
        ":gpt2_model",
        ":memory_cap",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "gpt2_model",
    srcs = ["gpt2/gpt2_model.py"],
    deps = [
        ":pretrained",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "gpt2_tuning",
    srcs = ["gpt2/gpt2_tuning.py"],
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
    srcs = ["gpt2/gpt2_tuning_test.py"],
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
    srcs = ["batch_norm/image_classifier.py"],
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
    srcs = ["batch_norm/image_classifier_test.py"],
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
    srcs = ["keras_recomputation/keras_classifier.py"],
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
    srcs = ["keras_recomputation/keras_classifier_test.py"],
    tags = ["newest"],
    deps = [
        ":keras_classifier",
        ":recipe_testlib",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "labelled_text",
    srcs = ["bert/labelled_text.py"],
    deps = [
        ":text_corpus",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "labelled_text_test",
    srcs = ["bert/labelled_text_test.py"],
    tags = ["newest"],
    deps = [
        ":labelled_text",
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "language_model",
    srcs = ["byte_lm/language_model.py"],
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
    srcs = ["byte_lm/language_model_test.py"],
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
    srcs = ["shared/memory_cap.py"],
)

py_test(
    name = "memory_cap_test",
    srcs = ["shared/memory_cap_test.py"],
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
    srcs = ["shared/mnist.py"],
    deps = ["//third_party/py/numpy"],
)

py_library(
    name = "pretrained",
    srcs = ["shared/pretrained.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "recipe_testlib",
    srcs = ["shared/recipe_testlib.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:flagsaver",
    ],
)

py_library(
    name = "text_corpus",
    srcs = ["shared/text_corpus.py"],
)

py_test(
    name = "text_corpus_test",
    srcs = ["shared/text_corpus_test.py"],
    tags = ["newest"],
    deps = [
        ":text_corpus",
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "training_loop",
    srcs = ["shared/training_loop.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "@absl_py//absl:app",
        "@absl_py//absl/logging",
    ],
)

py_library(
    name = "transformer",
    srcs = ["byte_lm/transformer.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "transformer_test",
    srcs = ["byte_lm/transformer_test.py"],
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
    srcs = ["retrieval/two_towers.py"],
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
    srcs = ["retrieval/two_towers_test.py"],
    tags = ["newest"],
    deps = [
        ":recipe_testlib",
        ":two_towers",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "wordpiece",
    srcs = ["bert/wordpiece.py"],
    deps = [
        ":pretrained",
        "//third_party/py/numpy",
    ],
)
