# Builds a wheel on each system from source, tests it there, and attaches it to a release.
name: wheels
on:
  pull_request:
  release:
    types: [published]
  workflow_dispatch:

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip wheel --no-deps --wheel-dir dist .
      - run: pip install --constraint constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
      - run: pip install "$(echo dist/*.whl)[serve]" --requirement tests/systems/requirements.txt
      - name: Test the wheel, with the checkout's packages out of the way
        run: |
          rm -r roberta_kernels modeling_roberta_repro tokenization trainer_scripts
          xargs pytest --numprocesses 2 --dist loadfile <tests/systems/on_every_system.txt
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist/*.whl

  attach:
    if: github.event_name == 'release'
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - run: gh release upload "$GITHUB_REF_NAME" ./*.whl --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
