// write_kv, prefill_attention and decode_attention. See attention.py for their meaning.
#include <optional>

#include "attention_latent.h"
#include "attention_tile.h"
#include "threads.h"

namespace ce {
namespace {

constexpr int kPrefillRows = 8 * kTileRows;  // rows that share a span of keys while it is in the cache
// Keys are summed in fixed splits, which are merged in order. So a token's result depends neither on its batch, nor on
// whether it is a decode, a draft or a part of a prompt.
constexpr int64_t kSplitKeys = 4 * kSpan;

// Rows [row, row + count) of one KV head of one sequence, over the keys [first_key, end_key).
struct Task {
  int64_t sequence, kv_head, row, count, first_key, end_key;
};

// How many of a cache's features are the bytes of a scale.
int64_t scale_features(const Tensor& cache) { return cache.dtype() == aoti_torch_dtype_int8() ? sizeof(float) : 0; }

// The arguments that both kinds of attention take.
struct Attention {
  Tensor &query, &key_cache, &value_cache, &block_tables, &query_starts, &seq_lens, &sinks;
  double scale;
  int64_t window, chunk;
  double softcap;
  Tensor& ahead;
  int64_t heads = query.size(1), kv_heads = key_cache.size(1), group = heads / kv_heads;
  int64_t key_size = query.size(2), value_size = value_cache.size(3) - scale_features(value_cache);
  bool is_bf16 = query.dtype() == aoti_torch_dtype_bfloat16();  // and so is the result
  int64_t stored_size = key_cache.size(2) - scale_features(key_cache);  // of a key
  bool latent = key_size == stored_size + value_size;
  bool fits_pairs = amx::kIsOn ? amx::fits_attention(key_size, value_size) : kHasPairs && key_size % 2 == 0;
  bool paired = fits_pairs && !latent && is_bf16 && key_cache.dtype() == query.dtype();
  const float* sink;
  const int64_t *tables, *starts, *lengths, *later;

  void prepare() {
    query.make_dense(2), block_tables.make_dense(1), query_starts.make_dense(), seq_lens.make_dense();
    sinks.make_dense(), ahead.make_dense();
    require(key_cache.is_dense(1) && value_cache.is_dense(1) && key_cache.dtype() == value_cache.dtype() &&
                (latent || key_size == stored_size) && key_cache.size(3) == kBlock &&
                heads % kv_heads == 0,
            "attention: the cache does not fit the query");
    require(is_bf16 || query.dtype() == aoti_torch_dtype_float32(), "attention: the query must be float32 or bfloat16");
    sink = sinks ? sinks.floats() : nullptr;
    later = ahead ? ahead.longs() : nullptr;
    tables = block_tables.longs(), starts = query_starts.longs(), lengths = seq_lens.longs();
  }

  int64_t first_visible(int64_t position) const {
    return std::max<int64_t>({0, window ? position - window + 1 : 0, chunk > 0 ? position / chunk * chunk : 0});
  }
  int64_t end_visible(int64_t position, int64_t length) const {
    return chunk >= 0 ? position + 1 : window ? std::min(position + window, length) : length;
  }
  int64_t token(const Task& task, int64_t r) const { return starts[task.sequence] + (task.row + r) / group; }
  int64_t head(const Task& task, int64_t r) const { return task.kv_head * group + (task.row + r) % group; }

  template <class C>
  PagedHead<C> head_of(const C* keys, const Task& task) const {
    return {keys + task.kv_head * key_cache.stride(1),
            static_cast<const C*>(value_cache.raw()) + task.kv_head * value_cache.stride(1),
            key_cache.stride(0), value_cache.stride(0), stored_size, value_size,
            tables + task.sequence * block_tables.stride(0)};
  }

  void copy_query(int64_t token, int64_t head, float* to, int64_t step) const {
    const int64_t size = key_size;
    const float factor = scale;
    query.visit([&](const auto* from) {
      from += token * query.stride(0) + head * query.stride(1);
      if (paired) {
        for (int64_t d = 0; d < size; d += 2, to += step) *to = load_as<float>(from + d);
      } else {
        for (int64_t d = 0; d < size; ++d, to += step) *to = float(from[d]) * factor;
      }
    });
  }

  int64_t position(const Task& task, int64_t r) const {
    return lengths[task.sequence] - (starts[task.sequence + 1] - token(task, r));
  }
  int64_t end_of(const Task& task, int64_t r) const {
    return end_visible(position(task, r) + (later ? later[token(task, r)] : 0), lengths[task.sequence]);
  }

  // Returns the task's queries in tiles, which last until this thread's next call.
  template <class C>
  const float* tiled_queries(const C*, const Task& task) const {
    float* tiles = scratch<struct Queries>((task.count + amx::kRows) * key_size);  // AMX loads whole tiles
    for (int64_t r = 0; r < task.count; ++r) {
      if (amx::kIsOn && paired) {
        copy_query(token(task, r), head(task, r), tiles + r * key_size, 1);
        continue;
      }
      const int64_t tile = r / kTileRows * kTileRows, height = std::min<int64_t>(kTileRows, task.count - tile);
      copy_query(token(task, r), head(task, r), tiles + tile * key_size + r - tile, height);
      if constexpr (kIsInt8<C>) hadamard(tiles + tile * key_size + r - tile, stored_size, height);
    }
    return tiles;
  }

  // Leaves the softmax of each row in `rows`, and its weighted values, not yet normalized, in `sums`.
  // `next` is the task that this thread is likely to run next, if there is one.
  template <class C>
  void run(const C* keys, const float* tiles, const Task& task, const Task* next, Row* rows, float* sums) const {
    const PagedHead<C> paged = head_of(keys, task);
    auto height = [&](int64_t tile) { return std::min<int64_t>(kTileRows, task.count - tile); };
    for (int64_t r = 0; r < task.count; ++r) {
      rows[r] = Row{std::max(first_visible(position(task, r)), task.first_key), std::min(end_of(task, r), task.end_key)};
    }
    std::fill_n(sums, task.count * value_size, 0.0f);
    const int64_t first = rows[0].first / kSpan * kSpan, end = rows[task.count - 1].end;
    Scoring scoring{float(scale), float(softcap), paired};
    std::optional<amx::Tiles> amx_tiles;
    if (amx::kIsOn && paired) scoring.tiles = &amx_tiles.emplace(amx::kRowBytes);
    if (latent) {
      for (int64_t base = first; base < end; base += kStagedKeys) {
        const int64_t from = std::max(base, rows[0].first), stop = std::min(base + kStagedKeys, end);
        if (from >= stop) continue;
        const PagedHead<float> staged = stage_latents(paged, base, from, stop);
        for (int64_t r = 0; r < task.count; r += kTileRows) {
          attend_span(tiles + r * key_size, rows + r, height(r), staged, base, scoring, sums + r * value_size, NoPrefetcher{}, kStagedKeys);
        }
      }
      return;
    }
    // The blocks of keys and values from the second span on, and then the next task's first span.
    static thread_local std::vector<const void*> blocks;
    blocks.clear();
    auto list = [&](const PagedHead<C>& head, int64_t key, int64_t stop) {
      for (; key < stop; key += kBlock) blocks.insert(blocks.end(), {head.key(key), head.value(key)});
    };
    list(paged, first + kSpan, end);
    if (next) list(head_of(keys, *next), next->first_key, std::min(next->first_key + kSpan, lengths[next->sequence]));
    blocks.insert(blocks.end(), BlockPrefetcher::kStreams, tiles);
    const void* const* last = &blocks[blocks.size() - BlockPrefetcher::kStreams];
    const int64_t lines = ceil_div(std::max(key_cache.size(2), value_cache.size(3)) * kBlock * sizeof(C), 64);
    for (int64_t base = first; base < end; base += kSpan) {
      const BlockPrefetcher ahead{last - std::max<int64_t>(last - blocks.data() - (base - first) / kBlock * 2, 0), last, lines};
      attend_span(tiles, rows, height(0), paged, base, scoring, sums, ahead);
      for (int64_t r = kTileRows; r < task.count; r += kTileRows) {
        attend_span(tiles + r * key_size, rows + r, height(r), paged, base, scoring, sums + r * value_size, NoPrefetcher{});
      }
    }
  }

  // Adds a later split's result to a row's. A split in which the row sees no key changes nothing.
  __attribute__((noinline)) void merge(Row& row, float* sums, const Row& split, const float* split_sums) const {
    const float top = std::max(row.top, split.top), kept = weight_under(top, row), added = weight_under(top, split);
    row.top = top;
    row.total = row.total * kept + split.total * added;
    int64_t d = 0;
    for (; d + kLanes <= value_size; d += kLanes) store(sums + d, load(sums + d) * kept + load(split_sums + d) * added);
    for (; d < value_size; ++d) sums[d] = sums[d] * kept + split_sums[d] * added;
  }

  static float weight_under(float top, const Row& row) { return row.top == top ? 1.0f : std::exp(row.top - top); }

  // Normalizes row r, whose splits have been merged, and writes it.
  __attribute__((noinline)) void finish(const Task& task, int64_t r, const Row& row, float* sums, void* out) const {
    const float top = sink ? std::max(sink[head(task, r)], row.top) : row.top, weight = weight_under(top, row);
    const float factor = weight / ((sink ? std::exp(sink[head(task, r)] - top) : 0) + row.total * weight);
    const int64_t size = value_size, at = (token(task, r) * heads + head(task, r)) * size;
    int64_t d = 0;
    for (; d + kLanes <= size; d += kLanes) store(sums + d, load(sums + d) * factor);
    for (; d < size; ++d) sums[d] *= factor;
    is_bf16 ? convert(sums, size, static_cast<BFloat16*>(out) + at) : convert(sums, size, static_cast<float*>(out) + at);
  }
};

}  // namespace

AtenTensorHandle write_kv(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, Tensor slot_mapping) {
  key.make_floats(), value.make_floats();
  key.make_dense(2), value.make_dense(2), slot_mapping.make_dense();
  const int64_t tokens = key.size(0), heads = key.size(1), key_size = key.size(2), value_size = value.size(2);
  const int64_t* slots = slot_mapping.longs();
  const float *new_keys = key.floats(), *new_values = value.floats();
  require(key_cache.is_dense(1) && value_cache.is_dense(1) && key_cache.dtype() == value_cache.dtype() &&
              key_cache.size(1) == heads && key_cache.size(2) == key_size + scale_features(key_cache) &&
              value_cache.size(3) == value_size + scale_features(value_cache),
          "write_kv: the cache does not fit the keys");
  require(std::all_of(slots, slots + tokens, [&](int64_t slot) { return slot < key_cache.size(0) * kBlock; }),
          "write_kv: slot out of range");
  key_cache.visit_stored([&]<class C>(C* keys) {
    for_each_task(tokens, true, [&](int64_t t) {
      if (slots[t] < 0) return;
      const int64_t block = slots[t] / kBlock, offset = slots[t] % kBlock;
      for (int64_t h = 0; h < heads; ++h) {
        const float* k = new_keys + t * key.stride(0) + h * key.stride(1);
        const float* v = new_values + t * value.stride(0) + h * value.stride(1);
        C* key_to = keys + block * key_cache.stride(0) + h * key_cache.stride(1);
        C* value_to = static_cast<C*>(value_cache.raw()) + block * value_cache.stride(0) + h * value_cache.stride(1);
        if constexpr (kIsInt8<C>) {
          float* rotated = scratch<struct RotatedKey>(key_size);
          std::copy_n(k, key_size, rotated), hadamard(rotated, key_size, 1);
          reinterpret_cast<float*>(key_to + key_size * kBlock)[offset] =
              quantize_head(rotated, key_size, key_to + offset, kBlock);
          reinterpret_cast<float*>(value_to + value_size * kBlock)[offset] =
              quantize_head(v, value_size, value_to + offset * value_size, 1);
        } else {
          C* rounded = reinterpret_cast<C*>(scratch<struct RoundedKey>(key_size));
          convert(k, key_size, rounded);
          for (int64_t d = 0; d < key_size; ++d) key_to[d * kBlock + offset] = rounded[d];
          convert(v, value_size, value_to + offset * value_size);
        }
      }
    });
  });
  return Tensor::empty({1}).release();
}

AtenTensorHandle prefill_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor /*written*/,
                                   Tensor block_tables, Tensor query_starts, Tensor seq_lens, Tensor counts,
                                   Tensor sinks, double scale, int64_t window, int64_t chunk, double softcap, Tensor ahead) {
  const int64_t value_size = value_cache.size(3) - scale_features(value_cache);
  Tensor out = Tensor::empty({query.size(0), query.size(1), value_size}, query.dtype());
  const int64_t decodes = counts.longs()[0];
  if (decodes == seq_lens.size(0)) return out.release();
  Attention a{query, key_cache, value_cache, block_tables, query_starts, seq_lens, sinks, scale, window, chunk, softcap, ahead};
  a.prepare();
  std::vector<Task> tasks;
  for (int64_t s = decodes; s < seq_lens.size(0); ++s) {
    const int64_t rows = (a.starts[s + 1] - a.starts[s]) * a.group;
    for (int64_t h = 0; rows && h < a.kv_heads; ++h) {
      // Late rows see the most keys. Starting with them leaves short tasks to even out the threads.
      for (int64_t row = (rows - 1) / kPrefillRows * kPrefillRows; row >= 0; row -= kPrefillRows) {
        Task task{s, h, row, std::min<int64_t>(kPrefillRows, rows - row)};
        task.first_key = a.first_visible(a.position(task, 0)) / kSplitKeys * kSplitKeys;
        task.end_key = a.end_of(task, task.count - 1);
        tasks.push_back(task);
      }
    }
  }
  key_cache.visit_stored([&](auto* keys) {
    for_each_task(tasks.size(), true, [&](int64_t i) {
      const Task& task = tasks[i];
      const int64_t size = a.value_size, first = task.first_key;
      Row rows[kPrefillRows], split_rows[kPrefillRows];
      float *sums = scratch<struct Sums>(2 * kPrefillRows * size), *split_sums = sums + kPrefillRows * size;
      const float* queries = a.tiled_queries(keys, task);
      auto split_at = [&](int64_t key) { return Task{task.sequence, task.kv_head, task.row, task.count, key, key + kSplitKeys}; };
      for (int64_t key = first; key < task.end_key; key += kSplitKeys) {
        const Task next_split = split_at(key + kSplitKeys);
        const Task* next = next_split.first_key < task.end_key ? &next_split : i + 1 < std::ssize(tasks) ? &tasks[i + 1] : nullptr;
        if (key == first) {
          a.run(keys, queries, split_at(key), next, rows, sums);
          continue;
        }
        a.run(keys, queries, split_at(key), next, split_rows, split_sums);
        for (int64_t r = 0; r < task.count; ++r) a.merge(rows[r], sums + r * size, split_rows[r], split_sums + r * size);
      }
      for (int64_t r = 0; r < task.count; ++r) a.finish(task, r, rows[r], sums + r * size, out.raw());
    });
  });
  return out.release();
}

void decode_attention(Tensor out, Tensor query, Tensor key_cache, Tensor value_cache, Tensor /*written*/,
                      Tensor block_tables, Tensor query_starts, Tensor seq_lens, Tensor counts, Tensor sinks,
                      double scale, int64_t window, int64_t chunk, double softcap, Tensor ahead) {
  const int64_t decodes = counts.longs()[0];
  if (decodes == 0) return;
  require(out.is_dense() && out.dtype() == query.dtype(), "decode_attention: the output does not fit the query");
  Attention a{query, key_cache, value_cache, block_tables, query_starts, seq_lens, sinks, scale, window, chunk, softcap, ahead};
  a.prepare();
  // Split-KV (flash-decoding): a long sequence is split, so that even one request keeps every thread busy.
  std::vector<Task> tasks;
  std::vector<int64_t> first_split;
  for (int64_t s = 0; s < decodes; ++s) {
    const int64_t first = a.first_visible(a.lengths[s] - 1) / kSplitKeys * kSplitKeys;
    for (int64_t h = 0; h < a.kv_heads; ++h) {
      first_split.push_back(tasks.size());
      for (int64_t key = first; key < a.lengths[s]; key += kSplitKeys) {
        tasks.push_back({s, h, 0, a.group, key, key + kSplitKeys});
      }
    }
  }
  first_split.push_back(tasks.size());
  std::vector<Row> rows(tasks.size() * a.group);
  float *sums = scratch<struct Partials>(rows.size() * a.value_size);
  key_cache.visit_stored([&](auto* keys) {
    for_each_task(tasks.size(), true, [&](int64_t i) {
      const Task* next = i + 1 < std::ssize(tasks) ? &tasks[i + 1] : nullptr;
      a.run(keys, a.tiled_queries(keys, tasks[i]), tasks[i], next, &rows[i * a.group], sums + i * a.group * a.value_size);
    });
  });
  for_each_task(first_split.size() - 1, decodes > 4, [&](int64_t i) {
    for (int64_t r = 0; r < a.group; ++r) {
      const int64_t row = first_split[i] * a.group + r;
      for (int64_t later = row + a.group; later < first_split[i + 1] * a.group; later += a.group) {
        a.merge(rows[row], sums + row * a.value_size, rows[later], sums + later * a.value_size);
      }
      a.finish(tasks[first_split[i]], r, rows[row], sums + row * a.value_size, out.raw());
    }
  });
}

}  // namespace ce
