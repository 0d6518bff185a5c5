// A borrowed tensor, read through torch's stable C interface: its headers compile in a second, ATen's in ten.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <stdexcept>
#include <vector>

#include "vec.h"

namespace ce {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A part of the kernels may be built for only one type of weights or KV cache. See cpu/parts.py.
#ifdef CE_STORED_TYPE
template <class T>
constexpr bool kIsBuiltFor = std::is_same_v<T, CE_STORED_TYPE>;
#else
template <class T>
constexpr bool kIsBuiltFor = true;
#endif

class Tensor {
 public:
  // A null handle stands for an optional argument that was left out.
  Tensor(AtenTensorHandle handle, bool owned = false) : handle_(handle), owned_(owned) {
    if (handle_) read();
  }
  Tensor(const Tensor&) = delete;
  ~Tensor() {
    if (owned_) aoti_torch_delete_tensor_object(handle_);
  }

  static Tensor empty(std::initializer_list<int64_t> sizes, int32_t dtype = aoti_torch_dtype_float32()) {
    int64_t strides[8], stride = 1;
    for (int64_t d = sizes.size() - 1; d >= 0; --d) {
      strides[d] = stride;
      stride *= std::max<int64_t>(sizes.begin()[d], 1);
    }
    AtenTensorHandle handle;
    require(!aoti_torch_empty_strided(sizes.size(), sizes.begin(), strides, dtype, aoti_torch_device_type_cpu(), 0,
                                      &handle),
            "out of memory");
    return Tensor(handle, true);
  }

  // Hands a tensor made by `empty` to the caller.
  AtenTensorHandle release() {
    owned_ = false;
    return handle_;
  }

  // Makes the dimensions from `first` on contiguous, on a private copy if they are not. For inputs only.
  void make_dense(int64_t first = 0) {
    if (handle_ && !is_dense(first)) copy_as(dtype_);
  }

  void make_floats() {
    if (dtype_ != aoti_torch_dtype_float32()) copy_as(aoti_torch_dtype_float32());
  }

  bool is_dense(int64_t first = 0) const {
    int64_t stride = 1;
    for (int64_t d = dim_ - 1; d >= first; stride *= sizes_[d--]) {
      if (sizes_[d] > 1 && strides_[d] != stride) return false;
    }
    return true;
  }

  explicit operator bool() const { return handle_; }
  int64_t size(int d) const { return sizes_[d]; }
  int64_t stride(int d) const { return strides_[d]; }
  int32_t dtype() const { return dtype_; }

  float* floats() const {
    require(dtype_ == aoti_torch_dtype_float32(), "expected a float32 tensor");
    return static_cast<float*>(data_);
  }
  int64_t* longs() const {
    require(dtype_ == aoti_torch_dtype_int64(), "expected an int64 tensor");
    return static_cast<int64_t*>(data_);
  }
  void* raw() const { return data_; }

  // Calls `f` with the data as float*, BFloat16* or Half*.
  template <class F>
  void visit(F&& f) const {
    if (dtype_ == aoti_torch_dtype_bfloat16()) return f(static_cast<BFloat16*>(data_));
    if (dtype_ == aoti_torch_dtype_float16()) return f(static_cast<Half*>(data_));
    f(floats());
  }

  // The same, or as int8_t*, for weights and KV caches. It compiles only the types that `kIsBuiltFor`.
  template <class F>
  void visit_stored(F&& f) const {
    auto if_built = [&]<class T>(T* data) {
      if constexpr (kIsBuiltFor<T>) return f(data);
      require(false, "the kernel was built for another dtype");
    };
    dtype_ == aoti_torch_dtype_int8() ? if_built(static_cast<int8_t*>(data_)) : visit(if_built);
  }

 private:
  // From now on it is a private, contiguous copy.
  void copy_as(int32_t dtype) {
    int64_t strides[8], stride = 1;
    for (int64_t d = dim_ - 1; d >= 0; stride *= sizes_[d--]) strides[d] = stride;
    AtenTensorHandle copy;
    require(!aoti_torch_empty_strided(dim_, sizes_, strides, dtype, aoti_torch_device_type_cpu(), 0, &copy),
            "out of memory");
    aoti_torch_copy_(copy, handle_, 0);
    if (owned_) aoti_torch_delete_tensor_object(handle_);
    handle_ = copy;
    owned_ = true;
    read();
  }

  void read() {
    aoti_torch_get_data_ptr(handle_, &data_);
    aoti_torch_get_dim(handle_, &dim_);
    aoti_torch_get_sizes(handle_, &sizes_);
    aoti_torch_get_strides(handle_, &strides_);
    aoti_torch_get_dtype(handle_, &dtype_);
  }

  AtenTensorHandle handle_;
  bool owned_;
  void* data_ = nullptr;
  int64_t dim_ = 0, *sizes_ = nullptr, *strides_ = nullptr;
  int32_t dtype_ = -1;
};

// Working memory of the calling thread, aligned to a cache line and kept between calls. One buffer per `Use`.
template <class Use>
float* scratch(int64_t count) {
  static thread_local std::vector<float> buffer;
  if (static_cast<int64_t>(buffer.size()) < count + 16) buffer.resize(count + 16);
  return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(buffer.data()) + 63) & ~uintptr_t{63});
}

}  // namespace ce
