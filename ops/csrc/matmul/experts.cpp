// packed_expert_linear, the grouped matmul of an MoE layer. See experts.py for its meaning.
#include <numeric>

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
  const int64_t choice_stride = x.size(1) == 1 ? 0 : x.stride(1), row_floats = strip_floats(1, depth);
  weight.visit_with_int8([&]<class W>(W* weights) {
    for_each_task(tasks.size(), true, [&](int64_t i) {
      const Task& task = tasks[i];
      float* strips = scratch<struct ExpertStrips>(task.count * row_floats);
      auto height = [&](int64_t row) { return std::min<int64_t>(kTileRows, task.count - row); };
      for (int64_t row = 0; row < task.count; row += kTileRows) {
        copy_to_strips(strips + row * row_floats, height(row), depth, [&](int r) {
          const int64_t pair = task.pairs[row + r];
          return inputs + pair / choices * x.stride(0) + pair % choices * choice_stride;
        });
      }
      for (int64_t p = task.first; p < task.last; ++p) {
        const W* panel = weights + (task.expert * panels + p) * depth * kPanel;
        const size_t bytes = std::min<int64_t>(kPanel, out_features - p * kPanel) * sizeof(float);
        for (int64_t row = 0; row < task.count; row += kTileRows) {
          float tile[kTileRows * kPanel];
          const Prefetch ahead{reinterpret_cast<const char*>(panel + depth * kPanel), kPanel * sizeof(W)};
          panel_matmul(strips + row * row_floats, height(row), panel, depth, tile, kPanel, ahead);
          for (int r = 0; r < height(row); ++r) {
            std::memcpy(result + task.pairs[row + r] * out_features + p * kPanel, tile + r * kPanel, bytes);
          }
        }
      }
    });
  });
  return out.release();
}

}  // namespace ce
