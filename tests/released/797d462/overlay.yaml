# The keys that 797d462 added to registry format 1, and a witness that names one of that release's samples.
skus:
  hopper: {usual_name: Our H100s}
policies:
  our-floor: {tests: ["test_mine.py::test_groups"], require: {amax_floor: "1e-10", nan: block}, reason: an example}
overrides:
  by-test: {tests: ["test_mine.py::test_close"], factor: 2, reason: an example}
expected_failures:
  by-test:
    reason: An example.
    link: https://example.com/1
    tests: ["test_mine.py::test_raises"]
    raises: RuntimeError
    evidence: measured
    review_by: 2027-06-30
  in-place:
    reason: An example.
    link: https://example.com/2
    cases: [user/test_mine/test_matmul]
    region: {shape: {n: ">128", k: "%64!=0"}, layer: probes, magnitude: ">0.5"}
    evidence: measured
    witness: {shape: [1, 136, 1]}
    review_by: 2027-06-30
  by-sample:
    reason: An example.
    link: https://example.com/3
    cases: [user/test_mine/test_lanes]
    region: scale-code-0
    evidence: reported
    witness: {sample: "maximum in each lane, and zero blocks"}
    review_by: 2027-06-30
