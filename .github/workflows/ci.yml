name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one becomes `python3`. `.ci/run` also tries the newest that it finds.
          python-version: |
            3.13
            3.11
      # The tests' compiled programs. Each run starts from the latest that were saved.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/optax-lamb-tests
          key: programs-${{ github.run_id }}
          restore-keys: programs-
      - run: .ci/run
