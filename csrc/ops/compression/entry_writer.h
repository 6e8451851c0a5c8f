// Makes one compressed entry at a time: pooling, norm, rope, and the write to the cache.
#pragma once

#include <vector>

#include "ops/compression/compress.h"
#include "ops/kv_cache/cache_writers.h"

namespace npu_ops {

class EntryWriter {
 public:
  EntryWriter(const Kernels& kernels, const CompressCall& call);

  // The entry's last token must be among the new ones.
  void write(const NewTokens& tokens, int64_t entry);

 private:
  // A row of floats, as some tensor holds it.
  struct Channels {
    const char* first;
    int64_t stride;
    DType dtype;
  };

  void pool(const NewTokens& tokens, int64_t entry, int64_t first, int64_t last);
  bool readable_as(DType dtype, const Channels& row) const;
  const char* as_dtype(DType dtype, const Channels& row, int64_t spare_row);
  Rope rope_at(int64_t position);

  const Kernels& kernels_;
  const CompressCall& call_;
  const int64_t width_, padded_;
  PackedWriter writer_;
  Scratch<float> room_, spare_room_;
  Pool pool_;
  float *weight_, *zeros_;
  std::vector<float> frequencies_, cos_, sin_;  // for each rope channel
};

}  // namespace npu_ops
