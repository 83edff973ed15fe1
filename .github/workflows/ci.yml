name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        command:
          - tools/test --all --tf newest
          - tools/test --all --tf 2.15
          - tools/test --all --tf 2.11 --config=core
          - tools/test --all --tf 2.10 --config=core
          - tools/test --all --tf 2.8 --config=core
          - tools/test --all --tf 2.3 --config=core
          - tools/test --all --tf 1.15
          - tools/test --models
          - tools/test --clients
          - tools/test --placer
          - tools/lint
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: ${{ matrix.command }}
