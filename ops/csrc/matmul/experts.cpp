// packed_expert_linear, the grouped matmul of an MoE layer. See experts.py for its meaning.
#include <numeric>

#include "amx/linear.h"
#include "matmul.h"
#include "threads.h"

namespace ce {
namespace {

constexpr int64_t kTaskRows = 8 * kTileRows;

// Some of the (token, choice) pairs of one expert, by the panels [first, last).
struct Task {
  int64_t expert;
  const int64_t* pairs;
  int64_t count, first, last;
};

// `input(r)` and `output(r)` are the addresses of the task's rows, and `weights` are its expert's.
template <class W, class Input, class Output>
void multiply(const Task& task, const W* weights, int64_t depth, int64_t columns, Input input, Output output) {
  if constexpr (amx::kIsOn && std::is_same_v<W, BFloat16>) {
    const amx::SplitRows<float> rows(task.count, depth, input);
    for (int64_t p = task.first; p < task.last; ++p) {
      auto in_panel = [&](int64_t r) { return output(r) + p * kPanel; };
      rows.times_plain_panel(weights + p * depth * kPanel, columns - p * kPanel, in_panel);
    }
    return;
  }
  const int64_t row_floats = strip_floats(1, depth);
  float* strips = scratch<struct ExpertStrips>(task.count * row_floats);
  auto height = [&](int64_t row) { return std::min<int64_t>(kTileRows, task.count - row); };
  for (int64_t row = 0; row < task.count; row += kTileRows) {
    copy_to_strips(strips + row * row_floats, height(row), depth, [&](int r) { return input(row + r); });
  }
  for (int64_t p = task.first; p < task.last; ++p) {
    const W* panel = weights + p * depth * kPanel;
    const size_t bytes = std::min<int64_t>(kPanel, columns - p * kPanel) * sizeof(float);
    for (int64_t row = 0; row < task.count; row += kTileRows) {
      float tile[kTileRows * kPanel];
      const Prefetch ahead{reinterpret_cast<const char*>(panel + depth * kPanel), kPanel * sizeof(W)};
      panel_matmul(strips + row * row_floats, height(row), panel, depth, tile, kPanel, ahead);
      for (int r = 0; r < height(row); ++r) std::memcpy(output(row + r) + p * kPanel, tile + r * kPanel, bytes);
    }
  }
}

}  // namespace

AtenTensorHandle packed_expert_linear(Tensor x, Tensor weight, Tensor ids, int64_t out_features) {
  x.make_dense(2), ids.make_dense();
  const int64_t choices = ids.size(1), count = ids.size(0) * choices, depth = x.size(2), panels = weight.size(1);
  const int64_t* id = ids.longs();
  require(weight.is_dense() && weight.size(2) == depth && panels == ceil_div(out_features, kPanel) &&
              x.size(0) == ids.size(0) && (x.size(1) == 1 || x.size(1) == choices),
          "packed_expert_linear: the arguments do not fit each other");
  require(std::all_of(id, id + count, [&](int64_t e) { return 0 <= e && e < weight.size(0); }),
          "packed_expert_linear: expert out of range");
  std::vector<int64_t> pairs(count);
  std::iota(pairs.begin(), pairs.end(), 0);
  std::stable_sort(pairs.begin(), pairs.end(), [&](int64_t a, int64_t b) { return id[a] < id[b]; });
  // A lone token's few experts are split across threads by their panels too.
  const int64_t splits = std::min<int64_t>(count < 64 ? threads() : 1, panels);
  std::vector<Task> tasks;
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    while (end < count && id[pairs[end]] == id[pairs[begin]] && end - begin < kTaskRows) ++end;
    for (int64_t s = 0; s < splits; ++s) {
      tasks.push_back({id[pairs[begin]], &pairs[begin], end - begin, s * panels / splits, (s + 1) * panels / splits});
    }
  }
  Tensor out = Tensor::empty({ids.size(0), choices, out_features});
  const float* inputs = x.floats();
  float* result = out.floats();
  const int64_t choice_stride = x.size(1) == 1 ? 0 : x.stride(1);
  weight.visit_stored([&](const auto* weights) {
    for_each_task(tasks.size(), true, [&](int64_t i) {
      const Task& task = tasks[i];
      auto input = [&](int64_t r) {
        return inputs + task.pairs[r] / choices * x.stride(0) + task.pairs[r] % choices * choice_stride;
      };
      auto output = [&](int64_t r) { return result + task.pairs[r] * out_features; };
      multiply(task, weights + task.expert * panels * depth * kPanel, depth, out_features, input, output);
    });
  });
  return out.release();
}

}  // namespace ce
