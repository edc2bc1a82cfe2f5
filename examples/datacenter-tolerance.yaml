# Raises the tolerance of PyTorch's reduced-precision addmm test on datacenter GPUs only, in place of the xfail.
expected_failures:
  datacenter-blackwell-reduced-addmm: null

overrides:
  datacenter-reduced-addmm:
    cases: ["addmm-upstream/bfloat16/*/10000"]
    when: {skus: [blackwell-datacenter, thor]}
    atol: 50
    rtol: 0.2
    reason: Up to 8 split-K partials in bf16, which the flag allows, miss atol 10 with errors of up to 45 (emulated).
    link: https://github.com/pytorch/pytorch/pull/165379
