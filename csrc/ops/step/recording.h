// Record and replay. A model is defined once, in Python; its first generation step is recorded as a list of
// calls, and later steps make the very same calls on a new Batch, without the interpreter.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "autograd/tape.h"
#include "ops/layers/experts.h"
#include "ops/layers/linear.h"
#include "ops/step/batch.h"
#include "ops/tensor/elementwise.h"

namespace budwood {

class Recording {
 public:
  // Runs `forward`, and notes the calls that it makes through kReplayable.
  // `caller` names the operation that is running, if it turns out not to be one of those.
  explicit Recording(const std::function<Tensor()>& forward, std::function<std::string()> caller = {});

  Tensor take_result();

  // False if the result depends on anything but those calls and tensors older than the recording.
  bool complete() const { return obstacle_.empty(); }

  // The first such thing.
  const std::string& obstacle() const { return obstacle_; }

  // Told of each tensor that an operation hands to the model.
  void observe(const Tensor& result);

  Tensor replay(const Batch& batch, const KVCache* cache) const;

  // The recording in progress on this thread, if any.
  static Recording* active();

  template <class Result, class... Args>
  void note(Result (*function)(Args...), const Result& result, const Args&... args) {
    auto sources = std::tuple(source(args)...);
    const size_t first_slot = last_use_.size();
    assign_slots(result);
    calls_.back().run = [function, sources, first_slot](Frame& frame) {
      frame.put(first_slot,
                std::apply([&](const auto&... each) { return function(each(frame)...); }, sources));
    };
    calls_.emplace_back();
  }

 private:
  struct Frame {
    const Batch& batch;
    const KVCache* cache;
    Tensors slots;

    void put(size_t slot, Tensor result) { slots[slot] = std::move(result); }
    void put(size_t slot, Tensors results) { std::ranges::move(results, &slots[slot]); }
  };

  struct Call {
    std::function<void(Frame&)> run;
    std::vector<std::span<const std::byte>> weights;  // the frozen ones that it streams
    size_t next_product = 0;                          // the next call that has any
    std::vector<size_t> dead_slots;                   // those that nothing later reads
  };

  // A tensor argument: an earlier call's result, or a constant such as a weight.
  struct TensorSource {
    Tensor constant;
    size_t slot = 0;

    const Tensor& operator()(const Frame& frame) const { return constant ? constant : frame.slots[slot]; }
  };

  // Each `source` returns a function that supplies that argument from a frame.
  TensorSource source(const Tensor& x);

  auto source(const std::optional<Tensor>& x) {
    return [from = x ? std::optional(source(*x)) : std::nullopt](const Frame& frame) {
      return from ? std::optional((*from)(frame)) : std::nullopt;
    };
  }

  auto source(const Operand& x) {
    const auto* tensor = std::get_if<Tensor>(&x);
    return [from = tensor != nullptr ? source(*tensor) : TensorSource(),
            number = tensor != nullptr ? std::nullopt : std::optional(std::get<Number>(x))](
               const Frame& frame) { return number ? Operand(*number) : Operand(from(frame)); };
  }

  auto source(const Batch& batch) {
    expect_same(batch_, &batch);
    return [](const Frame& frame) -> const Batch& { return frame.batch; };
  }

  auto source(const Batch* batch) {
    if (batch != nullptr) expect_same(batch_, batch);
    return [given = batch != nullptr](const Frame& frame) { return given ? &frame.batch : nullptr; };
  }

  auto source(const KVCache* cache) {
    if (cache != nullptr) expect_same(cache_, cache);
    return [given = cache != nullptr](const Frame& frame) { return given ? frame.cache : nullptr; };
  }

  template <class Constant>
  auto source(const Constant& value) {
    expect_constant(value);
    return [value](const Frame&) -> const Constant& { return value; };
  }

  template <class Plain>
    requires std::is_scalar_v<Plain>
  void expect_constant(Plain) {}
  void expect_constant(std::optional<Rows>) {}
  void expect_constant(const Dims&) {}
  void expect_constant(const std::vector<Expert>& experts);
  void expect_constant(const Tensor& x);
  void expect_constant(const Weight& weight) { expect_constant(tensor_of(weight)); }
  void expect_constant(const std::vector<Projection>& projections);
  void expect_same(const void*& seen, const void* argument);

  void expect(bool condition, const char* obstacle);
  void assign_slots(const Tensor& result);
  void assign_slots(const Tensors& results);

  std::vector<Call> calls_{1};  // the last is the one being noted, and in the end stands for the result
  TensorSource output_;
  Tensor result_;
  std::string obstacle_;

  // Used only while recording.
  uint64_t first_serial_ = next_serial();
  std::unordered_map<uint64_t, size_t> slot_by_serial_;
  std::function<std::string()> caller_;
  std::unordered_map<uint64_t, std::string> origins_;  // of the new tensors that have no slot
  std::vector<size_t> last_use_;                       // by slot
  const void* batch_ = nullptr;
  const void* cache_ = nullptr;
};

// kFunction, made to report itself to a recording in progress.
template <auto kFunction>
struct Replayable;

template <class Result, class... Args, Result (*kFunction)(Args...)>
struct Replayable<kFunction> {
  static Result call(Args... args) {
    Result result = kFunction(args...);
    if (Recording* recording = Recording::active())
      recording->note<Result, Args...>(kFunction, result, args...);
    return result;
  }
};

template <auto kFunction>
inline constexpr auto kReplayable = &Replayable<kFunction>::call;

}  // namespace budwood
