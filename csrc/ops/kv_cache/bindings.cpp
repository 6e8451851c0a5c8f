// Reads the arguments that npu_ops/backends/cpu/kv_cache.py names.
#include "ops/kv_cache/cache_writers.h"
#include "ops/kv_cache/row_codec.h"
#include "ops/kv_cache/slots.h"
#include "python/arguments.h"

namespace npu_ops {
namespace {

struct CodecLaunch {
  Tensor values, rows;
  FormatId format;
};

void read_codec(Arguments& args, CodecLaunch& call) {
  args.read("values", call.values);
  args.read("rows", call.rows);
  args.read("format", call.format);
}

void run_encode(const Kernels& kernels, const CodecLaunch& call, int threads) {
  encode_rows(kernels, call.values, call.format, call.rows.data, threads);
}

void run_decode(const Kernels& kernels, const CodecLaunch& call, int threads) {
  decode_rows(kernels, call.rows.data, call.format, call.values, threads);
}

struct SlotsLaunch {
  BatchLayout layout;
  Tensor indices, out;
  int64_t page_size;
};

void read_slots(Arguments& args, SlotsLaunch& call) {
  args.read(call.layout);
  args.read("indices", call.indices);
  args.read("out", call.out);
  args.read("page_size", call.page_size);
}

void run_slots(const Kernels&, const SlotsLaunch& call, int threads) {
  positions_to_slots(call.layout.queries, call.indices, call.layout.keys.table, call.page_size,
                     call.out, threads);
}

struct WriteLaunch {
  StoredRows cache;
  Tensor slots, rows;
  bool power_of_two;
};

void read_write(Arguments& args, WriteLaunch& call) {
  args.read("cache", call.cache);
  args.read("slots", call.slots);
  args.read("rows", call.rows);
  args.read("power_of_two", call.power_of_two);
}

void run_write(const Kernels& kernels, const WriteLaunch& call, int) {
  const Tensor& values = call.cache.values;
  if (call.rows.dtype == values.dtype) return write_cache(values, call.slots, call.rows);
  write_packed_cache(kernels, call.cache, call.slots, call.rows, call.power_of_two);
}

const Binding kBindings[] = {
    {"encode_rows", read_codec, run_encode},
    {"decode_rows", read_codec, run_decode},
    {"positions_to_slots", read_slots, run_slots},
    {"write_cache", read_write, run_write},
};

}  // namespace
}  // namespace npu_ops
