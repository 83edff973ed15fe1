load("//tensorflow:tensorflow.bzl", "cuda_py_test", "py_library")

package(
    default_visibility = ["//tensorflow:internal"],
    licenses = ["notice"],  # Apache 2.0
)

filegroup(
    name = "all_files",
    srcs = glob(["**/*.py"]) + ["BUILD"],
)

# The whole package, as users import it.
py_library(
    name = "tf_headroom",
    srcs = glob(
        ["**/__init__.py"],
        exclude = [
            "_src/testing/**",
            "integration/**",
        ],
    ),
    data = ["py.typed"],
    visibility = ["//visibility:public"],
    deps = [
        ":accumulating_optimizer",
        ":accumulation_check",
        ":adaptive_clipping",
        ":batch_norm",
        ":chunked_loss",
        ":clipping",
        ":headroom",
        ":keras_api",
        ":keras_optimizer",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":loss_scaling_gradient_tape",
        ":master_weights",
        ":micro_batch_size",
        ":microbatch",
        ":mixed_precision",
        ":mixed_precision_global_state",
        ":packing",
        ":peak_memory",
        ":precision_config",
        ":recompute",
        ":recomputing_optimizer",
        ":saver",
        ":src_base",
        ":src_checking",
        ":src_distribute",
        ":src_gradients",
        ":src_graph",
        ":src_keras_support",
        ":src_memory",
        ":src_optimizers",
        ":src_recompute",
        ":src_splitting",
        ":src_window",
        ":status_hook",
    ],
)

py_library(
    name = "accumulating_optimizer",
    srcs = ["accumulating_optimizer.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":loss_scale",
        ":src_base",
        ":src_distribute",
        ":src_gradients",
        ":src_optimizers",
        ":src_window",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "accumulating_optimizer_test",
    srcs = ["accumulating_optimizer_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "accumulation_check",
    srcs = ["accumulation_check.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        ":src_checking",
        ":src_gradients",
        ":src_graph",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "accumulation_check_test",
    srcs = ["accumulation_check_test.py"],
    tags = ["between"],
    deps = [
        ":accumulating_optimizer",
        ":accumulation_check",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "adaptive_clipping",
    srcs = ["adaptive_clipping.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        ":src_gradients",
        ":src_graph",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "adaptive_clipping_test",
    srcs = ["adaptive_clipping_test.py"],
    deps = [
        ":adaptive_clipping",
        ":src_testing_clipping_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "batch_norm",
    srcs = ["batch_norm.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        ":src_gradients",
        ":src_graph",
        ":src_window",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "batch_norm_test",
    srcs = ["batch_norm_test.py"],
    tags = ["between"],
    deps = [
        ":accumulating_optimizer",
        ":batch_norm",
        ":loss_scale_optimizer",
        ":mixed_precision",
        ":recompute",
        ":recomputing_optimizer",
        ":saver",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "chunked_loss",
    srcs = ["chunked_loss.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        ":src_gradients",
        ":src_graph",
        ":src_splitting",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "chunked_loss_test",
    srcs = ["chunked_loss_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":accumulation_check",
        ":chunked_loss",
        ":loss_scale",
        ":loss_scaling_gradient_tape",
        ":microbatch",
        ":peak_memory",
        ":precision_config",
        ":recompute",
        ":src_testing_recompute_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "clipping",
    srcs = ["clipping.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        ":src_gradients",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "clipping_test",
    srcs = ["clipping_test.py"],
    deps = [
        ":clipping",
        ":src_testing_clipping_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "headroom",
    srcs = ["headroom.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":accumulating_optimizer",
        ":accumulation_check",
        ":adaptive_clipping",
        ":batch_norm",
        ":chunked_loss",
        ":clipping",
        ":keras_api",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":loss_scaling_gradient_tape",
        ":master_weights",
        ":micro_batch_size",
        ":microbatch",
        ":mixed_precision",
        ":packing",
        ":peak_memory",
        ":precision_config",
        ":recompute",
        ":recomputing_optimizer",
        ":saver",
        ":status_hook",
    ],
)

cuda_py_test(
    name = "integration_clipping_window_test",
    srcs = ["integration/clipping_window_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":adaptive_clipping",
        ":clipping",
        ":src_testing_clipping_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_conformance_test",
    size = "large",
    srcs = ["integration/conformance_test.py"],
    shard_count = 2,
    tags = ["core"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":mixed_precision",
        ":precision_config",
        ":recomputing_optimizer",
        ":src_optimizers",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_devices_test",
    srcs = ["integration/devices_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":adaptive_clipping",
        ":clipping",
        ":loss_scale_optimizer",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_drop_in_test",
    srcs = ["integration/drop_in_test.py"],
    tags = ["between"],
    deps = [
        ":loss_scale",
        ":loss_scale_optimizer",
        ":loss_scaling_gradient_tape",
        ":mixed_precision",
        ":src_base",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_dynamic_embedding_test",
    srcs = ["integration/dynamic_embedding_test.py"],
    tags = ["clients"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":src_testing_cluster_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_eager_test",
    srcs = ["integration/eager_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_estimator_test",
    size = "large",
    srcs = ["integration/estimator_test.py"],
    tags = ["between"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":microbatch",
        ":saver",
        ":src_testing_cluster_testlib",
        ":src_testing_training_testlib",
        ":status_hook",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_exactness_test",
    size = "large",
    srcs = ["integration/exactness_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_functional_if_test",
    srcs = ["integration/functional_if_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":src_graph",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_horovod_test",
    srcs = ["integration/horovod_test.py"],
    tags = ["clients"],
    deps = [
        ":accumulating_optimizer",
        ":src_testing_cluster_testlib",
        ":src_testing_horovod_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_keras_placement_test",
    srcs = ["integration/keras_placement_test.py"],
    tags = ["placer"],
    deps = [
        ":headroom",
        ":src_graph",
        ":src_testing_gpu_testlib",
        ":src_testing_keras_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "integration_keras_test",
    srcs = ["integration/keras_test.py"],
    tags = ["between"],
    deps = [
        ":headroom",
        ":src_testing_cluster_testlib",
        ":src_testing_keras_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "integration_kill_test",
    srcs = ["integration/kill_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":saver",
        ":src_testing_cluster_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "integration_large_variables_test",
    srcs = ["integration/large_variables_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":microbatch",
        ":peak_memory",
        ":src_graph",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_multi_worker_test",
    srcs = ["integration/multi_worker_test.py"],
    deps = [
        ":saver",
        ":src_distribute",
        ":src_testing_cluster_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_open_ended_test",
    srcs = ["integration/open_ended_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":src_graph",
        ":src_testing_cluster_testlib",
        ":src_testing_training_testlib",
        ":status_hook",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_overlap_test",
    srcs = ["integration/overlap_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_parameter_server_test",
    srcs = ["integration/parameter_server_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":src_testing_cluster_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_placement_test",
    srcs = ["integration/placement_test.py"],
    shard_count = 2,
    tags = ["placer"],
    deps = [
        ":headroom",
        ":src_testing_gpu_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_recompute_graphs_test",
    srcs = ["integration/recompute_graphs_test.py"],
    deps = [
        ":microbatch",
        ":recompute",
        ":recomputing_optimizer",
        ":src_recompute",
        ":src_testing_recompute_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_recompute_plan_test",
    srcs = ["integration/recompute_plan_test.py"],
    deps = [
        ":recompute",
        ":src_testing_recompute_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_recompute_rewire_test",
    srcs = ["integration/recompute_rewire_test.py"],
    deps = [
        ":recompute",
        ":recomputing_optimizer",
        ":src_graph",
        ":src_recompute",
        ":src_testing_recompute_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_refusal_test",
    srcs = ["integration/refusal_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":src_optimizers",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_replicas_test",
    srcs = ["integration/replicas_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_restore_test",
    srcs = ["integration/restore_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":saver",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_splitting_in_functions_test",
    srcs = ["integration/splitting_in_functions_test.py"],
    tags = ["between"],
    deps = [
        ":microbatch",
        ":recomputing_optimizer",
        ":src_testing_keras_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_stacking_test",
    srcs = ["integration/stacking_test.py"],
    tags = ["between"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":loss_scale_optimizer",
        ":mixed_precision",
        ":precision_config",
        ":recomputing_optimizer",
        ":src_testing_training_testlib",
        ":status_hook",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_step_count_test",
    srcs = ["integration/step_count_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":src_graph",
        ":src_testing_training_testlib",
        ":src_window",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_thresholds_test",
    size = "large",
    srcs = ["integration/thresholds_test.py"],
    deps = [
        ":headroom",
        ":src_gradients",
        ":src_graph",
        ":src_recompute",
        ":src_testing_keras_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_two_calls_test",
    srcs = ["integration/two_calls_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":batch_norm",
        ":master_weights",
        ":microbatch",
        ":precision_config",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_two_pass_test",
    srcs = ["integration/two_pass_test.py"],
    tags = ["between"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":microbatch",
        ":recomputing_optimizer",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_window_test",
    srcs = ["integration/window_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":recomputing_optimizer",
        ":saver",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "keras_api",
    srcs = ["keras_api.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":keras_optimizer",
        ":src_base",
        ":src_keras_support",
        ":src_recompute",
    ],
)

py_library(
    name = "keras_optimizer",
    srcs = ["keras_optimizer.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":loss_scale",
        ":src_base",
        ":src_keras_support",
        ":src_window",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "loss_scale",
    srcs = ["loss_scale.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        ":src_gradients",
        ":src_graph",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@six_archive//:six",
    ],
)

py_library(
    name = "loss_scale_optimizer",
    srcs = ["loss_scale_optimizer.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":loss_scale",
        ":src_base",
        ":src_distribute",
        ":src_gradients",
        ":src_graph",
        ":src_optimizers",
        ":src_window",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "loss_scale_optimizer_test",
    srcs = ["loss_scale_optimizer_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "loss_scale_test",
    srcs = ["loss_scale_test.py"],
    tags = ["between"],
    deps = [
        ":loss_scale",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "loss_scaling_gradient_tape",
    srcs = ["loss_scaling_gradient_tape.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":loss_scale",
        ":src_base",
        ":src_gradients",
        ":src_graph",
        ":src_optimizers",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "loss_scaling_gradient_tape_test",
    srcs = ["loss_scaling_gradient_tape_test.py"],
    shard_count = 2,
    deps = [
        ":loss_scale",
        ":loss_scaling_gradient_tape",
        ":src_base",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "master_weights",
    srcs = ["master_weights.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "master_weights_test",
    srcs = ["master_weights_test.py"],
    deps = [
        ":master_weights",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "micro_batch_size",
    srcs = ["micro_batch_size.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        ":src_gradients",
        ":src_graph",
        ":src_memory",
        ":src_window",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "micro_batch_size_test",
    srcs = ["micro_batch_size_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":micro_batch_size",
        ":microbatch",
        ":peak_memory",
        ":recomputing_optimizer",
        ":src_graph",
        ":src_memory",
        ":src_testing_recompute_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "microbatch",
    srcs = ["microbatch.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        ":src_optimizers",
        ":src_splitting",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "microbatch_test",
    srcs = ["microbatch_test.py"],
    tags = ["between"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":microbatch",
        ":recomputing_optimizer",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "mixed_precision",
    srcs = ["mixed_precision.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":loss_scale",
        ":loss_scale_optimizer",
        ":mixed_precision_global_state",
        ":precision_config",
        ":src_base",
        ":src_optimizers",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "mixed_precision_global_state",
    srcs = ["mixed_precision_global_state.py"],
    visibility = ["//visibility:public"],
)

cuda_py_test(
    name = "mixed_precision_global_state_test",
    srcs = ["mixed_precision_global_state_test.py"],
    deps = [
        ":mixed_precision_global_state",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "mixed_precision_test",
    srcs = ["mixed_precision_test.py"],
    tags = ["between"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":mixed_precision",
        ":mixed_precision_global_state",
        ":src_base",
        ":src_testing_precision_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "packing",
    srcs = ["packing.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "packing_test",
    srcs = ["packing_test.py"],
    deps = [
        ":packing",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "peak_memory",
    srcs = ["peak_memory.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        ":src_memory",
    ],
)

cuda_py_test(
    name = "peak_memory_test",
    srcs = ["peak_memory_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":microbatch",
        ":peak_memory",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "precision_config",
    srcs = ["precision_config.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "precision_config_test",
    srcs = ["precision_config_test.py"],
    tags = ["between"],
    deps = [
        ":loss_scale_optimizer",
        ":mixed_precision_global_state",
        ":precision_config",
        ":src_testing_precision_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "recompute",
    srcs = ["recompute.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        ":src_graph",
        ":src_recompute",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "recompute_test",
    srcs = ["recompute_test.py"],
    deps = [
        ":recompute",
        ":src_recompute",
        ":src_testing_recompute_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "recomputing_optimizer",
    srcs = ["recomputing_optimizer.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        ":src_optimizers",
        ":src_recompute",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "saver",
    srcs = ["saver.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        ":src_window",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "saver_test",
    srcs = ["saver_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":recomputing_optimizer",
        ":saver",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_base",
    srcs = [
        "_src/base/aliases.py",
        "_src/base/arguments.py",
        "_src/base/call_stack.py",
        "_src/base/heap.py",
        "_src/base/notes.py",
        "_src/base/per_graph.py",
        "_src/base/sessions.py",
        "_src/base/subclasses.py",
        "_src/base/tf_callers.py",
        "_src/base/tf_compat.py",
        "_src/base/tf_graphs.py",
        "_src/base/tf_restores.py",
        "_src/base/tf_tracing.py",
        "_src/base/tf_variables.py",
        "_src/base/warn.py",
    ],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_base_base_test",
    srcs = ["_src/base/base_test.py"],
    deps = [
        ":src_base",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_checking",
    srcs = [
        "_src/checking/causes.py",
        "_src/checking/findings.py",
        "_src/checking/stillness.py",
        "_src/checking/structure.py",
        "_src/checking/trials.py",
        "_src/checking/twin.py",
        "_src/checking/verdict.py",
    ],
    deps = [
        ":src_base",
        ":src_gradients",
        ":src_graph",
        ":src_splitting",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_checking_verdict_test",
    srcs = ["_src/checking/verdict_test.py"],
    deps = [
        ":accumulation_check",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_distribute",
    srcs = [
        "_src/distribute/all_reduce.py",
        "_src/distribute/replicas.py",
        "_src/distribute/sparse_reduce.py",
    ],
    deps = [
        ":src_base",
        ":src_gradients",
        ":src_graph",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "src_distribute_all_reduce_test",
    srcs = ["_src/distribute/all_reduce_test.py"],
    deps = [
        ":src_distribute",
        ":src_gradients",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_gradients",
    srcs = [
        "_src/gradients/afterwork.py",
        "_src/gradients/barriers.py",
        "_src/gradients/finiteness.py",
        "_src/gradients/gradient_ops.py",
        "_src/gradients/norms.py",
        "_src/gradients/pairs.py",
        "_src/gradients/totals.py",
        "_src/gradients/transforms.py",
        "_src/gradients/untaken.py",
        "_src/gradients/weighting.py",
    ],
    deps = [
        ":src_base",
        ":src_graph",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_gradients_finiteness_test",
    srcs = ["_src/gradients/finiteness_test.py"],
    deps = [
        ":src_gradients",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "src_gradients_weighting_test",
    srcs = ["_src/gradients/weighting_test.py"],
    deps = [
        ":src_gradients",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_graph",
    srcs = [
        "_src/graph/ancestry.py",
        "_src/graph/assertions.py",
        "_src/graph/branching.py",
        "_src/graph/collected.py",
        "_src/graph/completion.py",
        "_src/graph/fills.py",
        "_src/graph/functional_if.py",
        "_src/graph/fusions.py",
        "_src/graph/ordering.py",
        "_src/graph/placement.py",
        "_src/graph/samples.py",
        "_src/graph/shared_variables.py",
        "_src/graph/usage.py",
        "_src/graph/writes.py",
    ],
    deps = [
        ":src_base",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "src_graph_graph_test",
    srcs = ["_src/graph/graph_test.py"],
    deps = [
        ":src_graph",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_keras_support",
    srcs = [
        "_src/keras_support/accumulator.py",
        "_src/keras_support/compat.py",
        "_src/keras_support/hooks.py",
        "_src/keras_support/moving_statistics.py",
        "_src/keras_support/patches.py",
        "_src/keras_support/rehearsal.py",
        "_src/keras_support/split_step.py",
        "_src/keras_support/steps.py",
    ],
    deps = [
        ":src_base",
        ":src_distribute",
        ":src_gradients",
        ":src_graph",
        ":src_recompute",
        ":src_splitting",
        ":src_window",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_keras_support_accumulator_test",
    size = "large",
    srcs = ["_src/keras_support/accumulator_test.py"],
    data = glob(["_src/keras_support/testdata/*"]),
    tags = ["between"],
    deps = [
        ":clipping",
        ":keras_api",
        ":loss_scale",
        ":src_testing_keras_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_keras_support_rehearsal_test",
    srcs = ["_src/keras_support/rehearsal_test.py"],
    tags = ["between"],
    deps = [
        ":keras_api",
        ":src_testing_keras_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_keras_support_split_step_test",
    size = "large",
    srcs = ["_src/keras_support/split_step_test.py"],
    tags = ["between"],
    deps = [
        ":chunked_loss",
        ":keras_api",
        ":src_testing_keras_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_keras_support_steps_test",
    srcs = ["_src/keras_support/steps_test.py"],
    tags = ["between"],
    deps = [
        ":keras_api",
        ":src_keras_support",
        ":src_testing_keras_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "src_memory",
    srcs = [
        "_src/memory/antichain.py",
        "_src/memory/devices.py",
        "_src/memory/forecast.py",
        "_src/memory/foresight.py",
        "_src/memory/fragmentation.py",
        "_src/memory/holders.py",
        "_src/memory/in_place.py",
        "_src/memory/losses.py",
        "_src/memory/malloc.py",
        "_src/memory/name_tree.py",
        "_src/memory/needs.py",
        "_src/memory/orders.py",
        "_src/memory/pool.py",
        "_src/memory/probes.py",
        "_src/memory/purposes.py",
        "_src/memory/report.py",
        "_src/memory/residents.py",
        "_src/memory/search.py",
        "_src/memory/simulation.py",
        "_src/memory/size_plan.py",
        "_src/memory/traces.py",
    ],
    deps = [
        ":src_base",
        ":src_gradients",
        ":src_graph",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_memory_orders_test",
    srcs = ["_src/memory/orders_test.py"],
    deps = [
        ":src_memory",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "src_memory_pool_test",
    srcs = ["_src/memory/pool_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":micro_batch_size",
        ":src_memory",
        ":src_testing_recompute_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "src_memory_traces_test",
    srcs = ["_src/memory/traces_test.py"],
    deps = [
        ":src_memory",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "src_optimizers",
    srcs = [
        "_src/optimizers/nesting.py",
        "_src/optimizers/overrides.py",
        "_src/optimizers/scaling.py",
        "_src/optimizers/wrapper.py",
    ],
    deps = [
        ":src_base",
        ":src_gradients",
        ":src_graph",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "src_optimizers_wrapper_test",
    srcs = ["_src/optimizers/wrapper_test.py"],
    deps = [
        ":src_optimizers",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "src_recompute",
    srcs = [
        "_src/recompute/bypassed.py",
        "_src/recompute/conds.py",
        "_src/recompute/delays.py",
        "_src/recompute/fleeting.py",
        "_src/recompute/masks.py",
        "_src/recompute/passes.py",
        "_src/recompute/plan.py",
        "_src/recompute/recomputation.py",
        "_src/recompute/rewire.py",
        "_src/recompute/savings.py",
        "_src/recompute/scopes.py",
        "_src/recompute/sizes.py",
    ],
    deps = [
        ":src_base",
        ":src_gradients",
        ":src_graph",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_recompute_plan_test",
    srcs = ["_src/recompute/plan_test.py"],
    deps = [
        ":src_recompute",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "src_recompute_recomputation_test",
    srcs = ["_src/recompute/recomputation_test.py"],
    deps = [
        ":src_memory",
        ":src_recompute",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_splitting",
    srcs = [
        "_src/splitting/batches.py",
        "_src/splitting/calls.py",
        "_src/splitting/copies.py",
        "_src/splitting/dependence.py",
        "_src/splitting/encoders.py",
        "_src/splitting/isolation.py",
        "_src/splitting/joined_sums.py",
        "_src/splitting/logits.py",
        "_src/splitting/loop.py",
        "_src/splitting/mixing.py",
        "_src/splitting/one_pass.py",
        "_src/splitting/per_example.py",
        "_src/splitting/randomness.py",
        "_src/splitting/reweighing.py",
        "_src/splitting/rewind.py",
        "_src/splitting/running_sums.py",
        "_src/splitting/two_passes.py",
    ],
    deps = [
        ":src_base",
        ":src_gradients",
        ":src_graph",
        ":src_memory",
        ":src_optimizers",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "src_splitting_splitting_test",
    srcs = ["_src/splitting/splitting_test.py"],
    deps = [
        ":src_splitting",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_testing_clipping_testlib",
    srcs = ["_src/testing/clipping_testlib.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "src_testing_cluster_testlib",
    srcs = ["_src/testing/cluster_testlib.py"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "src_testing_gpu_testlib",
    srcs = ["_src/testing/gpu_testlib.py"],
    deps = [
        ":src_testing_cluster_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "src_testing_horovod_testlib",
    srcs = ["_src/testing/horovod_testlib.py"],
)

py_library(
    name = "src_testing_keras_testlib",
    srcs = ["_src/testing/keras_testlib.py"],
    deps = [
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_testing_precision_testlib",
    srcs = ["_src/testing/precision_testlib.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "src_testing_recompute_testlib",
    srcs = ["_src/testing/recompute_testlib.py"],
    deps = [
        ":peak_memory",
        ":recompute",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "src_testing_training_testlib",
    srcs = ["_src/testing/training_testlib.py"],
    deps = [
        ":src_base",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_window",
    srcs = [
        "_src/window/advice.py",
        "_src/window/apply.py",
        "_src/window/buffers.py",
        "_src/window/counters.py",
        "_src/window/dynamic_embedding.py",
        "_src/window/global_step.py",
        "_src/window/layer_statistics.py",
        "_src/window/layout.py",
        "_src/window/locking.py",
        "_src/window/micro_batch.py",
        "_src/window/owner.py",
        "_src/window/progress.py",
        "_src/window/readback.py",
        "_src/window/restoring.py",
        "_src/window/settings.py",
        "_src/window/skip_limit.py",
        "_src/window/snapshots.py",
        "_src/window/staging.py",
        "_src/window/state.py",
        "_src/window/status.py",
        "_src/window/sums.py",
        "_src/window/unweighted.py",
        "_src/window/update.py",
        "_src/window/uses.py",
        "_src/window/window.py",
    ],
    deps = [
        ":src_base",
        ":src_distribute",
        ":src_gradients",
        ":src_graph",
        ":src_optimizers",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "src_window_engine_test",
    srcs = ["_src/window/engine_test.py"],
    deps = [
        ":src_testing_training_testlib",
        ":src_window",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "status_hook",
    srcs = ["status_hook.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_base",
        ":src_graph",
        ":src_memory",
        ":src_optimizers",
        ":src_window",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "status_hook_test",
    srcs = ["status_hook_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":src_testing_training_testlib",
        ":src_window",
        ":status_hook",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)
