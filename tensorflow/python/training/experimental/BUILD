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
        ":src_accumulation",
        ":src_analysis",
        ":src_checkpoint",
        ":src_compat",
        ":src_diagnostics",
        ":src_distribute",
        ":src_gradients",
        ":src_graph",
        ":src_keras",
        ":src_losses",
        ":src_microbatching",
        ":src_offloading",
        ":src_optimizers",
        ":src_recompute",
        ":src_reduction",
        ":src_utils",
        ":status_hook",
    ],
)

py_library(
    name = "accumulating_optimizer",
    srcs = ["accumulating_optimizer.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":loss_scale",
        ":src_accumulation",
        ":src_checkpoint",
        ":src_compat",
        ":src_distribute",
        ":src_gradients",
        ":src_graph",
        ":src_offloading",
        ":src_optimizers",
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
        ":src_accumulation",
        ":src_compat",
        ":src_diagnostics",
        ":src_gradients",
        ":src_utils",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "accumulation_check_test",
    srcs = ["accumulation_check_test.py"],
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
        ":src_compat",
        ":src_gradients",
        ":src_graph",
        ":src_utils",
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
        ":src_accumulation",
        ":src_compat",
        ":src_gradients",
        ":src_graph",
        ":src_utils",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "batch_norm_test",
    srcs = ["batch_norm_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":batch_norm",
        ":loss_scale_optimizer",
        ":mixed_precision",
        ":recomputing_optimizer",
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
        ":src_compat",
        ":src_gradients",
        ":src_graph",
        ":src_losses",
        ":src_utils",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "chunked_loss_test",
    srcs = ["chunked_loss_test.py"],
    deps = [
        ":chunked_loss",
        ":src_testing_chunked_loss_testlib",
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
        ":src_compat",
        ":src_gradients",
        ":src_utils",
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
    name = "integration_accumulation_check_models_test",
    srcs = ["integration/accumulation_check_models_test.py"],
    tags = ["newest"],
    deps = [
        ":src_testing_exactness_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_batch_norm_test",
    srcs = ["integration/batch_norm_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":batch_norm",
        ":recompute",
        ":saver",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_budget_test",
    size = "large",
    srcs = ["integration/budget_test.py"],
    tags = ["extended"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":micro_batch_size",
        ":microbatch",
        ":peak_memory",
        ":recomputing_optimizer",
        ":src_diagnostics",
        ":src_testing_budget_testlib",
        ":src_testing_recompute_testlib",
        ":src_testing_training_testlib",
        ":status_hook",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_chunked_loss_test",
    srcs = ["integration/chunked_loss_test.py"],
    tags = ["newest"],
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
        ":src_microbatching",
        ":src_testing_chunked_loss_testlib",
        ":src_testing_recompute_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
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
    tags = ["newest"],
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
        ":src_compat",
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
    tags = ["newest"],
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
        ":loss_scale_optimizer",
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
    ],
)

cuda_py_test(
    name = "integration_keras_accumulation_test",
    size = "large",
    srcs = ["integration/keras_accumulation_test.py"],
    tags = ["newest"],
    deps = [
        ":clipping",
        ":keras_api",
        ":loss_scale",
        ":src_testing_keras_accumulation_testlib",
        ":src_testing_keras_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "integration_keras_budget_test",
    size = "large",
    srcs = ["integration/keras_budget_test.py"],
    tags = ["extended"],
    deps = [
        ":keras_api",
        ":src_diagnostics",
        ":src_keras",
        ":src_testing_keras_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "integration_keras_fit_test",
    size = "large",
    srcs = ["integration/keras_fit_test.py"],
    tags = ["newest"],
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
    name = "integration_keras_losses_test",
    size = "large",
    srcs = ["integration/keras_losses_test.py"],
    tags = ["newest"],
    deps = [
        ":keras_api",
        ":src_testing_keras_testlib",
        ":src_testing_splitting_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "integration_keras_offload_test",
    size = "large",
    srcs = ["integration/keras_offload_test.py"],
    tags = ["newest"],
    deps = [
        ":keras_api",
        ":src_testing_keras_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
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
    name = "integration_keras_sweep_test",
    size = "large",
    srcs = ["integration/keras_sweep_test.py"],
    tags = ["extended"],
    deps = [
        ":keras_api",
        ":src_testing_keras_testlib",
        ":src_testing_splitting_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_keras_test",
    srcs = ["integration/keras_test.py"],
    tags = ["between"],
    deps = [
        ":headroom",
        ":src_keras",
        ":src_testing_cluster_testlib",
        ":src_testing_keras_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "integration_keras_window_test",
    srcs = ["integration/keras_window_test.py"],
    tags = ["between"],
    deps = [
        ":keras_api",
        ":src_testing_keras_accumulation_testlib",
        ":src_testing_keras_testlib",
        ":src_testing_training_testlib",
        ":src_testing_window_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "integration_kill_test",
    srcs = ["integration/kill_test.py"],
    tags = ["newest"],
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
    tags = ["newest"],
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
    tags = ["newest"],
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
    name = "integration_packing_streams_test",
    srcs = ["integration/packing_streams_test.py"],
    tags = ["extended"],
    deps = [
        ":packing",
        ":src_testing_packing_testlib",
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
    tags = ["extended"],
    deps = [
        ":microbatch",
        ":recompute",
        ":recomputing_optimizer",
        ":src_testing_recompute_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_recompute_plan_test",
    srcs = ["integration/recompute_plan_test.py"],
    tags = ["extended"],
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
        ":loss_scale",
        ":recomputing_optimizer",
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
    tags = ["newest"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":loss_scale_optimizer",
        ":mixed_precision",
        ":precision_config",
        ":recomputing_optimizer",
        ":src_testing_precision_testlib",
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
        ":src_accumulation",
        ":src_graph",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_thresholds_test",
    size = "large",
    srcs = ["integration/thresholds_test.py"],
    tags = ["newest"],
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
    name = "integration_translation_test",
    srcs = ["integration/translation_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":src_testing_training_testlib",
        ":src_testing_window_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_two_pass_test",
    srcs = ["integration/two_pass_test.py"],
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
    name = "integration_unchecked_test",
    srcs = ["integration/unchecked_test.py"],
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
    name = "integration_window_defaults_test",
    srcs = ["integration/window_defaults_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":batch_norm",
        ":chunked_loss",
        ":loss_scale_optimizer",
        ":microbatch",
        ":recomputing_optimizer",
        ":src_graph",
        ":src_testing_fuzz_testlib",
        ":src_testing_training_testlib",
        ":src_testing_window_testlib",
        ":src_utils",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_window_losses_test",
    srcs = ["integration/window_losses_test.py"],
    tags = ["newest"],
    deps = [
        ":src_testing_training_testlib",
        ":src_testing_window_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "integration_window_test",
    srcs = ["integration/window_test.py"],
    tags = ["newest"],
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
        ":src_analysis",
        ":src_compat",
        ":src_diagnostics",
        ":src_keras",
        ":src_recompute",
        ":src_utils",
    ],
)

py_library(
    name = "keras_optimizer",
    srcs = ["keras_optimizer.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":loss_scale",
        ":src_accumulation",
        ":src_checkpoint",
        ":src_compat",
        ":src_keras",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "loss_scale",
    srcs = ["loss_scale.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":src_compat",
        ":src_gradients",
        ":src_graph",
        ":src_optimizers",
        ":src_utils",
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
        ":src_accumulation",
        ":src_checkpoint",
        ":src_compat",
        ":src_distribute",
        ":src_gradients",
        ":src_graph",
        ":src_optimizers",
        ":src_utils",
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
        ":src_compat",
        ":src_gradients",
        ":src_graph",
        ":src_optimizers",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "loss_scaling_gradient_tape_test",
    srcs = ["loss_scaling_gradient_tape_test.py"],
    deps = [
        ":loss_scale",
        ":loss_scaling_gradient_tape",
        ":src_compat",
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
        ":src_compat",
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
        ":src_checkpoint",
        ":src_compat",
        ":src_diagnostics",
        ":src_gradients",
        ":src_utils",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "micro_batch_size_test",
    srcs = ["micro_batch_size_test.py"],
    deps = [
        ":micro_batch_size",
        ":peak_memory",
        ":src_testing_budget_testlib",
        ":src_testing_recompute_testlib",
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
        ":src_analysis",
        ":src_compat",
        ":src_microbatching",
        ":src_utils",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "microbatch_test",
    srcs = ["microbatch_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":microbatch",
        ":recomputing_optimizer",
        ":src_analysis",
        ":src_testing_splitting_testlib",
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
        ":src_compat",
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
        ":src_compat",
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
        ":src_compat",
        ":src_utils",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "packing_test",
    srcs = ["packing_test.py"],
    tags = ["newest"],
    deps = [
        ":packing",
        ":src_testing_packing_testlib",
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
        ":src_compat",
        ":src_diagnostics",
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
        ":src_compat",
        ":src_utils",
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
        ":src_compat",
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
        ":recomputing_optimizer",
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
        ":src_compat",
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
        ":src_checkpoint",
        ":src_compat",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "saver_test",
    srcs = ["saver_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":saver",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_accumulation",
    srcs = [
        "_src/accumulation/apply.py",
        "_src/accumulation/counters.py",
        "_src/accumulation/dynamic_embedding.py",
        "_src/accumulation/exactness.py",
        "_src/accumulation/extra_writes.py",
        "_src/accumulation/graph_state.py",
        "_src/accumulation/large_sums.py",
        "_src/accumulation/layer_statistics.py",
        "_src/accumulation/layout.py",
        "_src/accumulation/micro_batch.py",
        "_src/accumulation/settings.py",
        "_src/accumulation/sparse_sums.py",
        "_src/accumulation/startup.py",
        "_src/accumulation/status.py",
        "_src/accumulation/sums.py",
        "_src/accumulation/update.py",
        "_src/accumulation/user_warnings.py",
        "_src/accumulation/window.py",
    ],
    deps = [
        ":src_checkpoint",
        ":src_compat",
        ":src_distribute",
        ":src_gradients",
        ":src_graph",
        ":src_offloading",
        ":src_optimizers",
        ":src_reduction",
        ":src_utils",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "src_accumulation_engine_test",
    srcs = ["_src/accumulation/engine_test.py"],
    deps = [
        ":src_accumulation",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_analysis",
    srcs = [
        "_src/analysis/assumed.py",
        "_src/analysis/container_rules.py",
        "_src/analysis/control_rules.py",
        "_src/analysis/declarations.py",
        "_src/analysis/dims.py",
        "_src/analysis/facts.py",
        "_src/analysis/index_rules.py",
        "_src/analysis/map_rules.py",
        "_src/analysis/math_rules.py",
        "_src/analysis/nn_rules.py",
        "_src/analysis/program.py",
        "_src/analysis/prover.py",
        "_src/analysis/reader.py",
        "_src/analysis/rules.py",
        "_src/analysis/seed_state.py",
        "_src/analysis/shape_rules.py",
        "_src/analysis/size_rules.py",
        "_src/analysis/steps.py",
        "_src/analysis/symbols.py",
    ],
    deps = [
        ":src_compat",
        ":src_graph",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_analysis_control_rules_test",
    srcs = ["_src/analysis/control_rules_test.py"],
    deps = [
        ":src_testing_splitting_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "src_analysis_rules_test",
    size = "large",
    srcs = ["_src/analysis/rules_test.py"],
    tags = ["newest"],
    deps = [
        ":src_analysis",
        ":src_testing_rules_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_checkpoint",
    srcs = [
        "_src/checkpoint/by_name.py",
        "_src/checkpoint/by_object.py",
        "_src/checkpoint/format_1.py",
        "_src/checkpoint/keras_files.py",
        "_src/checkpoint/restoring.py",
        "_src/checkpoint/window_variables.py",
    ],
    deps = [
        ":src_compat",
        ":src_distribute",
        ":src_graph",
        ":src_utils",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "src_checkpoint_restoring_test",
    srcs = ["_src/checkpoint/restoring_test.py"],
    tags = ["between"],
    deps = [
        ":src_checkpoint",
        ":src_distribute",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_compat",
    srcs = [
        "_src/compat/call_stack.py",
        "_src/compat/dry_runs.py",
        "_src/compat/patches.py",
        "_src/compat/tf_checkpoints.py",
        "_src/compat/tf_compat.py",
        "_src/compat/tf_functions.py",
        "_src/compat/tf_graphs.py",
        "_src/compat/tf_optimizers.py",
        "_src/compat/tf_redirection.py",
        "_src/compat/tf_sessions.py",
        "_src/compat/tf_tracing.py",
        "_src/compat/tf_variables.py",
        "_src/compat/type_aliases.py",
    ],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_compat_compat_test",
    srcs = ["_src/compat/compat_test.py"],
    tags = ["core"],
    deps = [
        ":src_compat",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_diagnostics",
    srcs = [
        "_src/diagnostics/exactness/cuts.py",
        "_src/diagnostics/exactness/freeze_random_ops.py",
        "_src/diagnostics/exactness/graph_clone.py",
        "_src/diagnostics/exactness/report.py",
        "_src/diagnostics/exactness/runner.py",
        "_src/diagnostics/exactness/verdict.py",
        "_src/diagnostics/heap_trimmer.py",
        "_src/diagnostics/memory/antichain.py",
        "_src/diagnostics/memory/bfc_model.py",
        "_src/diagnostics/memory/categories.py",
        "_src/diagnostics/memory/compiled.py",
        "_src/diagnostics/memory/compiled_graph.py",
        "_src/diagnostics/memory/devices.py",
        "_src/diagnostics/memory/dry_function.py",
        "_src/diagnostics/memory/extrapolation.py",
        "_src/diagnostics/memory/gauges.py",
        "_src/diagnostics/memory/probes.py",
        "_src/diagnostics/memory/report.py",
        "_src/diagnostics/memory/schedules.py",
        "_src/diagnostics/memory/search.py",
        "_src/diagnostics/memory/simulation.py",
        "_src/diagnostics/memory/size_plan.py",
        "_src/diagnostics/memory/step_costs.py",
        "_src/diagnostics/memory/timeline.py",
        "_src/diagnostics/memory/traces.py",
        "_src/diagnostics/memory/update_estimate.py",
        "_src/diagnostics/monitoring/final_checkpoint.py",
        "_src/diagnostics/monitoring/memory_tracer.py",
        "_src/diagnostics/monitoring/progress.py",
        "_src/diagnostics/monitoring/status_log.py",
        "_src/diagnostics/monitoring/window_reader.py",
        "_src/diagnostics/samples.py",
        "_src/diagnostics/sessions.py",
    ],
    deps = [
        ":src_accumulation",
        ":src_analysis",
        ":src_compat",
        ":src_distribute",
        ":src_gradients",
        ":src_graph",
        ":src_microbatching",
        ":src_optimizers",
        ":src_reduction",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "src_diagnostics_exactness_verdict_test",
    srcs = ["_src/diagnostics/exactness/verdict_test.py"],
    tags = ["newest"],
    deps = [
        ":src_testing_exactness_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "src_diagnostics_memory_estimates_test",
    srcs = ["_src/diagnostics/memory/estimates_test.py"],
    deps = [
        ":src_diagnostics",
        ":src_graph",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "src_diagnostics_memory_schedules_test",
    srcs = ["_src/diagnostics/memory/schedules_test.py"],
    deps = [
        ":src_diagnostics",
        "//tensorflow:tensorflow_py",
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
        ":src_compat",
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
        "_src/gradients/barriers.py",
        "_src/gradients/clip_transforms.py",
        "_src/gradients/dead_branches.py",
        "_src/gradients/finiteness.py",
        "_src/gradients/gradient_ops.py",
        "_src/gradients/gradient_pairs.py",
        "_src/gradients/moments.py",
        "_src/gradients/postprocessing.py",
        "_src/gradients/weighting.py",
    ],
    deps = [
        ":src_compat",
        ":src_graph",
        ":src_utils",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_gradients_gradients_test",
    srcs = ["_src/gradients/gradients_test.py"],
    deps = [
        ":src_gradients",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "src_gradients_moments_test",
    srcs = ["_src/gradients/moments_test.py"],
    deps = [
        ":src_gradients",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "src_graph",
    srcs = [
        "_src/graph/assertions.py",
        "_src/graph/buffer_reuse.py",
        "_src/graph/control_deps.py",
        "_src/graph/control_flow.py",
        "_src/graph/cycle_guard.py",
        "_src/graph/equivalents.py",
        "_src/graph/fills.py",
        "_src/graph/fusions.py",
        "_src/graph/graph_collections.py",
        "_src/graph/locking.py",
        "_src/graph/name_scopes.py",
        "_src/graph/op_types.py",
        "_src/graph/ordering.py",
        "_src/graph/placement.py",
        "_src/graph/shared_variables.py",
        "_src/graph/split_traces.py",
        "_src/graph/tensor_sizes.py",
        "_src/graph/traversal.py",
        "_src/graph/value_sources.py",
        "_src/graph/variable_access.py",
    ],
    deps = [
        ":src_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "src_graph_graph_test",
    srcs = ["_src/graph/graph_test.py"],
    deps = [
        ":src_compat",
        ":src_graph",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "src_graph_traversal_test",
    srcs = ["_src/graph/traversal_test.py"],
    deps = [
        ":src_graph",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_keras",
    srcs = [
        "_src/keras/accumulator.py",
        "_src/keras/batch_norm.py",
        "_src/keras/compat.py",
        "_src/keras/dispatch.py",
        "_src/keras/meter.py",
        "_src/keras/sizing.py",
        "_src/keras/split_step.py",
        "_src/keras/steps.py",
    ],
    deps = [
        ":src_accumulation",
        ":src_analysis",
        ":src_checkpoint",
        ":src_compat",
        ":src_diagnostics",
        ":src_distribute",
        ":src_gradients",
        ":src_graph",
        ":src_microbatching",
        ":src_offloading",
        ":src_recompute",
        ":src_utils",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_keras_accumulator_test",
    srcs = ["_src/keras/accumulator_test.py"],
    data = glob(["_src/keras/testdata/*"]),
    tags = ["between"],
    deps = [
        ":clipping",
        ":keras_api",
        ":loss_scale",
        ":src_testing_keras_accumulation_testlib",
        ":src_testing_keras_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_keras_compat_test",
    srcs = ["_src/keras/compat_test.py"],
    tags = ["between"],
    deps = [
        ":keras_api",
        ":src_compat",
        ":src_keras",
        ":src_testing_keras_testlib",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "src_keras_sizing_test",
    srcs = ["_src/keras/sizing_test.py"],
    deps = [
        ":src_keras",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "src_keras_split_step_test",
    srcs = ["_src/keras/split_step_test.py"],
    tags = ["between"],
    deps = [
        ":keras_api",
        ":src_testing_keras_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_keras_steps_test",
    srcs = ["_src/keras/steps_test.py"],
    tags = ["between"],
    deps = [
        ":keras_api",
        ":src_microbatching",
        ":src_testing_keras_testlib",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "src_losses",
    srcs = ["_src/losses/chunked_cross_entropy.py"],
    deps = [
        ":src_analysis",
        ":src_compat",
        ":src_gradients",
        ":src_graph",
        ":src_microbatching",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "src_losses_chunked_cross_entropy_test",
    srcs = ["_src/losses/chunked_cross_entropy_test.py"],
    deps = [
        ":src_losses",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_microbatching",
    srcs = [
        "_src/microbatching/accumulators.py",
        "_src/microbatching/all_replicas.py",
        "_src/microbatching/backward.py",
        "_src/microbatching/batches.py",
        "_src/microbatching/copying.py",
        "_src/microbatching/explaining.py",
        "_src/microbatching/function_copies.py",
        "_src/microbatching/loops.py",
        "_src/microbatching/micro_batch.py",
        "_src/microbatching/modes.py",
        "_src/microbatching/planning.py",
        "_src/microbatching/replay.py",
        "_src/microbatching/rescaling.py",
        "_src/microbatching/results.py",
        "_src/microbatching/scan.py",
        "_src/microbatching/side_effects.py",
        "_src/microbatching/slicing.py",
        "_src/microbatching/splitting.py",
        "_src/microbatching/tracing.py",
        "_src/microbatching/unchecked.py",
        "_src/microbatching/v1_frames.py",
        "_src/microbatching/v2_bodies.py",
        "_src/microbatching/whole_batch.py",
        "_src/microbatching/whole_draws.py",
    ],
    deps = [
        ":src_analysis",
        ":src_compat",
        ":src_gradients",
        ":src_graph",
        ":src_utils",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "src_microbatching_microbatching_test",
    srcs = ["_src/microbatching/microbatching_test.py"],
    deps = [
        ":src_graph",
        ":src_microbatching",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "src_microbatching_splitting_test",
    srcs = ["_src/microbatching/splitting_test.py"],
    deps = [
        ":src_analysis",
        ":src_testing_fuzz_testlib",
        ":src_testing_splitting_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_offloading",
    srcs = [
        "_src/offloading/host_update.py",
        "_src/offloading/stand_in.py",
    ],
    deps = [
        ":src_compat",
        ":src_gradients",
        ":src_graph",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "src_offloading_host_update_test",
    srcs = ["_src/offloading/host_update_test.py"],
    tags = ["newest"],
    deps = [
        ":headroom",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_optimizers",
    srcs = [
        "_src/optimizers/gradient_overrides.py",
        "_src/optimizers/nesting.py",
        "_src/optimizers/scaling.py",
        "_src/optimizers/subclassing.py",
        "_src/optimizers/wrapper.py",
    ],
    deps = [
        ":src_compat",
        ":src_gradients",
        ":src_graph",
        ":src_utils",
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
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_recompute",
    srcs = [
        "_src/recompute/activations.py",
        "_src/recompute/cheap_ops.py",
        "_src/recompute/conds.py",
        "_src/recompute/delays.py",
        "_src/recompute/guards.py",
        "_src/recompute/masks.py",
        "_src/recompute/passes.py",
        "_src/recompute/plan.py",
        "_src/recompute/recomputation.py",
        "_src/recompute/rewire.py",
        "_src/recompute/savings.py",
        "_src/recompute/scopes.py",
    ],
    deps = [
        ":src_compat",
        ":src_gradients",
        ":src_graph",
        ":src_utils",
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
        ":src_diagnostics",
        ":src_recompute",
        ":src_testing_recompute_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_reduction",
    srcs = [
        "_src/reduction/arithmetic.py",
        "_src/reduction/axes.py",
        "_src/reduction/batch_axis.py",
        "_src/reduction/constants.py",
        "_src/reduction/context.py",
        "_src/reduction/divisors.py",
        "_src/reduction/guard_rules.py",
        "_src/reduction/interpreter.py",
        "_src/reduction/linear_rules.py",
        "_src/reduction/numbering.py",
        "_src/reduction/products.py",
        "_src/reduction/reading.py",
        "_src/reduction/roles.py",
        "_src/reduction/scalars.py",
        "_src/reduction/sizes.py",
        "_src/reduction/steps.py",
        "_src/reduction/subgraph.py",
        "_src/reduction/terms.py",
    ],
    deps = [
        ":src_analysis",
        ":src_compat",
        ":src_gradients",
        ":src_graph",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_reduction_reading_test",
    srcs = ["_src/reduction/reading_test.py"],
    deps = [
        ":src_reduction",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_testing_budget_testlib",
    srcs = ["_src/testing/budget_testlib.py"],
    deps = [
        ":accumulating_optimizer",
        ":peak_memory",
        ":src_diagnostics",
        ":src_graph",
        ":src_testing_recompute_testlib",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "src_testing_chunked_loss_testlib",
    srcs = ["_src/testing/chunked_loss_testlib.py"],
    deps = [
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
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
    name = "src_testing_exactness_testlib",
    srcs = ["_src/testing/exactness_testlib.py"],
    deps = [
        ":accumulation_check",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "src_testing_fuzz_testlib",
    srcs = ["_src/testing/fuzz_testlib.py"],
    deps = [
        ":src_testing_splitting_testlib",
        ":src_testing_training_testlib",
        ":src_testing_window_testlib",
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
    name = "src_testing_keras_accumulation_testlib",
    srcs = ["_src/testing/keras_accumulation_testlib.py"],
    deps = ["//third_party/py/numpy"],
)

py_library(
    name = "src_testing_keras_testlib",
    srcs = ["_src/testing/keras_testlib.py"],
    deps = [
        ":src_graph",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_testing_packing_testlib",
    srcs = ["_src/testing/packing_testlib.py"],
    deps = [
        ":packing",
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
    name = "src_testing_rules_testlib",
    srcs = ["_src/testing/rules_testlib.py"],
    deps = [
        ":src_testing_splitting_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "src_testing_splitting_testlib",
    srcs = ["_src/testing/splitting_testlib.py"],
    deps = [
        ":src_microbatching",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "src_testing_training_testlib",
    srcs = ["_src/testing/training_testlib.py"],
    deps = [
        ":src_graph",
        ":src_utils",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "src_testing_window_testlib",
    srcs = ["_src/testing/window_testlib.py"],
    deps = [
        ":src_accumulation",
        ":src_testing_training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "src_utils",
    srcs = [
        "_src/utils/arguments.py",
        "_src/utils/per_graph.py",
        "_src/utils/warn.py",
    ],
    deps = [
        ":src_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "src_utils_utils_test",
    srcs = ["_src/utils/utils_test.py"],
    deps = [
        ":src_utils",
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
        ":src_accumulation",
        ":src_compat",
        ":src_diagnostics",
        ":src_optimizers",
        ":src_utils",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "status_hook_test",
    srcs = ["status_hook_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":src_diagnostics",
        ":src_testing_training_testlib",
        ":status_hook",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)
