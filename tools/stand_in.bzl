"""Declares a repository of empty targets for an installed Python package."""

def _stand_in_impl(ctx):
    for package, names in ctx.attr.targets.items():
        ctx.file(package + "/BUILD" if package else "BUILD", "".join([
            'filegroup(name = "%s", visibility = ["//visibility:public"])\n' % name
            for name in names
        ]))

stand_in = repository_rule(
    implementation = _stand_in_impl,
    attrs = {"targets": attr.string_list_dict(doc = "The target names in each Bazel package.")},
)
