name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: macos-${{ github.ref }}
  cancel-in-progress: true

jobs:
  mps:
    # Both are virtual M1s that run Metal kernels. Their timings mean nothing. GitHub retired macos-14 in November 2026.
    runs-on: ${{ matrix.os }}
    # mps is reported to give wrong results on macos-26: https://github.com/actions/runner-images/issues/14380
    continue-on-error: ${{ matrix.os != 'macos-15' }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: astral-sh/setup-uv@v7
      - uses: ./.github/actions/pyg-examples
      - id: install
        run: python run.py python --version

      - name: The doctor, which fails if there is no mps device
        shell: bash
        run: |
          mkdir -p report
          python run.py mps-ports doctor --full | tee report/doctor.txt

      - name: The suite, whose mps fixture fails if there is no device
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        # In a worker, so that a test that aborts its process fails alone.
        run: python run.py pytest --slow -n 1 --max-worker-restart 50 --junitxml report/tests.xml --ignore tests/programs -k "not core_ml"

      - name: YOLOX's export in Core ML, which runs only on a Mac
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: python run.py pytest -rs tests/adapters/yolox/test_export.py -k core_ml --junitxml report/coreml.xml

      - name: Other people's programs, unedited
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: |
          python run.py uv pip install colorama "setuptools<82"
          python run.py uv pip install --no-deps peekingduck==1.3.0
          python run.py pytest --slow -rs tests/programs --junitxml report/programs.xml

      - name: Megvii's programs, whose package hides pixeltable's
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: |
          python run.py uv pip install "setuptools<82"
          python run.py uv pip install --no-deps --no-build-isolation --target build/megvii yolox==0.3.0
          PYTHONPATH=build/megvii python run.py pytest --slow -rs tests/programs -k megvii --junitxml report/megvii.xml

      - uses: actions/upload-artifact@v4
        if: ${{ always() }}
        with:
          name: report-${{ matrix.os }}
          path: report
