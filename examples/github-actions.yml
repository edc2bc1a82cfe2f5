# Runs the built-in suites and your own tests on each kind of GPU, then gathers the reports and audits them.
name: conformance
on:
  push:
  pull_request:
  schedule:
    - cron: "17 2 * * *"

jobs:
  run:
    strategy:
      fail-fast: false
      matrix:
        sku: [l40s, h100, b200, rtx5090]
    runs-on: [self-hosted, linux, "${{ matrix.sku }}"]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      # The runner's own torch is the thing under test.
      - run: python3 -m venv --system-site-packages .venv && .venv/bin/pip install ".[torchao]"
      - name: The built-in suites
        run: .venv/bin/conformance run --require ${{ matrix.sku }} --report gathered -- --sku-job=${{ matrix.sku }}
      - name: Your own tests
        if: ${{ !cancelled() }}
        run: >-
          .venv/bin/pytest examples/own-kernel --timeout=600 --sku-require=${{ matrix.sku }}
          --sku-job=${{ matrix.sku }} --sku-report=gathered --junitxml=gathered/${{ matrix.sku }}.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report-${{ matrix.sku }}
          path: gathered

  audit:
    needs: run
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv .venv && .venv/bin/pip install .
      - uses: actions/download-artifact@v4
        with:
          pattern: report-*
          path: gathered
      # The gate. It runs whatever failed before it, and its summary comes first.
      - name: Audit
        if: always()
        run: >-
          .venv/bin/conformance audit gathered --skus examples/own-kernel/skus.yaml
          --require l40s,h100,b200,rtx5090 --markdown "$GITHUB_STEP_SUMMARY"
      - name: Report
        if: always()
        run: .venv/bin/conformance report gathered --html report.html --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: html-report
          path: report.html

  history:
    needs: run
    if: always() && github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv .venv && .venv/bin/pip install .
      # Each night restores the newest cache, adds a folder to it, and saves it under a new key.
      - uses: actions/cache@v4
        with:
          path: nights
          key: nights-${{ github.run_id }}
          restore-keys: nights-
      - uses: actions/download-artifact@v4
        with:
          pattern: report-*
          path: nights/${{ github.run_id }}
      - run: .venv/bin/conformance history nights --markdown "$GITHUB_STEP_SUMMARY"
