// Uninitialised working memory that starts on a cache line.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace npu_ops {

template <class T>
class Scratch {
 public:
  // Room for `count` items. Growing drops the contents.
  T* reserve(int64_t count) {
    if (count > capacity_) {
      capacity_ = 0;
      items_.reset();
      items_.reset(static_cast<T*>(::operator new(count * sizeof(T), kAlignment)));
      capacity_ = count;
    }
    return items_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Release {
    void operator()(T* items) const { ::operator delete(items, kAlignment); }
  };

  std::unique_ptr<T, Release> items_;
  int64_t capacity_ = 0;
};

}  // namespace npu_ops
