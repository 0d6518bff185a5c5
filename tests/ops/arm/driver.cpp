// Runs kernels for emulated.py, with a stand-in for the part of torch's C shim that they use. Numbers are int64.
//
//   request: op, storages, each (size, bytes), arguments, each (kind, value or tensor)
//   reply:   error (size, bytes), each storage's bytes, 0 or 1 results, each (dtype, dim, sizes, size, bytes)
#include <omp.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <string>

#include "tensor.h"

// Written by emulated.py. Each argument is a tensor's handle, an integer, or the bits of a double.
AtenTensorHandle call(int64_t op, const int64_t* arguments);

namespace {

enum Dtype : int32_t { kUInt8, kInt8, kBFloat16, kFloat16, kFloat32, kInt32, kFloat64, kInt64 };  // DTYPES
constexpr int64_t kItemBytes[] = {1, 1, 2, 2, 4, 4, 8, 8};
constexpr int kThreads = 3;

// Every bit is set, so that a float that no kernel wrote is a NaN.
struct Storage {
  int64_t bytes = 0;
  std::shared_ptr<char> data;

  Storage() = default;
  explicit Storage(int64_t size)
      : bytes(size), data(static_cast<char*>(std::aligned_alloc(64, size / 64 * 64 + 64)), std::free) {
    std::memset(data.get(), 0xff, bytes);
  }
};

struct View {
  Storage storage;
  int64_t offset;
  int32_t dtype;
  std::vector<int64_t> sizes, strides;

  char* data() const { return storage.data.get() + offset * kItemBytes[dtype]; }
  char* element(int64_t index) const {
    int64_t at = 0;
    for (int64_t d = sizes.size() - 1; d >= 0; index /= sizes[d--]) at += index % sizes[d] * strides[d];
    return data() + at * kItemBytes[dtype];
  }
};

View& view(AtenTensorHandle handle) { return *reinterpret_cast<View*>(handle); }

void receive(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}
int64_t number() {
  int64_t value;
  return receive(&value, sizeof value), value;
}
void send(int64_t value) { std::fwrite(&value, sizeof value, 1, stdout); }
void send(const void* from, int64_t bytes) { send(bytes), std::fwrite(from, 1, bytes, stdout); }

void serve_request() {
  const int64_t op = number();
  std::vector<Storage> storages(number());
  for (Storage& storage : storages) storage = Storage(number()), receive(storage.data.get(), storage.bytes);
  std::deque<View> views;
  std::vector<int64_t> arguments(number());
  for (int64_t& argument : arguments) {
    const bool is_tensor = number();
    if (argument = number(); !is_tensor) continue;
    View& tensor = views.emplace_back(View{storages[argument], number(), int32_t(number())});
    for (int64_t dim = number(); dim--;) tensor.sizes.push_back(number()), tensor.strides.push_back(number());
    argument = reinterpret_cast<int64_t>(&tensor);
  }
  std::string error;
  std::unique_ptr<View> result;
  try {
    result.reset(reinterpret_cast<View*>(call(op, arguments.data())));
  } catch (const std::exception& thrown) {
    error = thrown.what();
  }
  send(error.data(), error.size());
  for (const Storage& storage : storages) send(storage.data.get(), storage.bytes);
  send(bool(result));
  if (result) {
    send(result->dtype), send(result->sizes.size());
    for (const int64_t size : result->sizes) send(size);
    send(result->data(), result->storage.bytes);
  }
  std::fflush(stdout);
}

}  // namespace

extern "C" {
int32_t aoti_torch_device_type_cpu() { return 0; }
int32_t aoti_torch_dtype_uint8() { return kUInt8; }
int32_t aoti_torch_dtype_int8() { return kInt8; }
int32_t aoti_torch_dtype_bfloat16() { return kBFloat16; }
int32_t aoti_torch_dtype_float16() { return kFloat16; }
int32_t aoti_torch_dtype_float32() { return kFloat32; }
int32_t aoti_torch_dtype_int32() { return kInt32; }
int32_t aoti_torch_dtype_float64() { return kFloat64; }
int32_t aoti_torch_dtype_int64() { return kInt64; }
AOTITorchError aoti_torch_get_data_ptr(AtenTensorHandle of, void** to) { return *to = view(of).data(), 0; }
AOTITorchError aoti_torch_get_dim(AtenTensorHandle of, int64_t* to) { return *to = view(of).sizes.size(), 0; }
AOTITorchError aoti_torch_get_sizes(AtenTensorHandle of, int64_t** to) { return *to = view(of).sizes.data(), 0; }
AOTITorchError aoti_torch_get_strides(AtenTensorHandle of, int64_t** to) { return *to = view(of).strides.data(), 0; }
AOTITorchError aoti_torch_get_dtype(AtenTensorHandle of, int32_t* to) { return *to = view(of).dtype, 0; }
AOTITorchError aoti_torch_delete_tensor_object(AtenTensorHandle handle) { return delete &view(handle), 0; }

// The kernels ask only for contiguous tensors.
AOTITorchError aoti_torch_empty_strided(int64_t dim, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                        int32_t, int32_t, AtenTensorHandle* to) {
  int64_t bytes = kItemBytes[dtype];
  for (int64_t d = 0; d < dim; ++d) bytes *= sizes[d];
  *to = reinterpret_cast<AtenTensorHandle>(
      new View{Storage(bytes), 0, dtype, {sizes, sizes + dim}, {strides, strides + dim}});
  return 0;
}

// To the same dtype, or from 16 bits to float32.
AOTITorchError aoti_torch_copy_(AtenTensorHandle target, AtenTensorHandle source, int32_t) {
  const View &to = view(target), &from = view(source);
  for (int64_t i = 0; i < to.storage.bytes / kItemBytes[to.dtype]; ++i) {
    if (const char* item = from.element(i); from.dtype == to.dtype) {
      std::memcpy(to.element(i), item, kItemBytes[to.dtype]);
    } else {
      *reinterpret_cast<float*>(to.element(i)) =
          from.dtype == kFloat16 ? float(ce::load_as<ce::Half>(item)) : float(ce::load_as<ce::BFloat16>(item));
    }
  }
  return 0;
}
}

int main() {
  omp_set_num_threads(kThreads);
  for (;;) serve_request();
}
