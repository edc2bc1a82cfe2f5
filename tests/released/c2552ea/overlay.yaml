# Every section and key of registry format 1.
schema_version: 1
arithmetic:
  next-fp8:
    {block_length: 32, alignment_bits: 20, result_bits: 19, rounding: nearest-even, exponent_floor: -130,
     exponent_floor_fp16: -20, promotion: 64, evidence: an example}
features:
  our_kernels: {description: our extension is built, default: {cuda: ">=12.8"}}
skus:
  next:
    description: An example.
    capabilities: ["13.0"]
    aliases: [n100]
    arithmetic: {float16: hopper-16bit, bfloat16: hopper-16bit, tf32: hopper-tf32, fp8: next-fp8, mxfp8: next-fp8}
    max_splits: 16
    features: {fp8_gemm: true, mxfp8_gemm: probe, our_kernels: false}
  H100: {max_splits: 8}
policies:
  we-saturate: {cases: "user/*", require: {overflow: saturate, nonfinite: max-scale}, reason: an example}
overrides:
  by-factor: {cases: ["addmm/*/reduced"], when: {skus: [n100]}, factor: 2, reason: an example}
  by-pair: {cases: ["scaled-mm/*"], when: {gpu_name: "* H20", sm_count: "<80"}, atol: 0.5, rtol: 0.01, reason: an example}
expected_failures:
  torch-e8m0-lowest-binade: null
  torch-float64-rounds-twice: {review_by: 2028-01-31}
  by-values:
    reason: An example.
    link: https://example.com/1
    cases: [user/to-e4m3]
    when: {capability: ">=9.0", torch: ">=2.10", cuda: ">=12", driver: ">=570", torchao: "<1", fbgemm: "<9", triton: "<9"}
    region: subnormal-result
    evidence: measured
    measured_on: [cuda]
    witness: {values: ["0x1p-8", "nan"]}
    review_by: 2027-06-30
  by-sample:
    reason: An example.
    link: https://example.com/2
    cases: ["addmm/float32/*"]
    region: fused-bias
    evidence: reported
    witness: {sample: cancelling bias}
    review_by: 2027-06-30
audit_policy:
  slack_factor: 5
  severity: {reported: ignore, never-ran: error}
