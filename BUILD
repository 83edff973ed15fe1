filegroup(
    name = "manual",
    srcs = [
        "CHANGELOG.md",
        "CONTRIBUTING.md",
        "README.md",
    ] + glob(["docs/*.md"]),
    visibility = ["//tensorflow:internal"],
)
