# The labels of your own runners.
self-hosted-runner:
  labels: [l40s, h100, b200, rtx5090]
