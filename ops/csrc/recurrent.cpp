// causal_conv and state_scan. See recurrent.py for their meaning.
//
// A prefill and a decode do the same arithmetic in the same order, so a result does not depend on where its prompt was
// cut into chunks, on whether it resumed from a checkpoint, or on which tokens were replayed from the tape.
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

// The inputs of each slot's uncommitted tokens, and the step's counts of them. Without a tape those are zero.
struct Tape {
  float* slots = nullptr;
  const int64_t *replayed_counts = nullptr, *uncommitted_counts = nullptr;
  int64_t tokens = 0, features;

  Tape(Tensor& tape, Tensor& num_replayed, Tensor& num_uncommitted, int64_t features, const Sequences& sequences)
      : features(features) {
    if (!tape) return;
    num_replayed.make_dense(), num_uncommitted.make_dense();
    slots = tape.floats(), tokens = tape.size(1) / features;
    replayed_counts = num_replayed.longs(), uncommitted_counts = num_uncommitted.longs();
    require(tape.is_dense() && tape.size(1) == tokens * features, "the tape does not fit the inputs");
    for (int64_t s = 0; s < sequences.count; ++s) {
      const int64_t used = std::max(replayed(s), uncommitted(s)), slot = sequences.slots[s];
      require(!used || (used <= tokens && uncommitted(s) <= sequences.tokens(s) && 0 <= slot && slot < tape.size(0)),
              "the drafts do not fit the tape");
    }
  }
  int64_t replayed(int64_t s) const { return slots ? replayed_counts[s] : 0; }
  int64_t uncommitted(int64_t s) const { return slots ? uncommitted_counts[s] : 0; }
  // Where a slot's rows of one input begin. The inputs before it have so many features.
  float* section(int64_t slot, int64_t features_before) const { return slots + (slot * features + features_before) * tokens; }
};

// Rows of one head, a token apart.
struct Rows {
  const float* first;
  int64_t stride;

  const float* operator[](int64_t token) const { return first + token * stride; }
};

// One of a scan's inputs, [tokens, heads, size], which may be absent.
struct ScanInput {
  const float* data = nullptr;
  int64_t heads = 0, size = 0, token_stride = 0, head_stride = 0, features_before;

  ScanInput(Tensor& tensor, int64_t size, int64_t features_before) : features_before(features_before) {
    if (!tensor) return;
    data = tensor.floats(), heads = tensor.size(1), this->size = size;
    token_stride = tensor.stride(0), head_stride = tensor.stride(1);
  }
  int64_t features_up_to_next() const { return features_before + heads * size; }

  Rows in_batch(int64_t token, int64_t head, int64_t column) const {
    return data ? Rows{data + token * token_stride + head * head_stride + column, token_stride} : Rows{};
  }
  Rows on_tape(const Tape& tape, int64_t slot, int64_t head, int64_t column) const {
    return data ? Rows{tape.section(slot, features_before) + head * size + column, heads * size} : Rows{};
  }
  void record(const Tape& tape, int64_t slot, int64_t first_token, int64_t count) const {
    float* to = tape.section(slot, features_before);
    for (int64_t i = 0; i < count * heads; ++i) std::copy_n(in_batch(first_token + i / heads, i % heads, 0)[0], size, to + i * size);
  }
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
                             Tensor query_starts, Tensor seq_lens, Tensor /*counts*/, Tensor tape_slots,
                             Tensor num_replayed, Tensor num_uncommitted) {
  x.make_dense(1), weight.make_dense();
  const Sequences sequences(state, state_slots, query_starts, seq_lens);
  const int64_t channels = x.size(1), width = weight.size(1), kept = state.size(1);
  require(weight.size(0) == channels && state.size(2) == channels && kept >= (width - 1) * dilation,
          "causal_conv: the arguments do not fit each other");
  const Tape tape(tape_slots, num_replayed, num_uncommitted, channels, sequences);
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
      auto earlier = [&](int64_t t) -> const float* { return sequences.has_past(s) ? past + (kept + t) * channels : zeros; };
      auto input = [&](int64_t t) { return t >= 0 ? inputs + (start + t) * x.stride(0) + first : earlier(t); };
      auto taped = [&](int64_t t) { return tape.section(sequences.slots[s], 0) + t * channels + first; };
      // Oldest first, so that a row is read before it is overwritten.
      auto commit = [&](int64_t added, auto row) {
        for (int64_t i = 0; added && sequences.slots[s] >= 0 && i < kept; ++i) {
          const int64_t t = added - kept + i;
          std::copy_n(t >= 0 ? row(t) : earlier(t), count, past + i * channels);
        }
      };
      commit(tape.replayed(s), taped);
      for (int64_t t = 0; t < tokens; ++t) {
        float* to = result + (start + t) * channels + first;
        for (int64_t j = 0; j < width; ++j) {
          const float *from = input(t - (width - 1 - j) * dilation), *tap = taps + j * kConvChannels, *sum = j ? to : zeros;
          int64_t c = 0;
          for (; c + kLanes <= count; c += kLanes) store(to + c, load(sum + c) + load(from + c) * load(tap + c));
          for (; c < count; ++c) to[c] = sum[c] + from[c] * tap[c];
        }
      }
      const int64_t committed = tokens - tape.uncommitted(s);
      commit(committed, input);
      for (int64_t t = committed; t < tokens; ++t) std::copy_n(input(t), count, taped(t - committed));
    }
  });
  return out.release();
}

AtenTensorHandle state_scan(Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor beta, Tensor rates,
                            Tensor state, Tensor state_slots, Tensor query_starts, Tensor seq_lens, Tensor /*counts*/,
                            Tensor tape_slots, Tensor num_replayed, Tensor num_uncommitted) {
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
  const ScanInput queries(query, size, 0), keys(key, size, queries.features_up_to_next());
  const ScanInput values(value, width, keys.features_up_to_next());
  const ScanInput log_decays(log_decay, log_decay.size(2), values.features_up_to_next());
  const ScanInput betas(beta, 1, log_decays.features_up_to_next());
  const Tape tape(tape_slots, num_replayed, num_uncommitted, betas.features_up_to_next(), sequences);
  const float* all_rates = rates ? rates.floats() : nullptr;
  float *states = state.floats(), *result = out.floats();
  const int64_t group = heads / key.size(1), floats = size * kStatePanel;
  for_each_task(sequences.count * heads * panels, true, [&](int64_t task) {
    const int64_t s = task / (heads * panels), h = task / panels % heads, column = task % panels * kStatePanel;
    const int64_t start = sequences.starts[s], slot = sequences.slots[s];
    if (!sequences.tokens(s)) return;
    float* own = slot < 0 ? scratch<struct NoSlot>(floats) : states + (slot * heads * panels + task % (heads * panels)) * floats;
    if (!sequences.has_past(s)) std::fill_n(own, floats, 0.0f);
    // `rows(input, head, column)` says where the tokens are.
    auto advance = [&](float* matrix, int64_t tokens, auto rows, float* to, int64_t out_stride) {
      scan({matrix, rows(queries, h / group, 0), rows(keys, h / group, 0), rows(values, h, column),
            rows(log_decays, h, all_rates ? column : 0), rows(betas, h, 0),
            all_rates ? Rows{all_rates + h * size * width + column, width} : Rows{}, to, out_stride, size,
            std::min<int64_t>(kStatePanel, width - column), tokens});
    };
    auto advance_in_batch = [&](float* matrix, int64_t first, int64_t tokens) {
      auto rows = [&](const ScanInput& input, int64_t head, int64_t at) { return input.in_batch(first, head, at); };
      advance(matrix, tokens, rows, result + (first * heads + h) * width + column, heads * width);
    };
    if (tape.replayed(s)) {
      float unused[kStatePanel];
      auto rows = [&](const ScanInput& input, int64_t head, int64_t at) { return input.on_tape(tape, slot, head, at); };
      advance(own, tape.replayed(s), rows, unused, 0);
    }
    const int64_t committed = sequences.tokens(s) - tape.uncommitted(s);
    if (committed) advance_in_batch(own, start, committed);
    if (tape.uncommitted(s)) {
      float* copy = scratch<struct Uncommitted>(floats);
      std::copy_n(own, floats, copy);
      advance_in_batch(copy, start + committed, tape.uncommitted(s));
    }
  });
  // Several tasks replay the same queries and keys, so the tape is written only now.
  for (int64_t s = 0; s < sequences.count; ++s) {
    if (!tape.uncommitted(s)) continue;
    for (const ScanInput& input : {queries, keys, values, log_decays, betas}) {
      input.record(tape, sequences.slots[s], sequences.starts[s + 1] - tape.uncommitted(s), tape.uncommitted(s));
    }
  }
  return out.release();
}

}  // namespace ce
