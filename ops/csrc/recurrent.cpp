// causal_conv and state_scan. See recurrent.py for their meaning.
//
// A prefill and a decode do the same arithmetic in the same order, so a result does not depend on where its prompt was
// cut into chunks, or on whether it resumed from a checkpoint.
#include <cmath>

#include "threads.h"

namespace ce {
namespace {

constexpr int kStatePanel = 32;  // STATE_PANEL in recurrent.py
constexpr int kVecs = kStatePanel / kLanes;
constexpr int64_t kConvChannels = 512;  // in one task

// The step's metadata.
struct Sequences {
  const int64_t *slots, *starts, *lengths;
  int64_t count;

  Sequences(Tensor& state, Tensor& state_slots, Tensor& query_starts, Tensor& seq_lens) {
    state_slots.make_dense(), query_starts.make_dense(), seq_lens.make_dense();
    slots = state_slots.longs(), starts = query_starts.longs(), lengths = seq_lens.longs(), count = seq_lens.size(0);
    require(state.is_dense() && std::all_of(slots, slots + count, [&](int64_t slot) { return slot < state.size(0); }),
            "state slot out of range");
  }
  int64_t tokens(int64_t s) const { return starts[s + 1] - starts[s]; }
  bool has_past(int64_t s) const { return slots[s] >= 0 && lengths[s] > tokens(s); }
};

// Rows of one head, a token apart.
struct Rows {
  const float* first;
  int64_t stride;

  const float* operator[](int64_t token) const { return first + token * stride; }
};

// `count` columns, and zeros after them.
CE_INLINE void load_columns(const float* from, int64_t count, Vec (&to)[kVecs]) {
  float padded[kStatePanel];
  if (count < kStatePanel) std::fill(std::copy_n(from, count, padded), padded + kStatePanel, 0.0f), from = padded;
  CE_UNROLL
  for (int v = 0; v < kVecs; ++v) to[v] = load(from + v * kLanes);
}

enum class Decay { kByHead, kByRow, kByElement };

// One panel of one head's matrix, over one sequence's tokens.
struct Panel {
  float* state;  // [size, kStatePanel]
  Rows queries, keys, values, log_decays, betas, rates;
  float* out;
  int64_t out_stride, size, columns, tokens;
};

// A token's factors for each row, and its key times them.
CE_INLINE void decay_rows(const float* log_decay, const float* key, int64_t size, float* factors, float* decayed_key) {
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec logs = {}, keys = {};
    if (i + kLanes <= size) {
      logs = load(log_decay + i), keys = load(key + i);
    } else {
      for (int lane = 0; i + lane < size; ++lane) logs[lane] = log_decay[i + lane], keys[lane] = key[i + lane];
    }
    const Vec factor = exp_nonpositive(logs);
    store(factors + i, factor), store(decayed_key + i, factor * keys);
  }
}

// The panel stays in L1, and each token is one pass over it: it decays, adds, reads with its query, and under the
// delta rule also retrieves with the next token's key.
template <Decay kDecay, bool kDelta>
void scan_panel(const Panel& p) {
  const int64_t size = p.size, padded = ceil_div(size, kLanes) * kLanes;
  float* work = scratch<struct ScanWork>(kDecay == Decay::kByElement ? size * kStatePanel : 3 * padded);
  float *factors = work, *next_factors = work + padded, *decayed_key = work + 2 * padded;
  for (int64_t i = 0; kDecay == Decay::kByElement && i < size; ++i) {
    Vec rates[kVecs];
    load_columns(p.rates[i], p.columns, rates);
    std::memcpy(work + i * kStatePanel, rates, sizeof rates);
  }
  auto probe_of = [&](int64_t t) {
    if constexpr (kDecay == Decay::kByRow) decay_rows(p.log_decays[t], p.keys[t], size, next_factors, decayed_key);
    return kDecay == Decay::kByRow ? decayed_key : p.keys[t];
  };
  Vec retrieved[kVecs] = {};
  const float* probe = probe_of(0);
  for (int64_t i = 0; kDelta && i < size; ++i) {
    CE_UNROLL
    for (int v = 0; v < kVecs; ++v) retrieved[v] += probe[i] * load(p.state + i * kStatePanel + v * kLanes);
  }
  for (int64_t t = 0; t < p.tokens; ++t) {
    const float *query = p.queries[t], *key = p.keys[t];
    const float factor = kDecay == Decay::kByHead ? std::exp(*p.log_decays[t]) : 1.0f;
    Vec added[kVecs], steps[kVecs], read[kVecs] = {};
    load_columns(p.values[t], p.columns, added);
    if constexpr (kDecay == Decay::kByElement) load_columns(p.log_decays[t], p.columns, steps);
    CE_UNROLL
    for (int v = 0; kDelta && v < kVecs; ++v) added[v] = (added[v] - retrieved[v] * factor) * *p.betas[t], retrieved[v] = Vec{};
    std::swap(factors, next_factors);
    probe = probe_of(std::min(t + 1, p.tokens - 1));
    for (int64_t i = 0; i < size; i += 16) __builtin_prefetch(p.queries[t + 3] + i), __builtin_prefetch(p.keys[t + 3] + i);
    __builtin_prefetch(p.values[t + 3]), __builtin_prefetch(p.values[t + 3] + 16);
    // The first token pulls in the next panel, which a decode would otherwise wait for.
    const int64_t ahead = t ? 0 : size * kStatePanel;
    float* row = p.state;
    for (int64_t i = 0; i < size; ++i, row += kStatePanel) {
      if (ahead) __builtin_prefetch(row + ahead, 1, 2), __builtin_prefetch(row + ahead + 16, 1, 2);
      const float q = query[i], k = key[i], next = probe[i], by_row = kDecay == Decay::kByRow ? factors[i] : factor;
      CE_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        Vec decay = splat(by_row);
        if constexpr (kDecay == Decay::kByElement) decay = exp_nonpositive(steps[v] * load(work + i * kStatePanel + v * kLanes));
        const Vec element = load(row + v * kLanes) * decay + k * added[v];
        store(row + v * kLanes, element);
        read[v] += q * element;
        if constexpr (kDelta) retrieved[v] += next * element;
      }
    }
    float result[kStatePanel], *out = p.out + t * p.out_stride;
    CE_UNROLL
    for (int v = 0; v < kVecs; ++v) store((p.columns == kStatePanel ? out : result) + v * kLanes, read[v]);
    if (p.columns < kStatePanel) std::copy_n(result, p.columns, out);
  }
}

}  // namespace

AtenTensorHandle causal_conv(Tensor x, Tensor weight, int64_t dilation, Tensor state, Tensor state_slots,
                             Tensor query_starts, Tensor seq_lens, Tensor /*counts*/) {
  x.make_dense(1), weight.make_dense();
  const Sequences sequences(state, state_slots, query_starts, seq_lens);
  const int64_t channels = x.size(1), width = weight.size(1), kept = state.size(1);
  require(weight.size(0) == channels && state.size(2) == channels && kept >= (width - 1) * dilation,
          "causal_conv: the arguments do not fit each other");
  Tensor out = Tensor::empty({x.size(0), channels});
  const float *inputs = x.floats(), *weights = weight.floats();
  float *states = state.floats(), *result = out.floats();
  for_each_task(ceil_div(channels, kConvChannels), true, [&](int64_t task) {
    const int64_t first = task * kConvChannels, count = std::min(kConvChannels, channels - first);
    float *taps = scratch<struct Taps>((width + 1) * kConvChannels), *zeros = taps + width * kConvChannels;
    for (int64_t j = 0; j < width; ++j) {
      for (int64_t c = 0; c < count; ++c) taps[j * kConvChannels + c] = weights[(first + c) * width + j];
    }
    std::fill_n(zeros, count, 0.0f);
    for (int64_t s = 0; s < sequences.count; ++s) {
      const int64_t start = sequences.starts[s], tokens = sequences.tokens(s);
      float* past = states + std::max<int64_t>(sequences.slots[s], 0) * kept * channels + first;
      auto input = [&](int64_t t) -> const float* {
        return t >= 0 ? inputs + (start + t) * x.stride(0) + first : sequences.has_past(s) ? past + (kept + t) * channels : zeros;
      };
      for (int64_t t = 0; t < tokens; ++t) {
        float* to = result + (start + t) * channels + first;
        for (int64_t j = 0; j < width; ++j) {
          const float *from = input(t - (width - 1 - j) * dilation), *tap = taps + j * kConvChannels, *sum = j ? to : zeros;
          int64_t c = 0;
          for (; c + kLanes <= count; c += kLanes) store(to + c, load(sum + c) + load(from + c) * load(tap + c));
          for (; c < count; ++c) to[c] = sum[c] + from[c] * tap[c];
        }
      }
      // Oldest first, so that a row is read before it is overwritten.
      for (int64_t i = 0; tokens && sequences.slots[s] >= 0 && i < kept; ++i) {
        std::copy_n(input(tokens - kept + i), count, past + i * channels);
      }
    }
  });
  return out.release();
}

AtenTensorHandle state_scan(Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor beta, Tensor rates,
                            Tensor state, Tensor state_slots, Tensor query_starts, Tensor seq_lens, Tensor /*counts*/) {
  query.make_dense(2), key.make_dense(2), value.make_dense(2), log_decay.make_dense(2), rates.make_dense();
  const Sequences sequences(state, state_slots, query_starts, seq_lens);
  const int64_t heads = value.size(1), width = value.size(2), size = key.size(2), panels = ceil_div(width, kStatePanel);
  const bool by_head = !rates && log_decay.size(2) == 1;
  require(state.size(1) == heads && state.size(2) == panels && state.size(3) == size && query.size(2) == size &&
              query.size(1) == key.size(1) && heads % key.size(1) == 0 && log_decay.size(1) == heads &&
              (by_head || log_decay.size(2) == (rates ? width : size)) && !(rates && beta),
          "state_scan: the arguments do not fit each other");
  const auto scan = rates     ? scan_panel<Decay::kByElement, false>
                    : by_head ? (beta ? scan_panel<Decay::kByHead, true> : scan_panel<Decay::kByHead, false>)
                              : (beta ? scan_panel<Decay::kByRow, true> : scan_panel<Decay::kByRow, false>);
  Tensor out = Tensor::empty({value.size(0), heads, width});
  const float *queries = query.floats(), *keys = key.floats(), *values = value.floats(), *log_decays = log_decay.floats();
  const float *betas = beta ? beta.floats() : nullptr, *all_rates = rates ? rates.floats() : nullptr;
  float *states = state.floats(), *result = out.floats();
  const int64_t group = heads / key.size(1), floats = size * kStatePanel;
  for_each_task(sequences.count * heads * panels, true, [&](int64_t task) {
    const int64_t s = task / (heads * panels), h = task / panels % heads, column = task % panels * kStatePanel;
    const int64_t start = sequences.starts[s], slot = sequences.slots[s];
    if (!sequences.tokens(s)) return;
    float* own = slot < 0 ? scratch<struct NoSlot>(floats) : states + (slot * heads * panels + task % (heads * panels)) * floats;
    if (!sequences.has_past(s)) std::fill_n(own, floats, 0.0f);
    auto rows = [&](const float* data, const Tensor& tensor, int64_t head, int64_t offset = 0) {
      return data ? Rows{data + start * tensor.stride(0) + head * tensor.stride(1) + offset, tensor.stride(0)} : Rows{};
    };
    scan({own, rows(queries, query, h / group), rows(keys, key, h / group), rows(values, value, h, column),
          rows(log_decays, log_decay, h, all_rates ? column : 0), rows(betas, beta, h),
          all_rates ? Rows{all_rates + h * size * width + column, width} : Rows{},
          result + (start * heads + h) * width + column, heads * width, size,
          std::min<int64_t>(kStatePanel, width - column), sequences.tokens(s)});
  });
  return out.release();
}

}  // namespace ce
