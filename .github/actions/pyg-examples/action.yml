name: Fetch PyG's examples
description: Check out the example programs of PyG 2.8, and name their folder to the tests, which skip without it.

runs:
  using: composite
  steps:
    - shell: bash
      run: |
        git clone --quiet --filter=blob:none --sparse https://github.com/pyg-team/pytorch_geometric "$RUNNER_TEMP/pyg"
        git -C "$RUNNER_TEMP/pyg" sparse-checkout set examples
        git -C "$RUNNER_TEMP/pyg" checkout --quiet 5c6461b23
        echo "MPS_PORTS_TEST_PYG_EXAMPLES=$RUNNER_TEMP/pyg/examples" >> "$GITHUB_ENV"
