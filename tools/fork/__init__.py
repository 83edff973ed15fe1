"""The modules behind tools/import_into_fork.

tools/update_build shares the modules that read Python files and BUILD files.
"""
