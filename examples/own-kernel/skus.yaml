expected_failures:
  to-e4m3-flushes-subnormals:
    reason: The kernel flushes subnormal results.
    link: https://example.com/my-tracker/1
    cases: [user/to-e4m3]
    region: subnormal-result
    evidence: measured
    witness: {values: ["0x1p-8"]}
    review_by: 2027-12-31
