name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target:
          - lint test test-slow test-browser COVERAGE=1
          - test-sglang
          - test-vllm
          - test-deploy test-packages test-clients
          - test-environments
          - chaos CHAOS_FAULTS=14
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - name: Let the code judge's sandbox run
        if: startsWith(matrix.target, 'lint') || matrix.target == 'test-environments'
        run: |
          sudo apt-get update -q && sudo apt-get install -y -q bubblewrap
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make ${{ matrix.target }}

  hosts:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: sudo make test-hosts PYTHON="$(command -v python3)"

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: docker compose up --build --wait --scale inference=2
      - run: pip install .
      - run: python -c 'import rolloutd; print(rolloutd.Client().produce_batch(batch_size=2, train_step=1).stats)'
      - if: failure()
        run: docker compose logs
