// sample_tokens and token_logprobs. See sample.py for their meaning.
#include <cmath>

#include "threads.h"

namespace ce {
namespace {

constexpr int64_t kBucket = 256;       // BUCKET in sample.py
constexpr uint32_t kOctave = 1 << 23;  // what doubling a float adds to its bits

// What one bucket's weights >= floor amount to.
template <bool ByCount>
CE_INLINE float bucket_amount(const float* weights, float floor) {
  Vec sums[4] = {};
  for (int64_t i = 0; i < kBucket; i += 4 * kLanes) {
    CE_UNROLL
    for (int j = 0; j < 4; ++j) {
      const Vec w = load(weights + i + j * kLanes);
      sums[j] += w >= floor ? (ByCount ? splat(1) : w) : Vec{};
    }
  }
  return sum_of(sums[0] + sums[1] + (sums[2] + sums[3]));
}

// The largest weight w for which the weights >= w amount to `goal`: in number if `ByCount`, else in mass.
// Positive floats order as their bits do, so a bisection over the bits finds it without sorting.
template <bool ByCount>
float cutoff(const float* weights, int64_t size, float floor, double goal) {
  float* open = scratch<struct Undecided>(size);
  uint32_t low = load_as<uint32_t>(&floor), high = 0x3f800001;  // the largest weight is 1
  double at_high = 0;                                           // what the weights >= high amount to
  double dropped = 0;                                           // the part of that which `weights` no longer holds
  uint32_t narrow = kOctave / 8;
  while (high - low > 1) {
    // The cutoff is seldom far below the top, so the first guesses step down from there.
    const uint32_t middle = std::max(low + (high - low) / 2, high - std::min(high, 4 * kOctave));
    const float trial = load_as<float>(&middle);
    double amount = dropped;
    for (int64_t start = 0; start < size; start += kBucket) {
      amount += bucket_amount<ByCount>(weights + start, trial);
    }
    if (amount < goal) {
      high = middle, at_high = amount;
    } else {
      low = middle;
    }
    // Later rounds need only the weights in [low, high). Picking them out is slow until they are few.
    if (size == kBucket || high - low > narrow) continue;
    const float least = load_as<float>(&low), ceiling = load_as<float>(&high);
    int64_t undecided = 0;
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec w = load(weights + i);
      for (uint32_t lanes = lanes_set((w >= least) & (w < ceiling)); lanes; lanes &= lanes - 1) {
        open[undecided++] = w[__builtin_ctz(lanes)];
      }
    }
    size = std::max<int64_t>(ceil_div(undecided, kBucket), 1) * kBucket;
    std::fill(open + undecided, open + size, 0.0f);
    weights = open, dropped = at_high, narrow = (high - low) / 16;
  }
  return load_as<float>(&low);
}

// The index at which the cumulative sum of the weights >= floor passes the fraction `u` of their total.
int64_t inverse_cdf(const float* weights, int64_t size, float floor, double u) {
  double total = 0, running = 0;
  for (int64_t i = 0; i < size; ++i) total += weights[i] >= floor ? weights[i] : 0;
  for (int64_t i = 0; i < size; ++i) {
    running += weights[i] >= floor ? weights[i] : 0;
    if (running > u * total) return i;
  }
  return -1;
}

int64_t sample_row(const float* logits, int64_t vocab, const double* settings) {
  const double temperature = settings[0], top_k = settings[1], top_p = settings[2], min_p = settings[3];
  const int64_t buckets = ceil_div(vocab, kBucket), size = buckets * kBucket;
  float *weights = scratch<struct Weights>(size + buckets), *masses = weights + size;
  std::copy_n(logits, vocab, weights);
  std::fill(weights + vocab, weights + size, -kInfinity);
  float top = -kInfinity;
  int64_t best = 0;
  Vec invalid = {};
  for (int64_t b = 0; b < buckets; ++b) {
    Vec tops = splat(-kInfinity);
    for (int64_t i = b * kBucket; i < (b + 1) * kBucket; i += kLanes) {
      const Vec v = load(weights + i);
      tops = max(tops, v);
      invalid = v != v ? splat(1) : invalid;
    }
    if (max_of(tops) > top) top = max_of(tops), best = b * kBucket;
  }
  if (max_of(invalid) > 0 || top == kInfinity || top == -kInfinity) return -1;
  if (temperature == 0) return std::find(weights + best, weights + size, top) - weights;

  for (int64_t i = 0; i < size; i += kLanes) {
    store(weights + i, exp_nonpositive((load(weights + i) - top) / float(temperature)));
  }
  auto weigh_buckets = [&](float floor) {
    double total = 0;
    for (int64_t b = 0; b < buckets; ++b) total += masses[b] = bucket_amount<false>(weights + b * kBucket, floor);
    return total;
  };
  float floor = 0;
  if (top_k > 0 && top_k < vocab) floor = cutoff<true>(weights, size, floor, top_k);
  if (top_p < 1) floor = cutoff<false>(weights, size, floor, top_p * weigh_buckets(floor));
  floor = std::max<float>(floor, min_p);
  weigh_buckets(floor);
  const int64_t bucket = inverse_cdf(masses, buckets, 0, settings[4]);
  return bucket * kBucket + inverse_cdf(weights + bucket * kBucket, kBucket, floor, settings[5]);
}

// out = the token's log-probability, the `count` best ones, and the ids of those. Of equal logits, the first is better.
void score_row(const float* logits, int64_t vocab, int64_t token, int64_t count, double* out) {
  const int64_t size = ceil_div(vocab, kBucket) * kBucket;
  float* padded = scratch<struct Padded>(size);
  std::copy_n(logits, vocab, padded);
  std::fill(padded + vocab, padded + size, -kInfinity);

  // A heap of the best tokens so far, with the worst of them in front. Few later tokens are above that one.
  std::vector<int64_t> best(std::max<int64_t>(count, 1));
  auto rank = [&](int64_t i) { return padded[i] == padded[i] ? padded[i] : -kInfinity; };
  auto is_better = [&](int64_t a, int64_t b) { return rank(a) > rank(b) || (rank(a) == rank(b) && a < b); };
  for (size_t i = 0; i < best.size(); ++i) best[i] = i;
  std::make_heap(best.begin(), best.end(), is_better);
  float worst = rank(best[0]);
  for (int64_t i = 0; i < size; i += kLanes) {
    for (uint32_t lanes = lanes_set(load(padded + i) > worst); lanes; lanes &= lanes - 1) {
      const int64_t candidate = i + __builtin_ctz(lanes);
      if (candidate < std::ssize(best) || padded[candidate] <= worst) continue;
      std::pop_heap(best.begin(), best.end(), is_better);
      best.back() = candidate;
      std::push_heap(best.begin(), best.end(), is_better);
      worst = rank(best[0]);
    }
  }
  std::sort_heap(best.begin(), best.end(), is_better);

  const float top = rank(best[0]);
  double total = 0;
  for (int64_t start = 0; start < size; start += kBucket) {
    Vec sums = {};
    for (int64_t i = start; i < start + kBucket; i += kLanes) sums += exp_nonpositive(load(padded + i) - top);
    total += sum_of(sums);
  }
  const float log_total = std::log(total);
  auto logprob = [&](int64_t i) { return padded[i] - top - log_total; };
  out[0] = logprob(token);
  for (int64_t i = 0; i < count; ++i) {
    out[1 + i] = logprob(best[i]);
    out[1 + count + i] = best[i];
  }
}

}  // namespace

AtenTensorHandle token_logprobs(Tensor logits, Tensor token_ids, int64_t num_top) {
  logits.make_floats(), logits.make_dense(1), token_ids.make_dense();
  const int64_t rows = logits.size(0), vocab = logits.size(1), width = 1 + 2 * num_top, *ids = token_ids.longs();
  require(token_ids.size(0) == rows && 0 <= num_top && num_top <= vocab &&
              std::all_of(ids, ids + rows, [&](int64_t id) { return id < vocab; }),
          "token_logprobs: the arguments do not fit each other");
  Tensor out = Tensor::empty({rows, width}, aoti_torch_dtype_float64());
  const float* scores = logits.floats();
  auto* results = static_cast<double*>(out.raw());
  for_each_task(rows, true, [&](int64_t r) {
    score_row(scores + r * logits.stride(0), vocab, std::max<int64_t>(ids[r], 0), num_top, results + r * width);
  });
  return out.release();
}

AtenTensorHandle sample_tokens(Tensor logits, Tensor settings, int64_t /*effort*/) {
  logits.make_dense(1), settings.make_dense();
  const int64_t rows = logits.size(0);
  require(settings.dtype() == aoti_torch_dtype_float64() && settings.size(0) == rows && settings.size(1) == 6,
          "sample_tokens: settings must be float64, [rows, 6]");
  Tensor out = Tensor::empty({rows}, aoti_torch_dtype_int64());
  const float* scores = logits.floats();
  int64_t* tokens = out.longs();
  for_each_task(rows, true, [&](int64_t r) {
    tokens[r] = sample_row(scores + r * logits.stride(0), logits.size(1), static_cast<double*>(settings.raw()) + r * 6);
  });
  return out.release();
}

}  // namespace ce
