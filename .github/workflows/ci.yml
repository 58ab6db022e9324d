name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # torch's CPU build, in place of several GB of CUDA.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.14", part: suite }
          - { python: "3.14", part: aarch64 }
          - { python: "3.15", part: readme 3.15 }
          - { python: "3.12", part: readme 3.12 }
    runs-on: ubuntu-latest
    # Debian, because Ubuntu's Chromium is a snap.
    container: python:${{ matrix.python }}-bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-node@v6
        with:
          node-version: 26
      - if: matrix.part == 'aarch64'
        uses: mamba-org/setup-micromamba@v2
      - run: .ci/run ${{ matrix.part }}

  platforms:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Create a venv
        run: |
          python -m venv .venv
          python -c "import os, sysconfig; print(sysconfig.get_path('scripts', 'venv', {'base': os.path.abspath('.venv')}))" >> "$GITHUB_PATH"
      - run: pip install .
      - run: python .ci/plain_install.py
      - run: pip install ".[train]" pytest pytest-xdist
      - run: >-
          pytest tests/runtime/test_engines.py tests/formats/test_importers.py tests/formats/test_released_formats.py
          tests/compiler/test_streaming.py tests/formats/test_torch_archive.py tests/compiler/test_host_target.py
