# The SKU registry. docs/registry.md explains every key; lay your own file over this one with --sku-file=PATH.
schema_version: 1

# Parameters of the tensor cores' block step. docs/evidence.md names the recordings.
arithmetic:
  volta-16bit:
    {block_length: 4, alignment_bits: 23, result_bits: 23, exponent_floor: -132, exponent_floor_fp16: -19,
     evidence: "matches V100 recordings"}
  ampere-16bit:
    {block_length: 8, alignment_bits: 24, result_bits: 23, exponent_floor: -132, exponent_floor_fp16: -20,
     evidence: "matches A100, A2, RTX 1000 Ada and L40S recordings; floors reported"}
  ampere-tf32:
    {block_length: 4, alignment_bits: 24, result_bits: 23, exponent_floor: -132,
     evidence: "matches A100, A2, RTX 1000 Ada and L40S recordings; floor reported"}
  ada-fp8:
    {block_length: 16, alignment_bits: 13, result_bits: 13, exponent_floor: -132, exponent_floor_fp16: -20,
     promotion: 128, evidence: "matches RTX 1000 Ada, L40S and RTX 4060 recordings, whole GEMMs included"}
  hopper-16bit:
    {block_length: 16, alignment_bits: 25, result_bits: 23,
     evidence: "matches H100, H200, B200 and RTX 5070 Ti recordings; wgmma reported"}
  hopper-tf32:
    {block_length: 8, alignment_bits: 25, result_bits: 23,
     evidence: "matches RTX 5070 Ti and B200 recordings; on H100 and H200 the block length is reported"}
  hopper-fp8:
    {block_length: 32, alignment_bits: 13, result_bits: 13, promotion: 128,
     evidence: "matches H100 and H200 recordings, whole GEMMs included"}
  blackwell-fp8:
    {block_length: 32, alignment_bits: 25, result_bits: 23,
     evidence: "matches RTX 5070 Ti recordings and four B200 vectors; MXFP8 on B200 reported"}
  blackwell-fp4:
    {block_length: 64, group_length: 16, alignment_bits: 35, result_bits: 23, exponent_floor: -139,
     evidence: "matches RTX 5070 Ti recordings and B200 vectors; floor reported; 10.3 has an instruction with no model"}

# `probe` lets a trial call decide.
features:
  cpu: {description: the device is the CPU}
  cuda: {description: the device is a GPU, default: true}
  cublaslt: {description: the cuBLASLt back end, default: true}
  tf32: {description: TF32 matmuls, default: true}
  fp16_accumulation: {description: fp16 accumulators, default: true}
  split_k_flag: {description: "the (False, False) form of the reduction flags", default: probe}
  fp8_gemm: {description: fp8 GEMM with one scale per tensor}
  fp8_gemm_e5m2_pair: {description: e5m2 times e5m2}
  fp8_rowwise_gemm: {description: "fp8 GEMM with one scale per row, which some builds leave out"}
  fp8_rowwise_gemm_e5m2: {description: rowwise fp8 GEMM whose second operand is e5m2}
  fp8_block_gemm: {description: fp8 GEMM with 1x128 and 128x128 scales}
  mxfp8_gemm: {description: MXFP8 GEMM}
  nvfp4_gemm: {description: NVFP4 GEMM}
  mxfp4_gemm: {description: "MXFP4 GEMM, which needs a build with MSLK"}
  # torch admits 10.x too, but there its kernel only traps, which kills the CUDA context. So only Hopper gets a trial.
  # https://github.com/pytorch/pytorch/issues/187095
  fp8_grouped_gemm: {description: grouped fp8 GEMM with one scale per row}
  mx_grouped_gemm: {description: "grouped MXFP8, MXFP4 and NVFP4 GEMMs, which need a build with MSLK"}
  grouped_gemm: {description: grouped GEMM without scales, default: probe}
  empty_k_groups: {description: "a group with no terms does not hang the kernel", default: {torch: ">=2.9"}}
  functional_gemms: {description: "scaled_mm in torch.nn.functional has a kernel for this device", default: probe}
  mxfp8_cast: {description: "hardware for torchao's CUDA and Triton MXFP8 casts"}
  compile: {description: torch.compile works, default: probe}
  compile_fp8: {description: torch.compile handles e4m3fn, default: probe}
  torchao: {description: torchao imports, default: probe}
  torchao_recent: {description: "the float8 and MX entry points as they are now", default: {torchao: ">=0.15"}}
  torchao_blockwise: {description: "torchao's blockwise fp8 module imports, which needs Triton", default: probe}
  torchao_cuda_op: {description: "torchao's MXFP8 CUDA extension loaded", default: probe}
  torchao_triton: {description: "torchao's Triton MXFP8 casts run", default: probe}
  torchao_triton_int64: {description: "torchao's Triton casts index past 2^31 elements", default: {torchao: ">=0.18"}}
  fbgemm: {description: FBGEMM imports, default: probe}
  fbgemm_cuda: {description: "FBGEMM's CUDA operators loaded", default: probe}

# `boards` are the GPUs as which Triton kernels are emulated. Their shared memory is that of the CUDA programming guide.
skus:
  cpu:
    description: Any CPU. IEEE float32 accumulation.
    features:
      cpu: true
      cuda: false
      cublaslt: false
      tf32: false
      fp16_accumulation: false
      fp8_gemm: true
      fp8_gemm_e5m2_pair: true
      fp8_rowwise_gemm: {torch: ">=2.12"}
      fp8_rowwise_gemm_e5m2: true
  ampere:
    usual_name: A100
    description: No fp8 tensor cores.
    capabilities: ["8.0", "8.6", "8.7"]
    aliases: [a100, a800, a2, a10, a10g, a30, a40, a6000, rtx3080, rtx3090, orin]
    arithmetic: {float16: ampere-16bit, bfloat16: ampere-16bit, tf32: ampere-tf32}
    boards:
      - {name: NVIDIA A100-SXM4-80GB, capability: "8.0", multiprocessors: 108, shared_memory: 166912, memory_gib: 80}
      - {name: NVIDIA A10, capability: "8.6", multiprocessors: 72, shared_memory: 101376, memory_gib: 24,
         stands_for: [a2, a10, a10g, a40, a6000, rtx3080, rtx3090]}
  ada:
    usual_name: L40S, RTX 4090
    capabilities: ["8.9"]
    aliases: [l4, l20, l40, l40s, rtx4060, rtx4070, rtx4080, rtx4090, rtx6000ada]
    arithmetic: {float16: ampere-16bit, bfloat16: ampere-16bit, tf32: ampere-tf32, fp8: ada-fp8}
    features: {fp8_gemm: true, fp8_rowwise_gemm: probe}
    boards:
      - {name: NVIDIA L40S, capability: "8.9", multiprocessors: 142, shared_memory: 101376, memory_gib: 48}
      - {name: NVIDIA GeForce RTX 4090, capability: "8.9", multiprocessors: 128, shared_memory: 101376, memory_gib: 24,
         stands_for: [rtx4060, rtx4070, rtx4080, rtx4090]}
  hopper:
    usual_name: H100, H200
    capabilities: ["9.0"]
    aliases: [h100, h200, h800, h20, gh200]
    arithmetic: {float16: hopper-16bit, bfloat16: hopper-16bit, tf32: hopper-tf32, fp8: hopper-fp8}
    features:
      fp8_gemm: true
      fp8_rowwise_gemm: probe
      fp8_rowwise_gemm_e5m2: {cuda: ">=12.9", torch: ">=2.9"}
      fp8_block_gemm: {cuda: ">=12.9", torch: ">=2.9"}
      fp8_grouped_gemm: probe
    aligned_partials: float32
    boards:
      - {name: NVIDIA H100 80GB HBM3, capability: "9.0", multiprocessors: 132, shared_memory: 232448, memory_gib: 80}
  blackwell-datacenter:
    usual_name: B200
    description: The arithmetic of 10.3 is inferred from 10.0.
    capabilities: ["10.0", "10.3"]
    aliases: [b100, b200, b300, gb200, gb300]
    arithmetic: &blackwell
      {float16: hopper-16bit, bfloat16: hopper-16bit, tf32: hopper-tf32, fp8: blackwell-fp8, mxfp8: blackwell-fp8,
       fp4: blackwell-fp4}
    features:
      {fp8_gemm: true, fp8_rowwise_gemm: probe, mxfp8_gemm: true, mxfp8_cast: {cuda: ">=12.8"}, nvfp4_gemm: probe,
       mxfp4_gemm: probe, mx_grouped_gemm: probe}
    aligned_partials: float32
    boards:
      - &b200 {name: NVIDIA B200, capability: "10.0", multiprocessors: 148, shared_memory: 232448, memory_gib: 180}
      - {name: NVIDIA B300 SXM6 AC, capability: "10.3", multiprocessors: 148, shared_memory: 232448, memory_gib: 270,
         stands_for: [b300, gb300]}
  rubin:
    usual_name: Rubin
    description: Not measured. Its arithmetic is inferred from datacenter Blackwell, whose code it runs.
    capabilities: ["10.7"]
    arithmetic: *blackwell
    features:
      {fp8_gemm: probe, fp8_rowwise_gemm: probe, mxfp8_gemm: probe, mxfp8_cast: probe, nvfp4_gemm: probe,
       mxfp4_gemm: probe, mx_grouped_gemm: probe}
    aligned_partials: float32
    boards: [*b200]
  blackwell-rtx:
    usual_name: RTX 5090
    description: Also the RTX PRO 6000 Server Edition. The arithmetic of 12.1 is inferred from 12.0.
    capabilities: ["12.0", "12.1"]
    aliases: [rtx5060, rtx5060ti, rtx5070, rtx5070ti, rtx5080, rtx5090, rtxpro6000, gb10, dgx-spark]
    arithmetic: *blackwell
    features: {fp8_gemm: true, fp8_rowwise_gemm: probe, mxfp8_gemm: true, mxfp8_cast: {cuda: ">=12.8"}, nvfp4_gemm: probe}
    boards:
      - {name: NVIDIA GeForce RTX 5090, capability: "12.0", multiprocessors: 170, shared_memory: 101376, memory_gib: 32}
      - {name: NVIDIA GB10, capability: "12.1", multiprocessors: 48, shared_memory: 101376, memory_gib: 120,
         stands_for: [gb10, dgx-spark]}
  thor:
    usual_name: Jetson Thor
    description: Capability 10.1 before CUDA 13. Its arithmetic is inferred from datacenter Blackwell.
    capabilities: ["10.1", "11.0"]
    aliases: [jetson-thor]
    arithmetic: *blackwell
    features: {fp8_gemm: true, fp8_rowwise_gemm: probe, mxfp8_gemm: probe, mxfp8_cast: {cuda: ">=12.8"}, nvfp4_gemm: probe}
    boards:
      - {name: NVIDIA Thor, capability: "11.0", multiprocessors: 20, shared_memory: 232448, memory_gib: 120}
  unknown:
    description: Any other GPU. The loosest arithmetic known.
    arithmetic: {float16: volta-16bit, bfloat16: volta-16bit, tf32: ampere-tf32, fp8: ada-fp8}
    features:
      cublaslt: probe
      tf32: probe
      fp16_accumulation: probe
      fp8_gemm: probe
      fp8_gemm_e5m2_pair: probe
      fp8_rowwise_gemm: probe
      fp8_rowwise_gemm_e5m2: probe
      fp8_block_gemm: probe
      mxfp8_gemm: probe
      mxfp8_cast: probe
      nvfp4_gemm: probe
      mxfp4_gemm: probe
      mx_grouped_gemm: probe

# Without an entry here, a check finds the policy that the subject follows and holds it to that.
policies:
  torch-e4m3-overflow-is-nan:
    cases: ["cast/*/e4m3fn"]
    when: {skus: [cpu], torch: "<2.13"}
    require: {overflow: nonfinite}
    link: https://github.com/pytorch/pytorch/pull/178817
  torch-e4m3-overflow-saturates:
    cases: ["cast/*/e4m3fn"]
    when: {skus: [cpu], torch: ">=2.13"}
    require: {overflow: saturate}
    link: https://github.com/pytorch/pytorch/pull/178817
  torch-other-overflow-is-nonfinite:
    cases: ["cast/*/e5m2", "cast/*fnuz", "cast/*/e8m0fnu", "cast/*/bfloat16", "cast/*/float16"]
    when: {skus: [cpu]}
    require: {overflow: nonfinite}

overrides: {}

# The versions on which the measured entries below were last run. On later ones an upstream fix is no failure.
last_measured: {torch: "<=2.16.0", torchao: "<=0.18.0", fbgemm: "<=1.8.0"}

expected_failures:
  torch-float64-rounds-twice:
    reason: torch narrows float64 to float32 before it rounds to the target.
    link: https://github.com/jax-ml/ml_dtypes/pull/401  # the same fault in ml_dtypes; no torch report is known
    cases: ["cast/float64/*"]
    when: {torch: ">=2.8,<2.16"}
    region: float32-moves-the-result
    evidence: measured
    measured_on: [cpu]
    witness:
      # Just above a tie of e4m3, e5m2, bf16 and fp16, and just below one of e8m0.
      values: ["0x1.1000000000001p+0", "0x1.2000000000001p+0", "0x1.0100000000001p+0", "0x1.0020000000001p+0",
               "0x1.7ffffffffffffp+0"]
    review_by: 2027-06-30
  torch-e8m0-lowest-binade:
    reason: torch rounds every magnitude just above 2^-127 up to code 1, not to the nearest code.
    link: https://github.com/pytorch/pytorch/blob/main/torch/headeronly/util/Float8_e8m0fnu.h
    cases: ["cast/bfloat16/e8m0fnu*", "cast/float32/e8m0fnu", "cast/float64/e8m0fnu"]
    when: {torch: ">=2.8,<2.16"}
    region: below-first-e8m0-tie
    evidence: measured
    measured_on: [cpu]
    witness: {values: ["0x1.04p-127"]}
    review_by: 2027-06-30
  torch-sm100-subnormal-lanes:
    reason: ptxas miscompiles the 8-wide software cast, which corrupts subnormal results in odd lanes.
    link: https://github.com/pytorch/pytorch/pull/177870
    # torchao's eager casts widen every source to float32 and then use this cast.
    cases: ["cast/float32/e4m3fn", "cast/float32/e4m3fn/past-*", "cast/float32/e5m2", "mx-cast/*floor",
            "mx-cast/*ceil", "mx-cast/*/even", "mx-cast/*/swizzled", "mx-cast/*/past-*", "mx-kernel/to-mx-transposed/*",
            "float8-cast/*", "float8-tensor/*", "blockwise-cast/*"]
    when: {skus: [blackwell-datacenter], cuda: ">=13.2", torch: "<2.12"}
    region: subnormal-result
    evidence: reported
    review_by: 2027-06-30
  # These four were read from the PTX that Triton 3.4 to 3.9 compiles for each capability.
  triton-ada-e4m3-through-fp16: &through-fp16
    reason: On Ada, Triton cuts float32 to fp16 before it rounds to fp8, so values just past a tie go down.
    link: https://github.com/triton-lang/triton/pull/11753
    cases: ["cast/float32/e4m3fn/compiled"]
    when: {skus: [ada], triton: "<3.9"}
    region: truncated-to-fp16-first
    evidence: reported
    witness: {values: ["0x1.100002p+0", "0x1.200002p+0"]}
    review_by: 2027-06-30
  triton-ada-e5m2-through-fp16:
    <<: *through-fp16
    cases: ["cast/float32/e5m2/compiled"]
    when: {skus: [ada], triton: ">=3.7,<3.9"}
  triton-ampere-software-e5m2: &software-e5m2
    reason: Triton's software e5m2 cast sends ties away from zero, does not saturate, and turns NaN into -0.
    link: https://github.com/triton-lang/triton/issues/5925
    cases: ["cast/*/e5m2/compiled", "mx-cast/*/e5m2/*/compiled"]
    when: {skus: [ampere], triton: "<3.9"}
    region: software-e5m2
    evidence: reported
    review_by: 2027-06-30
  triton-ada-software-e5m2:
    <<: *software-e5m2
    when: {skus: [ada], triton: "<3.7"}

  torchao-rceil-wipes-scale-code-0:
    reason: With RCEIL, to_mx leaves a block with scale code 0 unscaled, so its elements become zero.
    link: https://github.com/pytorch/ao/pull/4725
    cases: ["mx-cast/*/rceil*", "mx-kernel/to-mx-transposed/*/rceil*"]
    when: {torchao: ">=0.11,<0.19"}
    region: scale-code-0
    evidence: measured
    measured_on: [cpu]
    witness: {values: ["0x1p-120", "0x1p-125"]}
    review_by: 2027-06-30
  torchao-halves-scale-code-0:
    reason: With FLOOR, CEIL and EVEN, to_mx divides by 2^-126 but stores the scale 2^-127.
    link: https://github.com/pytorch/ao/pull/4725
    cases: ["mx-cast/*/floor*", "mx-cast/*/ceil", "mx-cast/*/even", "mx-kernel/to-mx-transposed/*/floor"]
    when: {torchao: ">=0.9,<0.19"}
    region: scale-code-0
    evidence: measured
    measured_on: [cpu]
    witness: {values: ["0x1p-120", "0x1p-125"]}
    review_by: 2027-06-30
  torchao-rceil-threshold:
    reason: A float32 log2 rounds onto an integer, so the RCEIL scale is one too low just above the threshold.
    link: https://github.com/pytorch/ao/pull/4725
    cases: ["mx-cast/float32/*/rceil", "mx-kernel/to-mx-transposed/float32/rceil"]
    when: {torchao: ">=0.11,<0.19"}
    region: just-above-rceil-threshold
    evidence: measured
    measured_on: [cpu]
    witness: {values: ["0x1.c00002p+12", "0x1.c00002p+19", "0x1.800004p+22", "0x1.e00004p+22", "0x1.c00004p+22"]}
    review_by: 2027-06-30
  torchao-even-nan-scale-at-the-top:
    reason: With EVEN, to_mx rounds a maximum near the top of float32 up to Inf, and gives the block a NaN scale.
    link: https://github.com/pytorch/ao/pull/4725  # the change that brought it; no report is known
    cases: ["mx-cast/*/even"]
    when: {torchao: ">=0.19"}
    region: maximum-rounds-past-float32
    evidence: reported
    witness: {values: ["0x1.fep+127"]}
    review_by: 2027-06-30
  torchao-nvfp4-zero-tensor:
    reason: A zero or tiny tensor gets a global scale of 0, by which nvfp4_quantize divides, so block scales are NaN.
    link: https://github.com/pytorch/ao/blob/main/torchao/prototype/mx_formats/nvfp4_tensor.py
    cases: ["nvfp4-cast/*/two-level"]
    when: {torchao: ">=0.15"}
    region: zero-tensor
    evidence: measured
    measured_on: [cpu]
    witness: {values: ["0"]}
    review_by: 2027-06-30
  torchao-dequantize-scale-in-fp16:
    reason: to_dtype narrows the scale to fp16 before it multiplies, so the scale underflows or overflows.
    link: https://github.com/pytorch/ao/blob/main/torchao/prototype/mx_formats/mx_tensor.py
    cases: ["mx-dequantize/*/float16"]
    when: {torchao: ">=0.15"}
    region: scale-outside-output-range
    evidence: measured
    measured_on: [cpu]
    witness: {values: ["0x1p-20"]}
    review_by: 2027-06-30
  torchao-compiled-e5m2-not-clamped:
    reason: Under torch.compile, to_mx skips its clamp, and the CPU's e5m2 cast does not saturate.
    link: https://github.com/pytorch/ao/issues/1912
    cases: ["mx-cast/*/e5m2/floor/compiled"]
    when: {skus: [cpu], torchao: ">=0.15"}
    region: clipped-element
    evidence: measured
    measured_on: [cpu]
    witness: {values: ["0x1.ep+0"]}
    review_by: 2027-06-30
  torchao-compiled-e4m3-not-clamped:
    reason: Under torch.compile, to_mx skips its clamp, and before torch 2.13 the CPU's e4m3fn cast gives NaN.
    link: https://github.com/pytorch/ao/issues/1912
    cases: ["mx-cast/*/e4m3fn/floor/compiled"]
    when: {skus: [cpu], torchao: ">=0.15", torch: "<2.13"}
    region: clipped-element
    evidence: measured
    measured_on: [cpu]
    witness: {values: ["0x1.ep+0"]}
    review_by: 2027-06-30
  torchao-kernels-scale-code-0:
    reason: The Triton casts leave a block with scale code 0 unscaled; the CUDA cast with FLOOR halves it.
    link: https://github.com/pytorch/ao/pull/4725
    cases: ["mx-kernel/triton-*", "mx-kernel/cuda-dim1/*/floor"]
    when: {torchao: "<0.19"}
    region: scale-code-0
    evidence: reported
    witness: {values: ["0x1p-120"]}
    review_by: 2027-06-30
  torchao-kernels-lose-nan:
    reason: The CUDA cast ignores NaN when it takes the maximum, and the Triton FLOOR cast has no NaN check.
    link: https://github.com/pytorch/ao/pull/4725
    cases: ["mx-kernel/cuda-dim1/*", "mx-kernel/triton-*/floor"]
    when: {torchao: "<0.19"}
    region: nan-block
    evidence: reported
    witness: {values: ["nan"]}
    review_by: 2027-06-30
  torchao-triton-rceil-loses-nan:
    reason: The Triton RCEIL cast leaves NaN out of the maximum, unless the whole block is NaN.
    link: https://github.com/pytorch/ao/pull/4201
    cases: ["mx-kernel/triton-*/rceil*"]
    when: {torchao: "<0.18"}
    region: nan-block
    evidence: reported
    review_by: 2027-06-30
  torchao-triton-floor-rounds-maximum:
    reason: The Triton FLOOR cast rounds a float32 block maximum to bf16 before it takes the exponent.
    link: https://github.com/pytorch/ao/pull/4725
    cases: ["mx-kernel/triton-dim1/float32/floor"]
    when: {torchao: "<0.19"}
    region: maximum-rounds-up-in-bf16
    evidence: reported
    witness: {values: ["0x1.ffp+0"]}
    review_by: 2027-06-30
  torchao-power-of-two-scale-rounds-up:
    reason: A float32 log2 rounds onto an integer, so a scale just below a power of two rounds up, not down.
    link: https://github.com/pytorch/ao/blob/main/torchao/float8/float8_utils.py
    cases: ["float8-cast/float32/*/power-of-two"]
    when: {torchao: ">=0.15"}
    region: scale-just-below-power-of-two
    evidence: measured
    measured_on: [cpu]
    witness: {values: ["0x1.c00002p+0"]}
    review_by: 2027-06-30
  torchao-zero-row-is-nan:
    reason: Float8Tensor puts no floor under a row's scale, and divides by zero.
    link: https://github.com/pytorch/ao/issues/4713
    cases: ["float8-tensor/*"]
    when: {torchao: ">=0.15"}
    region: vanishing-row
    evidence: measured
    measured_on: [cpu]
    witness: {values: ["0"]}
    review_by: 2027-06-30

  fbgemm-hfp8-ignores-strides:
    reason: The HFP8 operators read a view's storage as if it were contiguous.
    link: https://github.com/pytorch/FBGEMM/blob/main/fbgemm_gpu/src/quantize_ops/quantize_ops_cpu.cpp
    cases: ["hfp8-encode/*", "hfp8-decode/*"]
    when: {fbgemm: ">=1.8"}
    region: read-as-contiguous
    evidence: measured
    measured_on: [cpu]
    witness: {sample: transposed view}
    review_by: 2027-06-30
  fbgemm-hfp8-signalling-nan:
    reason: A signalling NaN escapes the clamp and encodes as its own lowest byte, where a quiet NaN gives max_pos.
    link: https://github.com/pytorch/FBGEMM/blob/main/fbgemm_gpu/src/quantize_ops/quantize_ops_cpu.cpp
    cases: ["hfp8-encode/*"]
    when: {fbgemm: ">=1.8"}
    region: signalling-nan
    evidence: measured
    measured_on: [cpu]
    witness: {sample: every tie and binade}
    review_by: 2027-06-30

  torch-cpu-divides-by-scale-result:
    reason: The CPU divides by scale_result, where cuBLASLt multiplies.
    link: https://github.com/pytorch/pytorch/issues/190449
    cases: ["scaled-mm/*/scale-result"]
    when: {skus: [cpu], torch: ">=2.8"}
    region: inverted-scale-result
    evidence: measured
    measured_on: [cpu]
    witness: {sample: scale_result of one half}
    review_by: 2027-06-30
  torch-cuda-drops-scale-result:
    reason: Since torch 2.10, scale_result does not reach cuBLASLt.
    link: https://github.com/pytorch/pytorch/issues/190449
    cases: ["scaled-mm/*/scale-result"]
    when: {gpu: true, torch: ">=2.10"}
    region: ignored-scale-result
    evidence: reported
    witness: {sample: scale_result of one half}
    review_by: 2027-06-30
  torch-rowwise-fp16-holds-bf16: &bfloat16-codes
    reason: Without a bias, torch's CUTLASS rowwise kernel writes bfloat16 codes into a float16 result.
    link: https://github.com/pytorch/pytorch/pull/187569
    cases: ["scaled-mm/row/*/float16/slow", "scaled-mm/row/*/float16/fast"]
    when: {capability: ">=8.9,!=9.0", torch: ">=2.10,<2.14"}
    region: bfloat16-codes
    evidence: reported
    witness: {sample: sparse 1x16x16}
    review_by: 2027-06-30
  torch-hopper-rowwise-fp16-holds-bf16:  # from CUDA 12.9 on, Hopper takes cuBLASLt's kernel
    <<: *bfloat16-codes
    when: {skus: [hopper], cuda: "<12.9", torch: ">=2.10,<2.14"}
  torch-ada-rowwise-ignores-strides:
    reason: torch's rowwise kernel for Ada takes K as the distance between rows, so it misreads padded or repeated rows.
    link: https://github.com/pytorch/pytorch/blob/main/aten/src/ATen/native/cuda/RowwiseScaledMM.cu
    cases: ["scaled-mm/row/*", "functional-scaled-mm/row/*"]
    when: {skus: [ada], torch: ">=2.8"}
    region: strided-rows
    evidence: reported
    review_by: 2027-06-30
  mslk-skips-empty-groups:
    reason: MSLK leaves a group with no terms out of the launch, and torch does not fill its result with zeros.
    link: https://github.com/meta-pytorch/MSLK/pull/158  # the fix for its bf16 kernel only
    cases: ["scaled-grouped-mm/mx*/k", "scaled-grouped-mm/nvfp4/k"]
    when: {skus: [blackwell-datacenter, rubin], torch: ">=2.10"}
    region: empty-group
    evidence: reported
    review_by: 2027-06-30
  cutlass-stale-empty-groups:
    reason: Before CUTLASS 4.3, the sm_100 grouped kernel stores a stale accumulator for a group with no terms.
    link: https://github.com/pytorch/pytorch/issues/172439
    cases: ["grouped-mm/bfloat16/k"]
    when: {skus: [blackwell-datacenter], torch: "<2.11"}
    region: empty-group
    evidence: reported
    review_by: 2027-06-30
  inductor-drops-scale-result:
    reason: Inductor's lowering of _scaled_mm drops scale_result.
    link: https://github.com/pytorch/pytorch/issues/154807
    cases: ["scaled-mm/*/scale-result/compiled"]
    when: {torch: ">=2.8"}
    region: ignored-scale-result
    evidence: measured
    measured_on: [cpu]
    witness: {sample: scale_result of one half}
    review_by: 2027-06-30
  inductor-reads-nan-addend:
    reason: With beta = 0, Inductor multiplies the addend by zero instead of ignoring it, for some shapes.
    link: https://github.com/pytorch/pytorch/issues/196596
    cases: ["addmm/*/compiled"]
    when: {torch: ">=2.8,<2.16"}
    region: ignored-nan-addend
    evidence: measured
    measured_on: [cpu]
    witness: {sample: one row with beta 0 and a NaN addend}
    review_by: 2027-06-30
  cublaslt-adds-bias-in-output-type:
    reason: Where cuBLASLt splits K, it may round the product to the output type before it adds a fused bias.
    link: https://github.com/pytorch/pytorch/pull/180875
    cases: ["addmm/*float16/*/full", "addmm/*float16/blas/full/compiled", "scaled-mm/*/bias*"]
    when: {gpu: true, cuda: ">=11", torch: ">=2.8"}
    region: split-k-bias
    evidence: reported
    witness: {sample: cancelling bias}
    review_by: 2027-06-30
  # The next two were seen on an H200 with torch 2.11 and CUDA 13.0. They are not marked as measured, because cuBLAS
  # picks its kernel by version and by the number of SMs, so a pass on another card must not be red. They name the
  # GPUs that have the same family of kernels, nvjet.
  cublas-adds-matrix-in-output-type:
    reason: With beta = 1, some cuBLAS kernels round the product to the output type before they add a 2-D addend.
    link: https://github.com/pytorch/pytorch/pull/180875  # the same rounding with a bias; no report of this one is known
    cases: ["addmm/*float16/*/full", "addmm/*float16/*/no-split-k", "addmm/*float16/blas/full/compiled"]
    when: {skus: [hopper, blackwell-datacenter, rubin], cuda: ">=12.8", torch: ">=2.8"}
    region: late-addend
    evidence: reported
    witness: {sample: cancelling addend}
    review_by: 2027-06-30
  # With fp16 accumulation, tf32 and fp8 the H200 passed, and upstream measured only float32 sums of fp16 operands.
  # So those cases are not covered on a B200 either.
  cublas-loses-tail-of-k:
    reason: For some shapes, such as 1x8x11528, cuBLAS splits K and leaves out the last K mod 64 terms.
    link: https://github.com/facebookexperimental/triton/pull/2767
    cases: ["addmm/*float16/*/reduced", "addmm/*float16/*/full", "addmm/*float16/blas/full/compiled", "bmm/*float16"]
    when: {skus: [hopper, blackwell-datacenter, rubin], cuda: ">=12.8", torch: ">=2.8"}
    region: lost-tail
    evidence: reported
    review_by: 2027-06-30
  datacenter-blackwell-reduced-addmm:
    reason: PyTorch's own test missed atol 10 on B200 in 425 of 100 million outputs, and passed on RTX Blackwell.
    link: https://github.com/pytorch/pytorch/pull/165379
    cases: ["addmm-upstream/bfloat16/*/10000"]
    when: {skus: [blackwell-datacenter, thor], torch: ">=2.8"}
    region: fixed-tolerance
    evidence: reported
    review_by: 2027-06-30

# How `conformance audit` treats each kind of finding.
audit_policy:
  slack_factor: 10
  max_age_days: 7
  max_review_days: 730
  severity:
    missing-reason: error
    missing-link: error
    missing-witness: error
    missing-review-date: error
    review-overdue: error
    overlap: error
    matches-no-case: error
    region-cannot-apply: error
    unexplained-override: error
    stale: error
    too-broad: error
    flaky: error
    uncovered-failure: error
    skipped-everywhere: error
    unexpected-pass: error
    incomplete-run: error
    nothing-checked: error
    missing-sku: error
    hidden-failure: error
    red-outcome: error
    missing-shard: error
    old-run: error
    blanket-entry: error
    distant-review: warning
    matches-no-test: warning
    unused-override: warning
    unused-baseline-line: warning
    not-in-registry: warning
    partial-run: warning
    ignored-verdict: warning
    passed-on-rerun: warning
    fixed-upstream: warning
    reported: warning
    unconfirmed: warning
    slack-override: warning
    never-ran: warning
    xfail-differs: warning
