# Runs the suites on each kind of GPU, then gathers the reports and audits them.
name: conformance
on: [push, pull_request]

jobs:
  run:
    strategy:
      fail-fast: false
      matrix:
        sku: [l40s, h100, b200, rtx5090]
    runs-on: [self-hosted, linux, "${{ matrix.sku }}"]
    steps:
      - uses: actions/checkout@v4
      # The runner's own torch is the thing under test.
      - run: python3 -m venv --system-site-packages .venv && .venv/bin/pip install ".[torchao]"
      - run: .venv/bin/conformance run --require ${{ matrix.sku }} --report gathered
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report-${{ matrix.sku }}
          path: gathered

  audit:
    needs: run
    if: always()
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: report-*
          path: gathered
      - run: python3 -m venv .venv && .venv/bin/pip install .
      - run: .venv/bin/conformance report gathered --html report.html --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: html-report
          path: report.html
      - run: .venv/bin/conformance audit gathered --require l40s,h100,b200,rtx5090
