"""The parts of tools/import_into_fork. tools/update_build uses the readers."""
