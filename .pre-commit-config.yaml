# `pre-commit install` makes git run tools/lint before every commit.
repos:
  - repo: local
    hooks:
      - id: lint
        name: tools/lint
        entry: tools/lint
        language: system
        pass_filenames: false
        always_run: true
