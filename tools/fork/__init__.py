"""The parts of tools/import_into_fork."""
