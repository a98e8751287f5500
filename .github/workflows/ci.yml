name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.head_ref || github.sha }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # the latency gate needs the base commit
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/setup-node@v7
        with:
          node-version: 26 # for the example in JavaScript
      - uses: actions/cache@v6
        with:
          path: ~/.cache/huggingface
          key: SmolLM2-135M
      - run: make install
      - run: make lint
      - run: make test
      - run: .venv/bin/pytest -m unit
      - run: .venv/bin/pytest parity/ --ckpt HuggingFaceTB/SmolLM2-135M
      - name: Latency against the base commit
        env:
          # A branch's first push has no commit before it; the script then takes the parent.
          BASE: ${{ github.event.pull_request.base.sha || (!github.event.created && !github.event.forced && github.event.before) || '' }}
        run: .venv/bin/python perf/against_base.py --base="$BASE"
