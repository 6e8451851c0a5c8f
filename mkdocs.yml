site_name: npu_ops

markdown_extensions:
  - toc: { permalink: "#" }

# With --strict, a page that is not in the navigation or a broken link fails the build.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - install.md
  - sparse-attention.md
  - glossary.md
  - Guides:
      - guides/ascend-ci.md
      - guides/vllm-ascend.md
      - guides/decode-step.md
      - guides/transformers.md
      - guides/deepseek-v4.md
      - guides/kv-cache.md
      - guides/gpu.md
      - guides/distributed.md
      - guides/migration.md
  - Reference:
      - reference/api.md
      - reference/support-matrix.md
      - reference/ops.md
      - reference/commands.md
      - reference/indexer.md
      - reference/attention.md
      - reference/deepseek-v4.md
      - reference/quantisation.md
      - reference/decoder-info.md
      - reference/caches.md
      - reference/cache-files.md
      - reference/ascend.md
      - reference/chips.md
      - reference/virtual-npu.md
      - reference/virtual-npu-rules.md
      - reference/vendor-operators.md
      - reference/stand-in.md
  - Performance:
      - Summary: performance/index.md
      - performance/method.md
      - performance/cpu.md
      - performance/gpu.md
      - performance/ascend-model.md
      - performance/accuracy.md
  - Development:
      - development/architecture.md
      - development/cpu-kernels.md
      - development/gpu-kernels.md
      - development/extending.md
      - development/testing.md
