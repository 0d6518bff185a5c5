// Calls a model's compiled layers one after another, with no Python between them. See chain.py, which writes the plan.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <memory>
#include <span>

#include "threads.h"

namespace ce {

class Chain {
  using Stable = torch::stable::Tensor;
  using Numbers = std::span<const int64_t>;
  // AOTInductorModelContainerRunSingleThreaded. It takes over the input handles.
  using Run = int32_t (*)(void* container, AtenTensorHandle*, size_t, AtenTensorHandle*, size_t, void*, void*);
  struct Release {
    void operator()(AtenTensorHandle handle) const { aoti_torch_delete_tensor_object(handle); }
  };
  using Value = std::unique_ptr<std::remove_pointer_t<AtenTensorHandle>, Release>;

 public:
  static int64_t make(std::vector<int64_t> plan, std::vector<Stable> persistent) {
    return reinterpret_cast<int64_t>(new Chain(std::move(plan), persistent));
  }
  static void drop(int64_t chain) { delete reinterpret_cast<Chain*>(chain); }
  static std::vector<Stable> run(int64_t chain, std::vector<Stable> given, bool with_spin_pool) {
    return reinterpret_cast<Chain*>(chain)->step(given, with_spin_pool);
  }

 private:
  struct Call {
    Numbers function, inputs, outputs, dead;
  };

  Chain(std::vector<int64_t> plan, const std::vector<Stable>& persistent) : plan_(std::move(plan)) {
    const int64_t* at = plan_.data();
    auto next = [&] {
      const Numbers numbers(at + 1, *at);
      at += 1 + numbers.size();
      return numbers;
    };
    values_.resize(next()[0]);
    set(next(), persistent);
    given_ = next(), results_ = next(), temporaries_ = next();
    while (at < plan_.data() + plan_.size()) {
      calls_.push_back({next(), next(), next(), next()});
      handles_.resize(std::max(handles_.size(), calls_.back().inputs.size() + calls_.back().outputs.size()));
    }
  }

  static AtenTensorHandle shared(AtenTensorHandle handle) {
    AtenTensorHandle copy = nullptr;
    aoti_torch_new_tensor_handle(handle, &copy);
    return copy;
  }

  void set(Numbers numbers, const std::vector<Stable>& tensors) {
    require(numbers.size() == tensors.size(), "chain: the tensors do not fit the plan");
    for (size_t i = 0; i < numbers.size(); ++i) values_[numbers[i]].reset(shared(tensors[i].get()));
  }

  bool call_all() noexcept {
    for (const Call& call : calls_) {
      AtenTensorHandle *inputs = handles_.data(), *outputs = inputs + call.inputs.size();
      for (size_t i = 0; i < call.inputs.size(); ++i) inputs[i] = shared(values_[call.inputs[i]].get());
      for (const int64_t number : call.dead) values_[number].reset();
      if (reinterpret_cast<Run>(call.function[0])(reinterpret_cast<void*>(call.function[1]), inputs, call.inputs.size(),
                                                  outputs, call.outputs.size(), nullptr, nullptr)) {
        return false;
      }
      for (size_t i = 0; i < call.outputs.size(); ++i) values_[call.outputs[i]].reset(outputs[i]);
    }
    return true;
  }

  std::vector<Stable> step(const std::vector<Stable>& given, bool with_spin_pool) {
    set(given_, given);
    bool ok = false;
    auto calls = [&] { ok = call_all(); };
    with_spin_pool && threads() > 1 ? SpinThreadPool::lead(weights_, calls) : calls();
    std::vector<Stable> results;
    for (size_t i = 0; ok && i < results_.size(); ++i) results.emplace_back(values_[results_[i]].release());
    for (const int64_t number : temporaries_) values_[number].reset();
    require(ok, "a compiled layer failed, and has written why to standard error");
    return results;
  }

  const std::vector<int64_t> plan_;
  Numbers given_, results_, temporaries_;
  std::vector<Call> calls_;
  std::vector<Value> values_;
  std::vector<AtenTensorHandle> handles_;
  std::vector<SpinThreadPool::Span> weights_;
};

}  // namespace ce

STABLE_TORCH_LIBRARY(compile_engine_chain, m) {
  m.def("make(int[] plan, Tensor[] lasting) -> int");
  m.def("drop(int chain) -> ()");
  m.def("run(int chain, Tensor[] given, bool with_spin_pool) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(compile_engine_chain, CompositeExplicitAutograd, m) {
  m.impl("make", TORCH_BOX(&ce::Chain::make));
  m.impl("drop", TORCH_BOX(&ce::Chain::drop));
  m.impl("run", TORCH_BOX(&ce::Chain::run));
}
