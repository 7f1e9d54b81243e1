# The library sets no upper limit on JAX or Optax, and relies on some of their names.
name: Newest JAX and Optax

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  library:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
      # The extras have upper limits, so their packages go by name.
      - run: >-
          pip install . chex equinox flax hypothesis matplotlib orbax-checkpoint platformdirs
          pytest pytest-xdist
      - run: pip install --upgrade jax optax
      # If Flax lags behind JAX, the files that do not import it still run.
      - run: pytest -n auto --continue-on-collection-errors tests/core tests/numerics tests/integration
