name: Linux

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: linux-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    outputs:
      rows: ${{ steps.matrix.outputs.rows }}
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - id: matrix
        run: echo "rows=$(python3 ci/matrix.py)" >> "$GITHUB_OUTPUT"
      - run: go run github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
      - run: python3 run.py ruff check .
      - run: python3 run.py ruff format --check .
      - run: python3 run.py mypy
      - run: python3 run.py lint-imports
      - run: python3 run.py python ci/manual.py build --strict

  row:
    needs: lint
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.lint.outputs.rows) }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/linux
      - uses: ./.github/actions/pyg-examples
      - run: python3 ci/matrix.py "$ROW" --slow -n logical
        env:
          ROW: ${{ matrix.row }}
          OMP_NUM_THREADS: "1"

  packaging:
    needs: lint
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/linux
      - run: python3 ci/check_packaging.py
