name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test

  matrix:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}, ${{ matrix.torch }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11", torch: "torch==2.11.0", tests: tests }
          - { os: ubuntu-latest, python: "3.x", torch: torch, tests: tests }
          - { os: ubuntu-24.04-arm, python: "3.12", torch: torch, tests: tests }
          # The other folders test what needs Linux, such as forks and memory figures.
          - { os: macos-latest, python: "3.12", torch: torch, tests: tests/backend tests/operators }
          - { os: windows-latest, python: "3.12", torch: torch, tests: tests/backend tests/operators }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install "${{ matrix.torch }}" -e ".[dev]"
      - run: pytest -q -n auto ${{ matrix.tests }}

  wheel:
    name: The README's first example, from a wheel with no extras
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install .
      - run: awk '/^```python/ {on = 1; next} on && /^```/ {exit} on' README.md > "$RUNNER_TEMP/first.py"
      - run: |
          python "$RUNNER_TEMP/first.py" 2> "$RUNNER_TEMP/warnings"
          diff /dev/null "$RUNNER_TEMP/warnings"
