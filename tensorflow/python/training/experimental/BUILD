load("//tensorflow:tensorflow.bzl", "cuda_py_test", "py_test")

package(
    default_visibility = ["//tensorflow:internal"],
    licenses = ["notice"],  # Apache 2.0
)

filegroup(
    name = "all_files",
    srcs = glob(["*.py"]) + ["BUILD"],
)

# The whole package, as users import it.
py_library(
    name = "tf_headroom",
    srcs = ["__init__.py"],
    data = ["py.typed"],
    deps = [
        ":accumulating_optimizer",
        ":adaptive_clipping",
        ":batch_norm",
        ":clipping",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":loss_scaling_gradient_tape",
        ":master_weights",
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

py_library(
    name = "accumulating_optimizer",
    srcs = ["accumulating_optimizer.py"],
    deps = [
        ":arguments",
        ":branching",
        ":gradient_ops",
        ":intake",
        ":loss_scale",
        ":per_graph",
        ":replicas",
        ":reports",
        ":scaling",
        ":stack",
        ":state",
        ":step_count",
        ":tallies",
        ":tf_compat",
        ":window",
        ":wrapper",
        "//tensorflow:tensorflow_py",
    ],
)

py_test(
    name = "accumulating_optimizer_test",
    srcs = ["accumulating_optimizer_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "adaptive_clipping",
    srcs = ["adaptive_clipping.py"],
    deps = [
        ":arguments",
        ":clipping",
        ":gradient_ops",
        ":norms",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "adaptive_clipping_test",
    srcs = ["adaptive_clipping_test.py"],
    deps = [
        ":adaptive_clipping",
        ":clipping_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "ancestry",
    srcs = ["ancestry.py"],
    deps = ["//tensorflow:tensorflow_py"],
)

py_library(
    name = "arguments",
    srcs = ["arguments.py"],
)

py_library(
    name = "batch_norm",
    srcs = ["batch_norm.py"],
    deps = [
        ":arguments",
        ":branching",
        ":gradient_ops",
        ":stack",
        ":tallies",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "batch_norm_test",
    srcs = ["batch_norm_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":batch_norm",
        ":loss_scale_optimizer",
        ":mixed_precision",
        ":recomputing_optimizer",
        ":saver",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "branching",
    srcs = ["branching.py"],
    deps = [
        ":functional_if",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "buffers",
    srcs = ["buffers.py"],
    deps = [
        ":dynamic_embedding",
        ":gradient_ops",
        ":intake",
        ":replicas",
        ":state",
        ":sums",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "callbacks",
    srcs = ["callbacks.py"],
    deps = [
        ":branching",
        ":gradient_ops",
        ":intake",
        ":replicas",
        ":step_count",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "clipping",
    srcs = ["clipping.py"],
    deps = [
        ":arguments",
        ":gradient_ops",
        ":norms",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_test(
    name = "clipping_test",
    srcs = ["clipping_test.py"],
    deps = [
        ":clipping",
        ":clipping_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "clipping_testlib",
    srcs = ["clipping_testlib.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "clipping_window_test",
    srcs = ["clipping_window_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":adaptive_clipping",
        ":clipping",
        ":clipping_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "cluster_testlib",
    srcs = ["cluster_testlib.py"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "conformance_test",
    size = "large",
    srcs = ["conformance_test.py"],
    shard_count = 2,
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":recomputing_optimizer",
        ":stack",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "dynamic_embedding",
    srcs = ["dynamic_embedding.py"],
    deps = [
        ":branching",
        ":gradient_ops",
        ":stack",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_test(
    name = "dynamic_embedding_test",
    srcs = ["dynamic_embedding_test.py"],
    tags = ["clients"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":cluster_testlib",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_test(
    name = "eager_test",
    srcs = ["eager_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_test(
    name = "estimator_test",
    size = "large",
    srcs = ["estimator_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":cluster_testlib",
        ":loss_scale_optimizer",
        ":saver",
        ":status_hook",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_test(
    name = "exactness_test",
    size = "large",
    srcs = ["exactness_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "exchange",
    srcs = ["exchange.py"],
    deps = [
        ":branching",
        ":gradient_ops",
        ":replicas",
        ":state",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "finiteness",
    srcs = ["finiteness.py"],
    deps = [
        ":branching",
        ":gradient_ops",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "finiteness_test",
    srcs = ["finiteness_test.py"],
    deps = [
        ":finiteness",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "functional_if",
    srcs = ["functional_if.py"],
    deps = [
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_test(
    name = "functional_if_test",
    srcs = ["functional_if_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":branching",
        ":loss_scale",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "gradient_ops",
    srcs = ["gradient_ops.py"],
    deps = [
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_test(
    name = "horovod_test",
    srcs = ["horovod_test.py"],
    tags = ["clients"],
    deps = [
        ":accumulating_optimizer",
        ":cluster_testlib",
        ":horovod_testlib",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "horovod_testlib",
    srcs = ["horovod_testlib.py"],
)

py_library(
    name = "intake",
    srcs = ["intake.py"],
    deps = [
        ":arguments",
        ":branching",
        ":dynamic_embedding",
        ":gradient_ops",
        ":tallies",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "kill_test",
    srcs = ["kill_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":cluster_testlib",
        ":loss_scale",
        ":saver",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "ledger",
    srcs = ["ledger.py"],
    deps = [
        ":branching",
        ":gradient_ops",
        ":loss_scale",
        ":reports",
        ":restoring",
        ":state",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "loss_scale",
    srcs = ["loss_scale.py"],
    deps = [
        ":arguments",
        ":branching",
        ":finiteness",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@six_archive//:six",
    ],
)

py_library(
    name = "loss_scale_optimizer",
    srcs = ["loss_scale_optimizer.py"],
    deps = [
        ":branching",
        ":gradient_ops",
        ":intake",
        ":loss_scale",
        ":per_graph",
        ":replicas",
        ":reports",
        ":restoring",
        ":scaling",
        ":stack",
        ":tf_compat",
        ":wrapper",
        "//tensorflow:tensorflow_py",
    ],
)

py_test(
    name = "loss_scale_optimizer_test",
    srcs = ["loss_scale_optimizer_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_test(
    name = "loss_scale_test",
    srcs = ["loss_scale_test.py"],
    deps = [
        ":loss_scale",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "loss_scaling_gradient_tape",
    srcs = ["loss_scaling_gradient_tape.py"],
    deps = [
        ":gradient_ops",
        ":loss_scale",
        ":scaling",
        ":tf_compat",
        ":writes",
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
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "master_weights",
    srcs = ["master_weights.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "master_weights_test",
    srcs = ["master_weights_test.py"],
    deps = [
        ":master_weights",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "microbatch",
    srcs = ["microbatch.py"],
    deps = [
        ":ancestry",
        ":arguments",
        ":branching",
        ":gradient_ops",
        ":intake",
        ":pieces",
        ":shared_variables",
        ":sums",
        ":tf_compat",
        ":wrapper",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/logging",
    ],
)

py_test(
    name = "microbatch_test",
    srcs = ["microbatch_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":microbatch",
        ":recomputing_optimizer",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "mixed_precision",
    srcs = ["mixed_precision.py"],
    deps = [
        ":loss_scale_optimizer",
        ":mixed_precision_global_state",
        ":precision_config",
        ":stack",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "mixed_precision_global_state",
    srcs = ["mixed_precision_global_state.py"],
)

cuda_py_test(
    name = "mixed_precision_global_state_test",
    srcs = ["mixed_precision_global_state_test.py"],
    deps = [
        ":mixed_precision_global_state",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "mixed_precision_test",
    srcs = ["mixed_precision_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":mixed_precision",
        ":mixed_precision_global_state",
        ":precision_testlib",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_test(
    name = "multi_worker_test",
    srcs = ["multi_worker_test.py"],
    deps = [
        ":cluster_testlib",
        ":row_exchange",
        ":saver",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "norms",
    srcs = ["norms.py"],
    deps = [
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "packing",
    srcs = ["packing.py"],
    deps = [
        ":arguments",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "packing_test",
    srcs = ["packing_test.py"],
    deps = [
        ":packing",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_test(
    name = "parameter_server_test",
    srcs = ["parameter_server_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":cluster_testlib",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "peak_memory",
    srcs = ["peak_memory.py"],
    deps = ["//tensorflow:tensorflow_py"],
)

py_test(
    name = "peak_memory_test",
    srcs = ["peak_memory_test.py"],
    deps = [
        ":peak_memory",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "per_graph",
    srcs = ["per_graph.py"],
    deps = [
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "pieces",
    srcs = ["pieces.py"],
    deps = [
        ":ancestry",
        ":branching",
        ":tf_compat",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "precision_config",
    srcs = ["precision_config.py"],
    deps = [
        ":arguments",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "precision_config_test",
    srcs = ["precision_config_test.py"],
    deps = [
        ":loss_scale_optimizer",
        ":mixed_precision_global_state",
        ":precision_config",
        ":precision_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "precision_testlib",
    srcs = ["precision_testlib.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "recompute",
    srcs = ["recompute.py"],
    deps = [
        ":arguments",
        ":gradient_ops",
        ":recompute_graph",
        ":recompute_plan",
        ":recompute_rewire",
        ":recompute_sizes",
        ":tf_compat",
        ":writes",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/logging",
    ],
)

py_library(
    name = "recompute_graph",
    srcs = ["recompute_graph.py"],
    deps = [
        ":ancestry",
        ":tf_compat",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "recompute_plan",
    srcs = ["recompute_plan.py"],
    deps = [
        ":recompute_sizes",
        "//third_party/py/numpy",
    ],
)

py_test(
    name = "recompute_plan_test",
    srcs = ["recompute_plan_test.py"],
    deps = [
        ":recompute",
        ":recompute_testlib",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "recompute_rewire",
    srcs = ["recompute_rewire.py"],
    deps = [
        ":recompute_graph",
        ":recompute_plan",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_test(
    name = "recompute_rewire_test",
    srcs = ["recompute_rewire_test.py"],
    deps = [
        ":ancestry",
        ":recompute",
        ":recompute_testlib",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "recompute_sizes",
    srcs = ["recompute_sizes.py"],
    deps = [
        ":recompute_graph",
        ":tf_compat",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_test(
    name = "recompute_test",
    srcs = ["recompute_test.py"],
    deps = [
        ":recompute",
        ":recompute_testlib",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "recompute_testlib",
    srcs = ["recompute_testlib.py"],
    deps = [
        ":peak_memory",
        ":recompute",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "recomputing_optimizer",
    srcs = ["recomputing_optimizer.py"],
    deps = [
        ":gradient_ops",
        ":recompute",
        ":wrapper",
        "//tensorflow:tensorflow_py",
    ],
)

py_test(
    name = "refusal_test",
    srcs = ["refusal_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "replicas",
    srcs = ["replicas.py"],
    deps = [
        ":branching",
        ":gradient_ops",
        ":row_exchange",
        ":stack",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "replicas_test",
    srcs = ["replicas_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "reports",
    srcs = ["reports.py"],
    deps = [
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "restoring",
    srcs = ["restoring.py"],
    deps = [
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "row_exchange",
    srcs = ["row_exchange.py"],
    deps = [
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "saver",
    srcs = ["saver.py"],
    deps = [
        ":restoring",
        ":state",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/logging",
    ],
)

py_test(
    name = "saver_test",
    srcs = ["saver_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":recomputing_optimizer",
        ":saver",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "scaling",
    srcs = ["scaling.py"],
    deps = [
        ":gradient_ops",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "shared_variables",
    srcs = ["shared_variables.py"],
    deps = [
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "stack",
    srcs = ["stack.py"],
    deps = [
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "state",
    srcs = ["state.py"],
    deps = [
        ":branching",
        ":replicas",
        ":restoring",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "status_hook",
    srcs = ["status_hook.py"],
    deps = [
        ":ancestry",
        ":arguments",
        ":branching",
        ":peak_memory",
        ":stack",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/logging",
    ],
)

py_test(
    name = "status_hook_test",
    srcs = ["status_hook_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":status_hook",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "step_count",
    srcs = ["step_count.py"],
    deps = [
        ":ancestry",
        ":branching",
        ":tf_compat",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_test(
    name = "step_count_test",
    srcs = ["step_count_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":branching",
        ":step_count",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "sums",
    srcs = ["sums.py"],
    deps = [
        ":branching",
        ":gradient_ops",
        ":state",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "tallies",
    srcs = ["tallies.py"],
    deps = [
        ":ancestry",
        ":gradient_ops",
        ":tf_compat",
    ],
)

py_library(
    name = "tf_compat",
    srcs = ["tf_compat.py"],
    deps = ["//tensorflow:tensorflow_py"],
)

py_library(
    name = "training_testlib",
    srcs = ["training_testlib.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "turns",
    srcs = ["turns.py"],
    deps = [
        ":branching",
        ":replicas",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "window",
    srcs = ["window.py"],
    deps = [
        ":branching",
        ":buffers",
        ":callbacks",
        ":dynamic_embedding",
        ":exchange",
        ":finiteness",
        ":gradient_ops",
        ":intake",
        ":ledger",
        ":replicas",
        ":shared_variables",
        ":state",
        ":sums",
        ":tf_compat",
        ":turns",
        ":wrapper",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/logging",
    ],
)

py_test(
    name = "window_test",
    srcs = ["window_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "wrapper",
    srcs = ["wrapper.py"],
    deps = [
        ":gradient_ops",
        ":stack",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/logging",
    ],
)

py_library(
    name = "writes",
    srcs = ["writes.py"],
    deps = [
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)
