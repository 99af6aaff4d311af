name: Upstream's latest

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  latest:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # Between them, these hold every framework, and the newest torch that each allows.
        row: [newest, torch-2-15, torch-2-16]
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/linux
      - uses: ./.github/actions/pyg-examples
      - run: python3 ci/matrix.py "$ROW" --latest --slow -n logical
        env:
          ROW: ${{ matrix.row }}
          OMP_NUM_THREADS: "1"
