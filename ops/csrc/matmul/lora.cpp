// add_lora, add_expert_lora and add_embedding_lora. See lora.py for their meaning.
#include <bit>

#include "lora_tile.h"
#include "parts.h"
#include "threads.h"

namespace ce {
namespace {

constexpr int64_t kTaskRows = 64, kTaskColumns = 4096;

struct Entry {
  int64_t start, width, rank, whole, down, up, scale, bias, scaling;
};

// What a field of an Entry points to: floats in the arena, or numbers at a host place.
struct Stored {
  const char* data;
  int dtype;

  Stored(const float* arena, int64_t place)
      : data(place < 0 ? reinterpret_cast<const char*>(-place & ~3) : reinterpret_cast<const char*>(arena + place)),
        dtype(place < 0 ? -place & 3 : 0) {}

  const char* at(int64_t index) const { return data + index * (dtype ? 2 : 4); }
  const float* floats() const { return reinterpret_cast<const float*>(data); }

  template <class F>
  void visit(F&& f) const {
    if (dtype == 0) return f(floats());
    dtype == 1 ? f(reinterpret_cast<const BFloat16*>(data)) : f(reinterpret_cast<const Half*>(data));
  }
};

// Some tokens of one adapter, by the columns [first, end) of one part.
struct Task {
  const Entry* entry;
  const int64_t* tokens;
  int64_t count, first, end;
};

struct Linear {
  const float* x;
  int64_t stride, depth;
  int64_t repeats = 1;  // so many rows of the result have the same input

  int64_t rows() const { return depth; }

  template <int Rows>
  void project(const int64_t* tokens, Stored matrix, int64_t, int64_t first, int64_t end, float* const* out,
               Prefetcher& prefetcher) const {
    const float* inputs[Rows];
    for (int r = 0; r < Rows; ++r) inputs[r] = x + (repeats == 1 ? tokens[r] : tokens[r] / repeats) * stride;
    matrix.visit([&](auto* values) { dots<Rows>(inputs, values, depth, first, end, out, prefetcher); });
  }
};

struct Lookup {
  const int64_t* ids;
  int64_t highest;

  int64_t rows() const { return highest + 1; }

  template <int Rows>
  void project(const int64_t* tokens, Stored matrix, int64_t width, int64_t first, int64_t end,
               float* const* out, Prefetcher&) const {
    matrix.visit([&](auto* values) {
      for (int r = 0; r < Rows; ++r) std::copy_n(values + ids[tokens[r]] * width + first, end - first, out[r] + first);
    });
  }
};

template <class Input>
void run(const Task& task, const Input& input, const float* arena, float* out, int64_t out_stride) {
  const Entry& e = *task.entry;
  float* shrunk_rows = scratch<struct Shrunk>(kLoraRows * e.rank);
  const Stored whole(arena, e.whole), down(arena, e.down), up(arena, e.up);
  const float scaling = std::bit_cast<float>(int32_t(e.scaling));
  // `up` follows `down` if they have one dtype, so one walk prefetches both.
  Prefetcher prefetcher{}, idle{};
  if (std::is_same_v<Input, Linear> && e.rank && e.width <= kTaskColumns && down.dtype == up.dtype) {
    prefetcher = {down.at(kDotColumns * input.rows()), up.at(e.rank * e.width)};
  }
  for (int64_t row = 0; row < task.count; row += kLoraRows) {
    with_rows<kLoraRows>(std::min<int64_t>(kLoraRows, task.count - row), [&](auto height) {
      constexpr int kRows = height;
      const int64_t* tokens = task.tokens + row;
      float *to[kRows], *shrunk[kRows];
      for (int r = 0; r < height; ++r) to[r] = out + tokens[r] * out_stride + e.start, shrunk[r] = shrunk_rows + r * e.rank;
      if (e.whole) input.template project<height>(tokens, whole, e.width, task.first, task.end, to, idle);
      if (e.rank) {
        input.template project<height>(tokens, down, e.rank, 0, e.rank, shrunk, prefetcher);
        for (int64_t i = 0; i < height * e.rank; ++i) shrunk_rows[i] *= scaling;
        up.visit([&](auto* values) { expand<kRows>(shrunk, e.rank, values, e.width, task.first, task.end, to, prefetcher); });
      }
      for (int r = 0; (e.scale || e.bias) && r < height; ++r) {
        const float *scale = Stored(arena, e.scale).floats(), *bias = Stored(arena, e.bias).floats();
        int64_t c = task.first;
        for (; c + kLanes <= task.end; c += kLanes) {
          store(to[r] + c, load(to[r] + c) * (e.scale ? load(scale + c) : splat(1)) + (e.bias ? load(bias + c) : Vec{}));
        }
        for (; c < task.end; ++c) to[r][c] = to[r][c] * (e.scale ? scale[c] : 1) + (e.bias ? bias[c] : 0);
      }
    });
  }
}

// Rows of a result, each with its slot, and an index of [parts, num_slots] entries.
struct Site {
  float* out;
  int64_t rows, columns, stride;
  const int64_t* slots;
  int64_t parts, num_slots;
};

template <class Input>
void apply(const Site& site, const Input& input, const Tensor& arena, const Tensor& index) {
  require(arena.is_dense() && index.is_dense() && index.size(2) * sizeof(int64_t) == sizeof(Entry),
          "add_lora: the arguments do not fit each other");
  const int64_t* slots = site.slots;
  const Entry* entries = reinterpret_cast<const Entry*>(index.longs());
  std::vector<int64_t> tokens;
  for (int64_t t = 0; t < site.rows; ++t) {
    require(0 <= slots[t] && slots[t] < site.num_slots, "add_lora: slot out of range");
    if (slots[t]) tokens.push_back(t);
  }
  std::stable_sort(tokens.begin(), tokens.end(), [&](int64_t a, int64_t b) { return slots[a] < slots[b]; });
  auto fits = [&](int64_t place, int64_t size) { return place <= 0 || place + size <= arena.size(0); };
  std::vector<Task> tasks;
  for (size_t begin = 0, end = 0; begin < tokens.size(); begin = end) {
    const int64_t slot = slots[tokens[begin]];
    while (end < tokens.size() && slots[tokens[end]] == slot && end - begin < kTaskRows) ++end;
    for (int64_t part = 0; part < site.parts; ++part) {
      const Entry& e = entries[part * site.num_slots + slot];
      require(e.start + e.width <= site.columns && fits(e.whole, e.width * input.rows()) &&
                  fits(e.down, e.rank * input.rows()) && fits(e.up, e.rank * e.width) && fits(e.scale, e.width) &&
                  fits(e.bias, e.width),
              "add_lora: an entry of the index is out of range");
      for (int64_t first = 0; first < e.width; first += kTaskColumns) {
        tasks.push_back({&e, &tokens[begin], int64_t(end - begin), first, std::min(first + kTaskColumns, e.width)});
      }
    }
  }
  const float* matrices = arena.floats();
  for_each_task(tasks.size(), true, [&](int64_t i) { run(tasks[i], input, matrices, site.out, site.stride); });
}

Site by_token(const Tensor& out, const Tensor& index, const Tensor& adapter_slots) {
  require(out.is_dense(1) && adapter_slots.size(0) == out.size(0), "add_lora: the arguments do not fit each other");
  return {out.floats(), out.size(0), out.size(1), out.stride(0), adapter_slots.longs(), index.size(0), index.size(1)};
}

}  // namespace

void add_lora(Tensor out, Tensor x, Tensor arena, Tensor index, Tensor adapter_slots, Tensor counts) {
  if (!has_adapters(counts)) return;
  adapter_slots.make_dense();
  x.make_dense(1);
  apply(by_token(out, index, adapter_slots), Linear{x.floats(), x.stride(0), x.size(1)}, arena, index);
}

void add_expert_lora(Tensor out, Tensor x, Tensor ids, Tensor arena, Tensor index, Tensor adapter_slots, Tensor counts) {
  if (!has_adapters(counts)) return;
  adapter_slots.make_dense(), x.make_dense(), ids.make_dense();
  const int64_t choices = ids.size(1), rows = ids.size(0) * choices, experts = index.size(0), num_slots = index.size(1);
  require(out.is_dense() && out.size(0) * out.size(1) == rows && adapter_slots.size(0) == ids.size(0),
          "add_expert_lora: the arguments do not fit each other");
  // Rows are grouped by expert and adapter, as the slots of one part.
  const int64_t *chosen = ids.longs(), *slots = adapter_slots.longs();
  std::vector<int64_t> own(rows);
  for (int64_t row = 0; row < rows; ++row) {
    own[row] = slots[row / choices] ? chosen[row] * num_slots + slots[row / choices] : 0;
  }
  const Site site{out.floats(), rows, out.size(2), out.size(2), own.data(), 1, experts * num_slots};
  apply(site, Linear{x.floats(), x.size(2), x.size(2), choices / x.size(1)}, arena, index);
}

void add_embedding_lora(Tensor out, Tensor ids, Tensor arena, Tensor index, Tensor adapter_slots, Tensor counts) {
  if (!has_adapters(counts)) return;
  adapter_slots.make_dense();
  ids.make_dense();
  const auto [lowest, highest] = std::minmax_element(ids.longs(), ids.longs() + ids.size(0));
  require(*lowest >= 0, "add_embedding_lora: index out of range");
  apply(by_token(out, index, adapter_slots), Lookup{ids.longs(), *highest}, arena, index);
}

}  // namespace ce
