// Whole decode steps, one after another: a chain from token ids to logits, the sampler, and the record's advance.
// See `Chain.decode` in chain.py.
#pragma once

#include <chrono>

#include "chain.h"

extern "C" AOTITorchError aoti_torch_cpu_sample_tokens(AtenTensorHandle, AtenTensorHandle, int64_t, AtenTensorHandle*);

namespace ce {

// To the step in which each sequence computes the token that it has just sampled.
inline void advance(const std::vector<torch::stable::Tensor>& record, const int64_t* sampled, int64_t block_size) {
  const Tensor token_ids(record[0].get()), positions(record[1].get()), seq_lens(record[2].get());
  const int64_t rows = token_ids.size(0);
  for (int64_t r = 0; r < rows; ++r) token_ids.longs()[r] = sampled[r], ++positions.longs()[r], ++seq_lens.longs()[r];
  for (size_t group = 3; group < record.size(); group += 2) {
    const Tensor slots(record[group].get()), tables(record[group + 1].get());
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t position = positions.longs()[r], index = position / block_size;
      const int64_t* table = tables.longs() + r * tables.stride(0);
      slots.longs()[r] = index < tables.size(1) ? table[index] * block_size + position % block_size : -1;
    }
  }
}

// Returns the tokens, step by step, and then the nanoseconds that the chain took.
inline std::vector<int64_t> decode(int64_t chain, std::vector<torch::stable::Tensor> given, bool with_spin_pool,
                                   std::vector<torch::stable::Tensor> record, int64_t block_size,
                                   std::vector<double> settings, std::vector<int64_t> stop_tokens, int64_t interrupt) {
  constexpr int64_t kSettings = 6;
  const int64_t rows = Tensor(record[0].get()).size(0), numbers = rows * kSettings;
  require(settings.size() % numbers == 0, "decode: the settings do not fit the batch");
  const torch::stable::Tensor own(Tensor::empty({rows, kSettings}, aoti_torch_dtype_float64()).release());
  auto stops = [&](int64_t token) { return token < 0 || std::ranges::count(stop_tokens, token); };
  std::vector<int64_t> tokens;
  std::chrono::nanoseconds spent{};
  for (size_t first = 0; first < settings.size(); first += numbers) {
    const auto started = std::chrono::steady_clock::now();
    const auto logits = Chain::run(chain, given, with_spin_pool);
    spent += std::chrono::steady_clock::now() - started;
    std::copy_n(settings.data() + first, numbers, static_cast<double*>(Tensor(own.get()).raw()));
    AtenTensorHandle handle = nullptr;
    require(!aoti_torch_cpu_sample_tokens(logits.back().get(), own.get(), 0, &handle), "the sampler failed");
    const Tensor sampled(handle, true);
    require(sampled.size(0) == rows, "decode: the logits do not fit the batch");
    tokens.insert(tokens.end(), sampled.longs(), sampled.longs() + rows);
    advance(record, sampled.longs(), block_size);
    if (std::any_of(tokens.end() - rows, tokens.end(), stops)) break;
    if (__atomic_exchange_n(reinterpret_cast<int64_t*>(interrupt), 0, __ATOMIC_ACQUIRE)) break;
  }
  tokens.push_back(spent.count());
  return tokens;
}

}  // namespace ce

STABLE_TORCH_LIBRARY_FRAGMENT(compile_engine_chain, m) {
  m.def(
      "decode(int chain, Tensor[] given, bool with_spin_pool, Tensor[] record, int block_size, float[] settings, "
      "int[] stop_tokens, int interrupt) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(compile_engine_chain, CompositeExplicitAutograd, m) { m.impl("decode", TORCH_BOX(&ce::decode)); }
