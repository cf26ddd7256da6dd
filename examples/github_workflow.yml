# Copy this file to .github/workflows/ in the repository that holds your configs. On every pull request it builds
# dstrain, runs your matrix on two CPU ranks, and keeps the table and the JUnit report.
#
# Set the repository variable DSTRAIN_REPOSITORY to the owner/name that you get dstrain from, and the two values
# under `env`. For GPUs, change `runs-on` to a runner that has them, and give mpirun one rank for each.
name: Training configs

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  DSTRAIN_REF: main # Better a tag or a commit.
  MATRIX: dstrain/configs/smoke_matrix.json # Your config with a "matrix" section.

jobs:
  matrix:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    defaults:
      run:
        shell: bash # With pipefail, so that tee does not hide a failure.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.DSTRAIN_REPOSITORY }}
          ref: ${{ env.DSTRAIN_REF }}
          path: dstrain

      - name: Restore LibTorch and the compiler's cache
        uses: actions/cache@v4
        with:
          path: |
            ~/.cache/dstrain
            ~/.cache/ccache
          key: dstrain-${{ runner.os }}-${{ hashFiles('dstrain/src/**', 'dstrain/apps/**', 'dstrain/test/requirements.txt') }}
          restore-keys: dstrain-${{ runner.os }}-

      - name: Build dstrain
        run: dstrain/scripts/build

      - name: Run the matrix
        run: >
          mpirun --oversubscribe -np 2 dstrain/build/dstrain matrix --config "$MATRIX"
          --set matrix.junit=matrix.xml | tee matrix.txt

      - name: Show the table
        if: ${{ !cancelled() && hashFiles('matrix.txt') != '' }}
        run: sed 's/^/    /' matrix.txt >>"$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: matrix
          path: |
            matrix.txt
            matrix.xml
