load("//tensorflow:tensorflow.bzl", "cuda_py_test", "py_library")

package(
    default_visibility = ["//tensorflow:internal"],
    licenses = ["notice"],  # Apache 2.0
)

exports_files(["BUILD"])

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
        ":accumulator",
        ":adaptive_clipping",
        ":advice",
        ":afterwork",
        ":aliases",
        ":all_reduce",
        ":ancestry",
        ":antichain",
        ":apply",
        ":arguments",
        ":assertions",
        ":barriers",
        ":batch_norm",
        ":batches",
        ":branching",
        ":buffers",
        ":bypassed",
        ":call_stack",
        ":calls",
        ":causes",
        ":chunked_loss",
        ":clipping",
        ":collected",
        ":compat",
        ":completion",
        ":conds",
        ":copies",
        ":counters",
        ":delays",
        ":dependence",
        ":devices",
        ":dynamic_embedding",
        ":encoders",
        ":fills",
        ":findings",
        ":finiteness",
        ":fleeting",
        ":forecast",
        ":foresight",
        ":fragmentation",
        ":functional_if",
        ":fusions",
        ":global_step",
        ":gradient_ops",
        ":headroom",
        ":heap",
        ":holders",
        ":hooks",
        ":in_place",
        ":isolation",
        ":joined_sums",
        ":keras_api",
        ":keras_optimizer",
        ":layer_statistics",
        ":layout",
        ":locking",
        ":logits",
        ":loop",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":loss_scaling_gradient_tape",
        ":losses",
        ":malloc",
        ":masks",
        ":master_weights",
        ":micro_batch",
        ":micro_batch_size",
        ":microbatch",
        ":mixed_precision",
        ":mixed_precision_global_state",
        ":mixing",
        ":moving_statistics",
        ":name_tree",
        ":needs",
        ":nesting",
        ":norms",
        ":notes",
        ":one_pass",
        ":ordering",
        ":orders",
        ":overrides",
        ":owner",
        ":packing",
        ":pairs",
        ":passes",
        ":patches",
        ":peak_memory",
        ":per_example",
        ":per_graph",
        ":placement",
        ":plan",
        ":pool",
        ":precision_config",
        ":probes",
        ":progress",
        ":purposes",
        ":randomness",
        ":readback",
        ":recomputation",
        ":recompute",
        ":recomputing_optimizer",
        ":rehearsal",
        ":replicas",
        ":report",
        ":residents",
        ":restoring",
        ":reweighing",
        ":rewind",
        ":rewire",
        ":running_sums",
        ":samples",
        ":saver",
        ":savings",
        ":scaling",
        ":scopes",
        ":search",
        ":sessions",
        ":settings",
        ":shared_variables",
        ":simulation",
        ":size_plan",
        ":sizes",
        ":skip_limit",
        ":snapshots",
        ":sparse_reduce",
        ":split_step",
        ":staging",
        ":state",
        ":status",
        ":status_hook",
        ":steps",
        ":stillness",
        ":structure",
        ":subclasses",
        ":sums",
        ":tf_callers",
        ":tf_compat",
        ":tf_graphs",
        ":tf_restores",
        ":tf_tracing",
        ":tf_variables",
        ":totals",
        ":traces",
        ":transforms",
        ":trials",
        ":twin",
        ":two_passes",
        ":untaken",
        ":unweighted",
        ":update",
        ":usage",
        ":uses",
        ":verdict",
        ":warn",
        ":weighting",
        ":window",
        ":wrapper",
        ":writes",
    ],
)

py_library(
    name = "accumulating_optimizer",
    srcs = ["accumulating_optimizer.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":advice",
        ":aliases",
        ":all_reduce",
        ":loss_scale",
        ":nesting",
        ":notes",
        ":owner",
        ":pairs",
        ":replicas",
        ":scaling",
        ":settings",
        ":state",
        ":status",
        ":tf_compat",
        ":tf_graphs",
        ":tf_variables",
        ":uses",
        ":window",
        ":wrapper",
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
        ":training_testlib",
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
        ":aliases",
        ":arguments",
        ":findings",
        ":gradient_ops",
        ":samples",
        ":tf_graphs",
        ":tf_variables",
        ":twin",
        ":verdict",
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
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "accumulator",
    srcs = ["_src/keras_support/accumulator.py"],
    deps = [
        ":aliases",
        ":compat",
        ":gradient_ops",
        ":owner",
        ":pairs",
        ":replicas",
        ":settings",
        ":snapshots",
        ":status",
        ":tf_compat",
        ":tf_graphs",
        ":tf_restores",
        ":tf_variables",
        ":window",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "accumulator_test",
    size = "large",
    srcs = ["_src/keras_support/accumulator_test.py"],
    data = glob(["_src/keras_support/testdata/*"]),
    tags = ["between"],
    deps = [
        ":clipping",
        ":keras_api",
        ":keras_testlib",
        ":loss_scale",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "adaptive_clipping",
    srcs = ["adaptive_clipping.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":aliases",
        ":arguments",
        ":gradient_ops",
        ":norms",
        ":placement",
        ":tf_compat",
        ":tf_variables",
        ":transforms",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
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
    name = "advice",
    srcs = ["_src/window/advice.py"],
    deps = [
        ":afterwork",
        ":aliases",
        ":ancestry",
        ":tf_callers",
        ":tf_graphs",
        ":tf_variables",
        ":warn",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "afterwork",
    srcs = ["_src/gradients/afterwork.py"],
    deps = [
        ":aliases",
        ":gradient_ops",
        ":tf_graphs",
    ],
)

py_library(
    name = "aliases",
    srcs = ["_src/base/aliases.py"],
    deps = [
        ":tf_compat",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "all_reduce",
    srcs = ["_src/distribute/all_reduce.py"],
    deps = [
        ":aliases",
        ":branching",
        ":fills",
        ":gradient_ops",
        ":placement",
        ":replicas",
        ":tf_graphs",
        ":totals",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "all_reduce_test",
    srcs = ["_src/distribute/all_reduce_test.py"],
    deps = [
        ":all_reduce",
        ":gradient_ops",
        ":replicas",
        ":sparse_reduce",
        ":totals",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "ancestry",
    srcs = ["_src/graph/ancestry.py"],
    deps = [
        ":aliases",
        ":tf_graphs",
        ":tf_variables",
    ],
)

py_library(
    name = "antichain",
    srcs = ["_src/memory/antichain.py"],
)

py_library(
    name = "apply",
    srcs = ["_src/window/apply.py"],
    deps = [
        ":aliases",
        ":branching",
        ":global_step",
        ":ordering",
        ":pairs",
        ":replicas",
        ":tf_graphs",
        ":tf_variables",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "arguments",
    srcs = ["_src/base/arguments.py"],
)

py_library(
    name = "assertions",
    srcs = ["_src/graph/assertions.py"],
    deps = [
        ":aliases",
        ":branching",
        ":placement",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "barriers",
    srcs = ["_src/gradients/barriers.py"],
    deps = [
        ":aliases",
        ":assertions",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "base_test",
    srcs = ["_src/base/base_test.py"],
    deps = [
        ":arguments",
        ":notes",
        ":per_graph",
        ":tf_graphs",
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
        ":aliases",
        ":arguments",
        ":branching",
        ":gradient_ops",
        ":layer_statistics",
        ":tf_compat",
        ":tf_graphs",
        ":tf_variables",
        ":uses",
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
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "batches",
    srcs = ["_src/splitting/batches.py"],
    deps = [
        ":aliases",
        ":arguments",
        ":assertions",
        ":branching",
        ":placement",
        ":tf_compat",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "branching",
    srcs = ["_src/graph/branching.py"],
    deps = [
        ":aliases",
        ":functional_if",
        ":placement",
        ":tf_compat",
        ":tf_graphs",
        ":tf_variables",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "buffers",
    srcs = ["_src/window/buffers.py"],
    deps = [
        ":aliases",
        ":dynamic_embedding",
        ":fills",
        ":gradient_ops",
        ":layout",
        ":micro_batch",
        ":ordering",
        ":readback",
        ":replicas",
        ":restoring",
        ":state",
        ":sums",
        ":tf_graphs",
        ":tf_variables",
        ":totals",
        ":unweighted",
        ":weighting",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "bypassed",
    srcs = ["_src/recompute/bypassed.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":per_graph",
        ":tf_callers",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "call_stack",
    srcs = ["_src/base/call_stack.py"],
)

py_library(
    name = "calls",
    srcs = ["_src/splitting/calls.py"],
    deps = [
        ":aliases",
        ":batches",
        ":copies",
        ":isolation",
        ":shared_variables",
        ":tf_graphs",
        ":tf_tracing",
        ":tf_variables",
        ":usage",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/logging",
    ],
)

py_library(
    name = "causes",
    srcs = ["_src/checking/causes.py"],
    deps = [
        ":aliases",
        ":structure",
        ":tf_graphs",
        ":trials",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "chunked_loss",
    srcs = ["chunked_loss.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":aliases",
        ":arguments",
        ":branching",
        ":gradient_ops",
        ":logits",
        ":placement",
        ":tf_compat",
        ":tf_graphs",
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
        ":recompute_testlib",
        ":training_testlib",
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
        ":aliases",
        ":arguments",
        ":gradient_ops",
        ":transforms",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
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
    srcs = ["_src/testing/clipping_testlib.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "clipping_window_test",
    srcs = ["integration/clipping_window_test.py"],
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
    srcs = ["_src/testing/cluster_testlib.py"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "collected",
    srcs = ["_src/graph/collected.py"],
    deps = [
        ":aliases",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/logging",
    ],
)

py_library(
    name = "compat",
    srcs = ["_src/keras_support/compat.py"],
    deps = [
        ":aliases",
        ":tf_compat",
        ":tf_graphs",
    ],
)

py_library(
    name = "completion",
    srcs = ["_src/graph/completion.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":tf_callers",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "conds",
    srcs = ["_src/recompute/conds.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":masks",
        ":passes",
        ":tf_compat",
        ":tf_graphs",
        ":tf_tracing",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "conformance_test",
    size = "large",
    srcs = ["integration/conformance_test.py"],
    shard_count = 2,
    tags = ["core"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":mixed_precision",
        ":nesting",
        ":precision_config",
        ":recomputing_optimizer",
        ":training_testlib",
        ":wrapper",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "copies",
    srcs = ["_src/splitting/copies.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":gradient_ops",
        ":tf_graphs",
        ":tf_variables",
        ":warn",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "counters",
    srcs = ["_src/window/counters.py"],
    deps = [
        ":aliases",
        ":branching",
        ":finiteness",
        ":gradient_ops",
        ":notes",
        ":placement",
        ":restoring",
        ":settings",
        ":skip_limit",
        ":state",
        ":status",
        ":tf_compat",
        ":tf_graphs",
        ":tf_variables",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "delays",
    srcs = ["_src/recompute/delays.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":fusions",
        ":passes",
        ":sizes",
        ":tf_graphs",
    ],
)

py_library(
    name = "dependence",
    srcs = ["_src/splitting/dependence.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "devices",
    srcs = ["_src/memory/devices.py"],
    deps = [
        ":aliases",
        ":sessions",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "devices_test",
    srcs = ["integration/devices_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":adaptive_clipping",
        ":clipping",
        ":loss_scale_optimizer",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "drop_in_test",
    srcs = ["integration/drop_in_test.py"],
    tags = ["between"],
    deps = [
        ":loss_scale",
        ":loss_scale_optimizer",
        ":loss_scaling_gradient_tape",
        ":mixed_precision",
        ":tf_compat",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "dynamic_embedding",
    srcs = ["_src/window/dynamic_embedding.py"],
    deps = [
        ":aliases",
        ":branching",
        ":tf_compat",
        ":tf_graphs",
        ":tf_variables",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "dynamic_embedding_test",
    srcs = ["integration/dynamic_embedding_test.py"],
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

cuda_py_test(
    name = "eager_test",
    srcs = ["integration/eager_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "encoders",
    srcs = ["_src/splitting/encoders.py"],
    deps = [
        ":aliases",
        ":batches",
        ":copies",
        ":dependence",
        ":mixing",
        ":per_example",
        ":placement",
        ":randomness",
        ":tf_compat",
        ":usage",
        ":warn",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "engine_test",
    srcs = ["_src/window/engine_test.py"],
    deps = [
        ":settings",
        ":training_testlib",
        ":window",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "estimator_test",
    size = "large",
    srcs = ["integration/estimator_test.py"],
    tags = ["between"],
    deps = [
        ":accumulating_optimizer",
        ":cluster_testlib",
        ":loss_scale_optimizer",
        ":microbatch",
        ":saver",
        ":status_hook",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "exactness_test",
    size = "large",
    srcs = ["integration/exactness_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "fills",
    srcs = ["_src/graph/fills.py"],
    deps = [
        ":aliases",
        ":ordering",
        ":tf_graphs",
        ":tf_variables",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "findings",
    srcs = ["_src/checking/findings.py"],
)

py_library(
    name = "finiteness",
    srcs = ["_src/gradients/finiteness.py"],
    deps = [
        ":aliases",
        ":branching",
        ":gradient_ops",
        ":placement",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "finiteness_test",
    srcs = ["_src/gradients/finiteness_test.py"],
    deps = [
        ":finiteness",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "fleeting",
    srcs = ["_src/recompute/fleeting.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":bypassed",
        ":masks",
        ":passes",
        ":placement",
        ":sizes",
        ":tf_graphs",
        ":usage",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "forecast",
    srcs = ["_src/memory/forecast.py"],
    deps = [
        ":aliases",
        ":purposes",
        ":simulation",
        ":traces",
    ],
)

py_library(
    name = "foresight",
    srcs = ["_src/memory/foresight.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":devices",
        ":gradient_ops",
        ":purposes",
        ":simulation",
        ":tf_graphs",
        ":tf_variables",
        ":traces",
        ":usage",
    ],
)

py_library(
    name = "fragmentation",
    srcs = ["_src/memory/fragmentation.py"],
    deps = [
        ":orders",
        ":pool",
        ":purposes",
        ":traces",
    ],
)

py_library(
    name = "functional_if",
    srcs = ["_src/graph/functional_if.py"],
    deps = [
        ":aliases",
        ":placement",
        ":tf_compat",
        ":tf_graphs",
        ":tf_restores",
        ":tf_variables",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "functional_if_test",
    srcs = ["integration/functional_if_test.py"],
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
    name = "fusions",
    srcs = ["_src/graph/fusions.py"],
    deps = [
        ":aliases",
        ":placement",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "global_step",
    srcs = ["_src/window/global_step.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":branching",
        ":tf_graphs",
        ":tf_variables",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "gpu_testlib",
    srcs = ["_src/testing/gpu_testlib.py"],
    deps = [
        ":cluster_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "gradient_ops",
    srcs = ["_src/gradients/gradient_ops.py"],
    deps = [
        ":aliases",
        ":placement",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "graph_test",
    srcs = ["_src/graph/graph_test.py"],
    deps = [
        ":ancestry",
        ":assertions",
        ":branching",
        ":collected",
        ":shared_variables",
        ":training_testlib",
        ":writes",
        "//tensorflow:tensorflow_py",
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

py_library(
    name = "heap",
    srcs = ["_src/base/heap.py"],
    deps = [":aliases"],
)

py_library(
    name = "holders",
    srcs = ["_src/memory/holders.py"],
    deps = [
        ":ancestry",
        ":devices",
        ":traces",
    ],
)

py_library(
    name = "hooks",
    srcs = ["_src/keras_support/hooks.py"],
    deps = [
        ":aliases",
        ":compat",
        ":patches",
        ":tf_graphs",
        ":tf_tracing",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "horovod_test",
    srcs = ["integration/horovod_test.py"],
    tags = ["clients"],
    deps = [
        ":accumulating_optimizer",
        ":cluster_testlib",
        ":horovod_testlib",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "horovod_testlib",
    srcs = ["_src/testing/horovod_testlib.py"],
)

py_library(
    name = "in_place",
    srcs = ["_src/memory/in_place.py"],
    deps = [":traces"],
)

py_library(
    name = "isolation",
    srcs = ["_src/splitting/isolation.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":tf_variables",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "joined_sums",
    srcs = ["_src/splitting/joined_sums.py"],
    deps = [
        ":aliases",
        ":gradient_ops",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "keras_api",
    srcs = ["keras_api.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":arguments",
        ":compat",
        ":keras_optimizer",
        ":recomputation",
        ":split_step",
        ":steps",
    ],
)

py_library(
    name = "keras_optimizer",
    srcs = ["keras_optimizer.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":accumulator",
        ":aliases",
        ":compat",
        ":loss_scale",
        ":settings",
        ":status",
        ":tf_tracing",
        ":tf_variables",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "keras_placement_test",
    srcs = ["integration/keras_placement_test.py"],
    tags = ["placer"],
    deps = [
        ":gpu_testlib",
        ":headroom",
        ":keras_testlib",
        ":placement",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "keras_test",
    srcs = ["integration/keras_test.py"],
    tags = ["between"],
    deps = [
        ":cluster_testlib",
        ":headroom",
        ":keras_testlib",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "keras_testlib",
    srcs = ["_src/testing/keras_testlib.py"],
    deps = [
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "kill_test",
    srcs = ["integration/kill_test.py"],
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

cuda_py_test(
    name = "large_variables_test",
    srcs = ["integration/large_variables_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":microbatch",
        ":ordering",
        ":peak_memory",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "layer_statistics",
    srcs = ["_src/window/layer_statistics.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":gradient_ops",
        ":tf_callers",
        ":tf_graphs",
        ":usage",
    ],
)

py_library(
    name = "layout",
    srcs = ["_src/window/layout.py"],
    deps = [
        ":aliases",
        ":layer_statistics",
        ":tf_variables",
    ],
)

py_library(
    name = "locking",
    srcs = ["_src/window/locking.py"],
    deps = [
        ":aliases",
        ":branching",
        ":placement",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "logits",
    srcs = ["_src/splitting/logits.py"],
    deps = [
        ":aliases",
        ":barriers",
        ":branching",
        ":gradient_ops",
        ":mixing",
        ":tf_compat",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "loop",
    srcs = ["_src/splitting/loop.py"],
    deps = [
        ":aliases",
        ":branching",
        ":running_sums",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "loss_scale",
    srcs = ["loss_scale.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":aliases",
        ":arguments",
        ":branching",
        ":finiteness",
        ":notes",
        ":tf_compat",
        ":tf_graphs",
        ":tf_variables",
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
        ":advice",
        ":aliases",
        ":branching",
        ":collected",
        ":gradient_ops",
        ":loss_scale",
        ":nesting",
        ":notes",
        ":pairs",
        ":per_graph",
        ":replicas",
        ":restoring",
        ":scaling",
        ":state",
        ":status",
        ":subclasses",
        ":tf_compat",
        ":tf_variables",
        ":weighting",
        ":wrapper",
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
        ":training_testlib",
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
        ":training_testlib",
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
        ":aliases",
        ":gradient_ops",
        ":loss_scale",
        ":scaling",
        ":tf_compat",
        ":tf_variables",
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
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "losses",
    srcs = ["_src/memory/losses.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":samples",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "malloc",
    srcs = ["_src/memory/malloc.py"],
)

py_library(
    name = "masks",
    srcs = ["_src/recompute/masks.py"],
    deps = [
        ":aliases",
        ":branching",
        ":gradient_ops",
        ":placement",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "master_weights",
    srcs = ["master_weights.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":aliases",
        ":tf_callers",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "master_weights_test",
    srcs = ["master_weights_test.py"],
    deps = [
        ":master_weights",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "micro_batch",
    srcs = ["_src/window/micro_batch.py"],
    deps = [
        ":aliases",
        ":branching",
        ":dynamic_embedding",
        ":gradient_ops",
        ":layer_statistics",
        ":layout",
        ":pairs",
        ":placement",
        ":tf_compat",
        ":totals",
        ":weighting",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "micro_batch_size",
    srcs = ["micro_batch_size.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":aliases",
        ":arguments",
        ":gradient_ops",
        ":needs",
        ":probes",
        ":purposes",
        ":report",
        ":restoring",
        ":samples",
        ":search",
        ":sessions",
        ":size_plan",
        ":tf_graphs",
        ":tf_variables",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "micro_batch_size_test",
    srcs = ["micro_batch_size_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":ancestry",
        ":clipping",
        ":micro_batch_size",
        ":microbatch",
        ":peak_memory",
        ":recompute_testlib",
        ":recomputing_optimizer",
        ":traces",
        ":training_testlib",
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
        ":aliases",
        ":batches",
        ":one_pass",
        ":tf_compat",
        ":tf_graphs",
        ":tf_tracing",
        ":two_passes",
        ":wrapper",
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
        ":training_testlib",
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
        ":aliases",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":mixed_precision_global_state",
        ":nesting",
        ":precision_config",
        ":tf_compat",
        ":tf_variables",
        ":wrapper",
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
        ":precision_testlib",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "mixing",
    srcs = ["_src/splitting/mixing.py"],
    deps = [
        ":aliases",
        ":dependence",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "moving_statistics",
    srcs = ["_src/keras_support/moving_statistics.py"],
    deps = [
        ":aliases",
        ":compat",
        ":hooks",
        ":replicas",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "multi_worker_test",
    srcs = ["integration/multi_worker_test.py"],
    deps = [
        ":cluster_testlib",
        ":saver",
        ":sparse_reduce",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "name_tree",
    srcs = ["_src/memory/name_tree.py"],
)

py_library(
    name = "needs",
    srcs = ["_src/memory/needs.py"],
    deps = [
        ":devices",
        ":orders",
        ":purposes",
        ":traces",
    ],
)

py_library(
    name = "nesting",
    srcs = ["_src/optimizers/nesting.py"],
    deps = [
        ":aliases",
        ":call_stack",
        ":tf_compat",
        ":tf_variables",
        ":wrapper",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "norms",
    srcs = ["_src/gradients/norms.py"],
    deps = [
        ":aliases",
        ":gradient_ops",
        ":ordering",
        ":placement",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "notes",
    srcs = ["_src/base/notes.py"],
)

py_library(
    name = "one_pass",
    srcs = ["_src/splitting/one_pass.py"],
    deps = [
        ":aliases",
        ":batches",
        ":branching",
        ":calls",
        ":copies",
        ":gradient_ops",
        ":loop",
        ":pairs",
        ":per_example",
        ":untaken",
        ":weighting",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "open_ended_test",
    srcs = ["integration/open_ended_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":ancestry",
        ":cluster_testlib",
        ":loss_scale_optimizer",
        ":status_hook",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "ordering",
    srcs = ["_src/graph/ordering.py"],
    deps = [
        ":aliases",
        ":branching",
        ":fusions",
        ":tf_graphs",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "orders",
    srcs = ["_src/memory/orders.py"],
    deps = [
        ":ancestry",
        ":antichain",
        ":holders",
        ":pool",
        ":traces",
    ],
)

cuda_py_test(
    name = "orders_test",
    srcs = ["_src/memory/orders_test.py"],
    deps = [
        ":antichain",
        ":needs",
        ":orders",
        ":purposes",
        ":traces",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "overlap_test",
    srcs = ["integration/overlap_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale_optimizer",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "overrides",
    srcs = ["_src/optimizers/overrides.py"],
    deps = [
        ":afterwork",
        ":aliases",
        ":ancestry",
        ":gradient_ops",
        ":tf_graphs",
    ],
)

py_library(
    name = "owner",
    srcs = ["_src/window/owner.py"],
    deps = [
        ":restoring",
        ":state",
        ":tf_graphs",
        ":tf_restores",
    ],
)

py_library(
    name = "packing",
    srcs = ["packing.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":aliases",
        ":arguments",
        ":tf_compat",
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
    name = "pairs",
    srcs = ["_src/gradients/pairs.py"],
    deps = [
        ":aliases",
        ":gradient_ops",
        ":tf_variables",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "parameter_server_test",
    srcs = ["integration/parameter_server_test.py"],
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
    name = "passes",
    srcs = ["_src/recompute/passes.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":tf_graphs",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "patches",
    srcs = ["_src/keras_support/patches.py"],
    deps = [":tf_tracing"],
)

py_library(
    name = "peak_memory",
    srcs = ["peak_memory.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":aliases",
        ":devices",
        ":report",
        ":sessions",
        ":traces",
    ],
)

cuda_py_test(
    name = "peak_memory_test",
    srcs = ["peak_memory_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":microbatch",
        ":peak_memory",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "per_example",
    srcs = ["_src/splitting/per_example.py"],
    deps = [
        ":aliases",
        ":batches",
        ":placement",
        ":tf_compat",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "per_graph",
    srcs = ["_src/base/per_graph.py"],
    deps = [
        ":aliases",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "placement",
    srcs = ["_src/graph/placement.py"],
    deps = [
        ":aliases",
        ":tf_compat",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "placement_test",
    srcs = ["integration/placement_test.py"],
    shard_count = 2,
    tags = ["placer"],
    deps = [
        ":gpu_testlib",
        ":headroom",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "plan",
    srcs = ["_src/recompute/plan.py"],
    deps = [
        ":sizes",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "plan_test",
    srcs = ["_src/recompute/plan_test.py"],
    deps = [
        ":plan",
        ":sizes",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:absltest",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "pool",
    srcs = ["_src/memory/pool.py"],
    deps = [":traces"],
)

cuda_py_test(
    name = "pool_test",
    srcs = ["_src/memory/pool_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":micro_batch_size",
        ":pool",
        ":recompute_testlib",
        ":traces",
        ":training_testlib",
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
        ":aliases",
        ":arguments",
        ":tf_compat",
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
        ":precision_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "precision_testlib",
    srcs = ["_src/testing/precision_testlib.py"],
    deps = [
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "probes",
    srcs = ["_src/memory/probes.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":devices",
        ":foresight",
        ":gradient_ops",
        ":in_place",
        ":losses",
        ":residents",
        ":samples",
        ":sessions",
        ":simulation",
        ":traces",
        ":usage",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "progress",
    srcs = ["_src/window/progress.py"],
    deps = [
        ":aliases",
        ":replicas",
        ":tf_compat",
        ":tf_graphs",
        ":window",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "purposes",
    srcs = ["_src/memory/purposes.py"],
    deps = [
        ":aliases",
        ":residents",
        ":tf_variables",
        ":traces",
    ],
)

py_library(
    name = "randomness",
    srcs = ["_src/splitting/randomness.py"],
    deps = [
        ":aliases",
        ":placement",
        ":tf_compat",
        ":tf_graphs",
        ":tf_tracing",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "readback",
    srcs = ["_src/window/readback.py"],
    deps = [
        ":aliases",
        ":branching",
        ":placement",
        ":settings",
        ":tf_graphs",
        ":weighting",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "recomputation",
    srcs = ["_src/recompute/recomputation.py"],
    deps = [
        ":aliases",
        ":arguments",
        ":completion",
        ":delays",
        ":fleeting",
        ":fusions",
        ":gradient_ops",
        ":masks",
        ":passes",
        ":plan",
        ":rewire",
        ":savings",
        ":scopes",
        ":sizes",
        ":tf_graphs",
        ":usage",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "recomputation_test",
    srcs = ["_src/recompute/recomputation_test.py"],
    deps = [
        ":recomputation",
        ":report",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "recompute",
    srcs = ["recompute.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":aliases",
        ":recomputation",
        ":scopes",
        ":tf_compat",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "recompute_graphs_test",
    srcs = ["integration/recompute_graphs_test.py"],
    deps = [
        ":masks",
        ":microbatch",
        ":recompute",
        ":recompute_testlib",
        ":recomputing_optimizer",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "recompute_plan_test",
    srcs = ["integration/recompute_plan_test.py"],
    deps = [
        ":recompute",
        ":recompute_testlib",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "recompute_rewire_test",
    srcs = ["integration/recompute_rewire_test.py"],
    deps = [
        ":ancestry",
        ":recomputation",
        ":recompute",
        ":recompute_testlib",
        ":recomputing_optimizer",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "recompute_test",
    srcs = ["recompute_test.py"],
    deps = [
        ":recomputation",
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
    srcs = ["_src/testing/recompute_testlib.py"],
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
    visibility = ["//visibility:public"],
    deps = [
        ":aliases",
        ":recomputation",
        ":wrapper",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "refusal_test",
    srcs = ["integration/refusal_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":training_testlib",
        ":wrapper",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "rehearsal",
    srcs = ["_src/keras_support/rehearsal.py"],
    deps = [
        ":afterwork",
        ":aliases",
        ":ancestry",
        ":compat",
        ":dependence",
        ":hooks",
        ":mixing",
        ":moving_statistics",
        ":patches",
        ":reweighing",
        ":tf_graphs",
        ":tf_tracing",
        ":tf_variables",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "rehearsal_test",
    srcs = ["_src/keras_support/rehearsal_test.py"],
    tags = ["between"],
    deps = [
        ":keras_api",
        ":keras_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "replicas",
    srcs = ["_src/distribute/replicas.py"],
    deps = [
        ":aliases",
        ":branching",
        ":gradient_ops",
        ":placement",
        ":sparse_reduce",
        ":tf_compat",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "replicas_test",
    srcs = ["integration/replicas_test.py"],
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
    name = "report",
    srcs = ["_src/memory/report.py"],
    deps = [
        ":aliases",
        ":devices",
        ":name_tree",
        ":purposes",
        ":residents",
        ":traces",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "residents",
    srcs = ["_src/memory/residents.py"],
    deps = [
        ":aliases",
        ":devices",
        ":fills",
        ":ordering",
        ":traces",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "restore_test",
    srcs = ["integration/restore_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":saver",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "restoring",
    srcs = ["_src/window/restoring.py"],
    deps = [
        ":aliases",
        ":tf_graphs",
        ":tf_restores",
        ":tf_variables",
        ":unweighted",
        ":warn",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/logging",
    ],
)

py_library(
    name = "reweighing",
    srcs = ["_src/splitting/reweighing.py"],
    deps = [
        ":aliases",
        ":dependence",
        ":mixing",
        ":tf_tracing",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "rewind",
    srcs = ["_src/splitting/rewind.py"],
    deps = [
        ":aliases",
        ":tf_tracing",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "rewire",
    srcs = ["_src/recompute/rewire.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":bypassed",
        ":conds",
        ":fusions",
        ":masks",
        ":passes",
        ":placement",
        ":plan",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "running_sums",
    srcs = ["_src/splitting/running_sums.py"],
    deps = [
        ":aliases",
        ":fills",
        ":gradient_ops",
        ":purposes",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "samples",
    srcs = ["_src/graph/samples.py"],
    deps = [
        ":aliases",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "saver",
    srcs = ["saver.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":aliases",
        ":restoring",
        ":tf_restores",
        ":tf_variables",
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
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "savings",
    srcs = ["_src/recompute/savings.py"],
    deps = [
        ":aliases",
        ":passes",
        ":plan",
        ":sizes",
        ":warn",
    ],
)

py_library(
    name = "scaling",
    srcs = ["_src/optimizers/scaling.py"],
    deps = [
        ":aliases",
        ":gradient_ops",
        ":overrides",
        ":tf_graphs",
        ":warn",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "scopes",
    srcs = ["_src/recompute/scopes.py"],
    deps = [
        ":aliases",
        ":sizes",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "search",
    srcs = ["_src/memory/search.py"],
    deps = [
        ":aliases",
        ":forecast",
        ":fragmentation",
        ":needs",
        ":probes",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "sessions",
    srcs = ["_src/base/sessions.py"],
    deps = [
        ":aliases",
        ":tf_graphs",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "settings",
    srcs = ["_src/window/settings.py"],
    deps = [
        ":aliases",
        ":all_reduce",
        ":arguments",
        ":assertions",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "shared_variables",
    srcs = ["_src/graph/shared_variables.py"],
    deps = [
        ":aliases",
        ":tf_graphs",
        ":tf_variables",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "simulation",
    srcs = ["_src/memory/simulation.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":devices",
        ":in_place",
        ":orders",
        ":tf_graphs",
        ":traces",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "size_plan",
    srcs = ["_src/memory/size_plan.py"],
    deps = [
        ":aliases",
        ":purposes",
        ":report",
        ":traces",
    ],
)

py_library(
    name = "sizes",
    srcs = ["_src/recompute/sizes.py"],
    deps = [
        ":aliases",
        ":conds",
        ":masks",
        ":passes",
        ":tf_graphs",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "skip_limit",
    srcs = ["_src/window/skip_limit.py"],
    deps = [
        ":aliases",
        ":tf_callers",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "snapshots",
    srcs = ["_src/window/snapshots.py"],
    deps = [
        ":aliases",
        ":buffers",
        ":gradient_ops",
        ":restoring",
        ":state",
        ":tf_variables",
        ":unweighted",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "sparse_reduce",
    srcs = ["_src/distribute/sparse_reduce.py"],
    deps = [
        ":aliases",
        ":gradient_ops",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "split_step",
    srcs = ["_src/keras_support/split_step.py"],
    deps = [
        ":aliases",
        ":batches",
        ":branching",
        ":compat",
        ":hooks",
        ":joined_sums",
        ":moving_statistics",
        ":patches",
        ":randomness",
        ":rehearsal",
        ":reweighing",
        ":tf_tracing",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "split_step_test",
    size = "large",
    srcs = ["_src/keras_support/split_step_test.py"],
    tags = ["between"],
    deps = [
        ":chunked_loss",
        ":keras_api",
        ":keras_testlib",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "splitting_in_functions_test",
    srcs = ["integration/splitting_in_functions_test.py"],
    tags = ["between"],
    deps = [
        ":keras_testlib",
        ":microbatch",
        ":recomputing_optimizer",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "splitting_test",
    srcs = ["_src/splitting/splitting_test.py"],
    deps = [
        ":batches",
        ":isolation",
        ":one_pass",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "stacking_test",
    srcs = ["integration/stacking_test.py"],
    tags = ["between"],
    deps = [
        ":accumulating_optimizer",
        ":clipping",
        ":loss_scale_optimizer",
        ":mixed_precision",
        ":precision_config",
        ":recomputing_optimizer",
        ":status_hook",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "staging",
    srcs = ["_src/window/staging.py"],
    deps = [
        ":aliases",
        ":branching",
        ":gradient_ops",
        ":ordering",
        ":placement",
    ],
)

py_library(
    name = "state",
    srcs = ["_src/window/state.py"],
    deps = [
        ":aliases",
        ":branching",
        ":replicas",
        ":restoring",
        ":tf_compat",
        ":tf_graphs",
        ":tf_restores",
        ":tf_variables",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "status",
    srcs = ["_src/window/status.py"],
    deps = [
        ":aliases",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "status_hook",
    srcs = ["status_hook.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":advice",
        ":aliases",
        ":ancestry",
        ":arguments",
        ":branching",
        ":malloc",
        ":nesting",
        ":placement",
        ":progress",
        ":report",
        ":status",
        ":tf_callers",
        ":tf_graphs",
        ":tf_variables",
        ":traces",
        ":uses",
        ":wrapper",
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
        ":progress",
        ":status_hook",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "step_count_test",
    srcs = ["integration/step_count_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":branching",
        ":global_step",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "steps",
    srcs = ["_src/keras_support/steps.py"],
    deps = [
        ":aliases",
        ":compat",
        ":hooks",
        ":patches",
        ":recomputation",
        ":split_step",
        ":tf_graphs",
        ":tf_tracing",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "steps_test",
    srcs = ["_src/keras_support/steps_test.py"],
    tags = ["between"],
    deps = [
        ":hooks",
        ":keras_api",
        ":keras_testlib",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "stillness",
    srcs = ["_src/checking/stillness.py"],
    deps = ["//tensorflow:tensorflow_py"],
)

py_library(
    name = "structure",
    srcs = ["_src/checking/structure.py"],
    deps = [
        ":aliases",
        ":dependence",
        ":mixing",
        ":samples",
        ":stillness",
        ":tf_graphs",
        ":twin",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "subclasses",
    srcs = ["_src/base/subclasses.py"],
)

py_library(
    name = "sums",
    srcs = ["_src/window/sums.py"],
    deps = [
        ":aliases",
        ":branching",
        ":fills",
        ":gradient_ops",
        ":placement",
        ":restoring",
        ":state",
        ":tf_compat",
        ":tf_graphs",
        ":tf_variables",
        ":untaken",
        ":weighting",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "tf_callers",
    srcs = ["_src/base/tf_callers.py"],
    deps = [
        ":aliases",
        ":call_stack",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "tf_compat",
    srcs = ["_src/base/tf_compat.py"],
    deps = ["//tensorflow:tensorflow_py"],
)

py_library(
    name = "tf_graphs",
    srcs = ["_src/base/tf_graphs.py"],
    deps = [
        ":aliases",
        ":heap",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "tf_restores",
    srcs = ["_src/base/tf_restores.py"],
    deps = [
        ":aliases",
        ":call_stack",
        ":tf_compat",
        ":tf_variables",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "tf_tracing",
    srcs = ["_src/base/tf_tracing.py"],
    deps = [
        ":aliases",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "tf_variables",
    srcs = ["_src/base/tf_variables.py"],
    deps = [
        ":aliases",
        ":heap",
        ":tf_compat",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "thresholds_test",
    size = "large",
    srcs = ["integration/thresholds_test.py"],
    deps = [
        ":finiteness",
        ":headroom",
        ":keras_testlib",
        ":masks",
        ":ordering",
        ":plan",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "totals",
    srcs = ["_src/gradients/totals.py"],
    deps = [
        ":aliases",
        ":gradient_ops",
    ],
)

py_library(
    name = "traces",
    srcs = ["_src/memory/traces.py"],
    deps = [
        ":aliases",
        ":malloc",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "traces_test",
    srcs = ["_src/memory/traces_test.py"],
    deps = [
        ":malloc",
        ":name_tree",
        ":report",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "training_testlib",
    srcs = ["_src/testing/training_testlib.py"],
    deps = [
        ":warn",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "transforms",
    srcs = ["_src/gradients/transforms.py"],
    deps = [
        ":aliases",
        ":gradient_ops",
        ":norms",
        ":tf_variables",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "trials",
    srcs = ["_src/checking/trials.py"],
    deps = [
        ":aliases",
        ":gradient_ops",
        ":samples",
        ":twin",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "twin",
    srcs = ["_src/checking/twin.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":samples",
        ":sessions",
        ":stillness",
        ":tf_variables",
        ":usage",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "two_calls_test",
    srcs = ["integration/two_calls_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":batch_norm",
        ":master_weights",
        ":microbatch",
        ":precision_config",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

cuda_py_test(
    name = "two_pass_test",
    srcs = ["integration/two_pass_test.py"],
    tags = ["between"],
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
    name = "two_passes",
    srcs = ["_src/splitting/two_passes.py"],
    deps = [
        ":aliases",
        ":barriers",
        ":batches",
        ":branching",
        ":calls",
        ":encoders",
        ":gradient_ops",
        ":loop",
        ":nesting",
        ":pairs",
        ":per_example",
        ":randomness",
        ":rewind",
        ":scaling",
        ":tf_graphs",
        ":untaken",
        ":usage",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "untaken",
    srcs = ["_src/gradients/untaken.py"],
    deps = [
        ":aliases",
        ":gradient_ops",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "unweighted",
    srcs = ["_src/window/unweighted.py"],
    deps = [
        ":aliases",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "update",
    srcs = ["_src/window/update.py"],
    deps = [
        ":aliases",
        ":all_reduce",
        ":apply",
        ":branching",
        ":buffers",
        ":collected",
        ":counters",
        ":dynamic_embedding",
        ":fills",
        ":finiteness",
        ":gradient_ops",
        ":layout",
        ":ordering",
        ":settings",
        ":staging",
        ":status",
        ":tf_compat",
        ":tf_variables",
        ":totals",
        ":transforms",
        ":weighting",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "usage",
    srcs = ["_src/graph/usage.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":tf_graphs",
        ":tf_tracing",
        ":tf_variables",
        ":writes",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "uses",
    srcs = ["_src/window/uses.py"],
    deps = [
        ":aliases",
        ":branching",
        ":layer_statistics",
        ":per_graph",
        ":scaling",
        ":status",
        ":tf_graphs",
        ":window",
        ":wrapper",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "verdict",
    srcs = ["_src/checking/verdict.py"],
    deps = [
        ":aliases",
        ":causes",
        ":findings",
        ":gradient_ops",
        ":samples",
        ":structure",
        ":trials",
        ":twin",
        ":usage",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "verdict_test",
    srcs = ["_src/checking/verdict_test.py"],
    deps = [
        ":accumulation_check",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "warn",
    srcs = ["_src/base/warn.py"],
    deps = [
        ":per_graph",
        "//tensorflow:tensorflow_py",
    ],
)

py_library(
    name = "weighting",
    srcs = ["_src/gradients/weighting.py"],
    deps = [
        ":aliases",
        ":ancestry",
        ":assertions",
        ":gradient_ops",
        ":placement",
        ":warn",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

cuda_py_test(
    name = "weighting_test",
    srcs = ["_src/gradients/weighting_test.py"],
    deps = [
        ":gradient_ops",
        ":norms",
        ":totals",
        ":training_testlib",
        ":weighting",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "window",
    srcs = ["_src/window/window.py"],
    deps = [
        ":aliases",
        ":all_reduce",
        ":apply",
        ":branching",
        ":buffers",
        ":collected",
        ":counters",
        ":dynamic_embedding",
        ":functional_if",
        ":global_step",
        ":layer_statistics",
        ":layout",
        ":locking",
        ":micro_batch",
        ":readback",
        ":replicas",
        ":scaling",
        ":settings",
        ":shared_variables",
        ":snapshots",
        ":state",
        ":status",
        ":tf_graphs",
        ":tf_restores",
        ":tf_variables",
        ":unweighted",
        ":update",
        "//tensorflow:tensorflow_py",
        "@absl_py//absl/logging",
    ],
)

cuda_py_test(
    name = "window_test",
    srcs = ["integration/window_test.py"],
    deps = [
        ":accumulating_optimizer",
        ":loss_scale",
        ":loss_scale_optimizer",
        ":recomputing_optimizer",
        ":saver",
        ":training_testlib",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
        "@absl_py//absl/testing:parameterized",
    ],
)

py_library(
    name = "wrapper",
    srcs = ["_src/optimizers/wrapper.py"],
    deps = [
        ":aliases",
        ":fills",
        ":notes",
        ":subclasses",
        ":tf_compat",
        ":tf_variables",
        ":warn",
        "//tensorflow:tensorflow_py",
    ],
)

cuda_py_test(
    name = "wrapper_test",
    srcs = ["_src/optimizers/wrapper_test.py"],
    deps = [
        ":nesting",
        ":scaling",
        ":training_testlib",
        ":wrapper",
        "//tensorflow:tensorflow_py",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "writes",
    srcs = ["_src/graph/writes.py"],
    deps = [
        ":aliases",
        ":tf_graphs",
        "//tensorflow:tensorflow_py",
    ],
)
