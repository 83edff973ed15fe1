"""A repository whose targets stand for a package that Python has installed."""

def _impl(ctx):
    for package, names in ctx.attr.targets.items():
        ctx.file(package + "/BUILD" if package else "BUILD", "".join([
            'filegroup(name = "%s", visibility = ["//visibility:public"])\n' % name
            for name in names
        ]))

stand_in = repository_rule(
    implementation = _impl,
    attrs = {"targets": attr.string_list_dict(doc = "The names in each package.")},
)
