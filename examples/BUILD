load("//tensorflow:tensorflow.bzl", "cuda_py_test", "py_library", "py_test")

package(default_visibility = ["//tensorflow:internal"])

py_library(
    name = "batch_norm_image_classifier",
    srcs = ["batch_norm/image_classifier.py"],
    deps = [
        ":shared_mnist",
        ":shared_training_loop",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl/flags",
    ],
)

cuda_py_test(
    name = "batch_norm_image_classifier_test",
    srcs = ["batch_norm/image_classifier_test.py"],
    tags = ["newest"],
    deps = [
        ":batch_norm_image_classifier",
        ":shared_recipe_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "bert_bert_classifier",
    srcs = ["bert/bert_classifier.py"],
    deps = [
        ":bert_bert_model",
        ":bert_labelled_text",
        ":bert_wordpiece",
        ":shared_memory_cap",
        ":shared_pretrained",
        ":shared_training_loop",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl/flags",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "bert_bert_classifier_test",
    srcs = ["bert/bert_classifier_test.py"],
    tags = ["newest"],
    deps = [
        ":bert_bert_classifier",
        ":bert_bert_testlib",
        ":shared_recipe_testlib",
        ":shared_training_loop",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:flagsaver",
    ],
)

py_library(
    name = "bert_bert_model",
    srcs = ["bert/bert_model.py"],
    deps = [
        ":shared_pretrained",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "bert_bert_model_test",
    srcs = ["bert/bert_model_test.py"],
    tags = ["newest"],
    deps = [
        ":bert_bert_model",
        ":bert_bert_testlib",
        ":bert_wordpiece",
        ":shared_pretrained",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "bert_bert_testlib",
    srcs = ["bert/bert_testlib.py"],
    deps = ["//third_party/py/numpy"],
)

py_library(
    name = "bert_labelled_text",
    srcs = ["bert/labelled_text.py"],
    deps = [
        ":shared_text_corpus",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "bert_labelled_text_test",
    srcs = ["bert/labelled_text_test.py"],
    tags = ["newest"],
    deps = [
        ":bert_labelled_text",
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "bert_wordpiece",
    srcs = ["bert/wordpiece.py"],
    deps = [
        ":shared_pretrained",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "byte_lm_language_model",
    srcs = ["byte_lm/language_model.py"],
    deps = [
        ":byte_lm_transformer",
        ":shared_text_corpus",
        ":shared_training_loop",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "@absl_py//absl/flags",
    ],
)

cuda_py_test(
    name = "byte_lm_language_model_test",
    srcs = ["byte_lm/language_model_test.py"],
    tags = ["extended"],
    deps = [
        ":byte_lm_language_model",
        ":shared_recipe_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "byte_lm_transformer",
    srcs = ["byte_lm/transformer.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "byte_lm_transformer_test",
    srcs = ["byte_lm/transformer_test.py"],
    tags = ["newest"],
    deps = [
        ":byte_lm_transformer",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "distilgpt2_distilgpt2_tuning",
    srcs = ["distilgpt2/distilgpt2_tuning.py"],
    deps = [
        ":shared_memory_cap",
        ":shared_pretrained",
        ":shared_text_corpus",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
        "@absl_py//absl/logging",
    ],
)

py_test(
    name = "distilgpt2_distilgpt2_tuning_test",
    size = "large",
    srcs = ["distilgpt2/distilgpt2_tuning_test.py"],
    tags = ["models"],
    deps = [
        ":distilgpt2_distilgpt2_tuning",
        ":shared_pretrained",
        ":shared_recipe_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:flagsaver",
    ],
)

py_library(
    name = "google_bert_bert_accumulation",
    srcs = ["google_bert/bert_accumulation.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "google_bert_bert_accumulation_test",
    srcs = ["google_bert/bert_accumulation_test.py"],
    deps = [
        ":google_bert_bert_accumulation",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "gpt2_gpt2_baseline",
    srcs = ["gpt2/gpt2_baseline.py"],
    deps = [
        ":gpt2_gpt2_model",
        ":shared_memory_cap",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "gpt2_gpt2_model",
    srcs = ["gpt2/gpt2_model.py"],
    deps = [
        ":shared_pretrained",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "gpt2_gpt2_tuning",
    srcs = ["gpt2/gpt2_tuning.py"],
    deps = [
        ":gpt2_gpt2_baseline",
        ":gpt2_gpt2_model",
        ":shared_memory_cap",
        ":shared_pretrained",
        ":shared_text_corpus",
        ":shared_training_loop",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl/flags",
        "@absl_py//absl/logging",
    ],
)

py_test(
    name = "gpt2_gpt2_tuning_test",
    srcs = ["gpt2/gpt2_tuning_test.py"],
    tags = ["newest"],
    deps = [
        ":gpt2_gpt2_model",
        ":gpt2_gpt2_tuning",
        ":shared_memory_cap",
        ":shared_recipe_testlib",
        ":shared_text_corpus",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "keras_recomputation_keras_classifier",
    srcs = ["keras_recomputation/keras_classifier.py"],
    deps = [
        ":shared_memory_cap",
        ":shared_mnist",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

py_test(
    name = "keras_recomputation_keras_classifier_test",
    srcs = ["keras_recomputation/keras_classifier_test.py"],
    tags = ["extended"],
    deps = [
        ":keras_recomputation_keras_classifier",
        ":shared_recipe_testlib",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "mixed_precision_float16_autoencoder",
    srcs = ["mixed_precision/float16_autoencoder.py"],
    deps = [
        ":shared_mnist",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

cuda_py_test(
    name = "mixed_precision_float16_autoencoder_test",
    srcs = ["mixed_precision/float16_autoencoder_test.py"],
    tags = ["newest"],
    deps = [
        ":mixed_precision_float16_autoencoder",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "quickstart_demo",
    srcs = ["quickstart/demo.py"],
    deps = [
        ":shared_mnist",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
    ],
)

cuda_py_test(
    name = "quickstart_demo_test",
    srcs = ["quickstart/demo_test.py"],
    tags = ["newest"],
    deps = [
        ":quickstart_demo",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:flagsaver",
    ],
)

py_library(
    name = "retrieval_code_search",
    srcs = ["retrieval/code_search.py"],
    deps = [
        ":bert_bert_model",
        ":bert_wordpiece",
        ":retrieval_docstring_pairs",
        ":retrieval_sentence_encoder",
        ":shared_memory_cap",
        ":shared_pretrained",
        "//tensorflow/python/training/experimental:tf_headroom",
        "//third_party/py/numpy",
        "@absl_py//absl:app",
        "@absl_py//absl/flags",
        "@absl_py//absl/logging",
    ],
)

py_test(
    name = "retrieval_code_search_test",
    srcs = ["retrieval/code_search_test.py"],
    tags = ["newest"],
    deps = [
        ":bert_bert_model",
        ":bert_bert_testlib",
        ":retrieval_code_search",
        ":retrieval_docstring_pairs",
        ":shared_pretrained",
        ":shared_recipe_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:flagsaver",
    ],
)

py_library(
    name = "retrieval_docstring_pairs",
    srcs = ["retrieval/docstring_pairs.py"],
)

py_library(
    name = "retrieval_sentence_encoder",
    srcs = ["retrieval/sentence_encoder.py"],
    deps = [
        ":bert_bert_model",
        ":shared_pretrained",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "shared_memory_cap",
    srcs = ["shared/memory_cap.py"],
)

py_test(
    name = "shared_memory_cap_test",
    srcs = ["shared/memory_cap_test.py"],
    tags = ["newest"],
    deps = [
        ":shared_memory_cap",
        "@absl_py//absl/testing:absltest",
    ],
)

py_library(
    name = "shared_mnist",
    srcs = ["shared/mnist.py"],
    deps = ["//third_party/py/numpy"],
)

py_library(
    name = "shared_pretrained",
    srcs = ["shared/pretrained.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "shared_recipe_testlib",
    srcs = ["shared/recipe_testlib.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:flagsaver",
    ],
)

py_library(
    name = "shared_text_corpus",
    srcs = ["shared/text_corpus.py"],
)

py_test(
    name = "shared_text_corpus_test",
    srcs = ["shared/text_corpus_test.py"],
    tags = ["newest"],
    deps = [
        ":shared_text_corpus",
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "shared_training_loop",
    srcs = ["shared/training_loop.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/training/experimental:tf_headroom",
        "@absl_py//absl:app",
        "@absl_py//absl/logging",
    ],
)
