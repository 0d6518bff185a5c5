// Finds the kernels that are not in the core's library. See cpu/parts.py.
#pragma once

#include <atomic>

#include "tensor.h"

namespace ce {

constexpr int kStoredTypes = 4;

// The place of a tensor's dtype in STORED_TYPES. The kernels for float32 refuse any dtype that is not there.
inline int stored_type(AtenTensorHandle tensor) {
  int32_t dtype;
  aoti_torch_get_dtype(tensor, &dtype);
  const bool is_twelve_bit = dtype == aoti_torch_dtype_uint8();
  if (dtype == aoti_torch_dtype_bfloat16() || is_twelve_bit) return 1;
  if (dtype == aoti_torch_dtype_float16()) return 2;
  return dtype == aoti_torch_dtype_int8() ? 3 : 0;
}

// Reads Counts.adapter_rank of metadata/step.py.
inline bool has_adapters(const Tensor& counts) { return counts.longs()[2] != 0; }

// Returns a kernel's address, or null. It is Python's, and loads the part, which it may have to build.
inline void* (*find_kernel)(int op, int stored_type) = nullptr;

template <class Kernel, int Op>
Kernel* kernel_in_part(int stored_type = 0) {
  static std::atomic<void*> known[kStoredTypes];
  if (!known[stored_type]) known[stored_type] = find_kernel(Op, stored_type);
  require(known[stored_type].load(), "a CPU kernel could not be loaded, and the log says why");
  return reinterpret_cast<Kernel*>(known[stored_type].load());
}

}  // namespace ce
