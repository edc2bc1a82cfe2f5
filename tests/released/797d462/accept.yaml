accepted:
  torch-saturates:
    cases: ["cast/*/e4m3fn"]
    change: bits changed
    detail: nonfinite -> saturate
    reason: torch 2.13 saturates on purpose.
