#include "ops/step/recording.h"

#include "runtime/host_lock.h"
#include "runtime/thread_pool.h"
#include "tensor/screen.h"

namespace budwood {
namespace {

thread_local Recording* active_recording = nullptr;

}  // namespace

Recording* Recording::active() { return active_recording; }

Recording::Recording(const std::function<Tensor()>& forward, std::function<std::string()> caller)
    : caller_(std::move(caller)) {
  Recording* const outer = std::exchange(active_recording, this);
  try {
    result_ = forward();
  } catch (...) {
    active_recording = outer;
    throw;
  }
  active_recording = outer;

  output_ = source(result_);
  expect(!result_.requires_grad(), "a result that requires a gradient");
  for (size_t slot = 0; slot < last_use_.size(); ++slot) calls_[last_use_[slot]].dead_slots.push_back(slot);
  // After the last product comes the next step's first.
  size_t next =
      std::ranges::find_if(calls_, [](const Call& call) { return !call.weights.empty(); }) - calls_.begin();
  for (size_t call = calls_.size(); call-- > 0;) {
    if (!calls_[call].weights.empty()) calls_[call].next_product = std::exchange(next, call);
  }
  slot_by_serial_.clear();
  origins_.clear();
  caller_ = nullptr;
}

void Recording::observe(const Tensor& result) {
  if (caller_ && complete() && result.serial() >= first_serial_ && !slot_by_serial_.contains(result.serial()))
    origins_.emplace(result.serial(), caller_());
}

void Recording::expect(bool condition, const char* obstacle) {
  if (!condition && complete()) obstacle_ = obstacle;
}

Tensor Recording::take_result() {
  require(static_cast<bool>(result_), Fault::kState, "this recording's result has already been taken");
  return std::exchange(result_, {});
}

Tensor Recording::replay(const Batch& batch, const KVCache* cache) const {
  require(complete(), Fault::kState, "this recording is incomplete, and cannot be replayed");
  require(cache != nullptr || cache_ == nullptr, Fault::kArgument, "this recording needs a KV cache");
  const NoGrad no_grad;
  const HostUnlocked unlocked;
  Frame frame = {batch, cache, Tensors(last_use_.size())};
  for (const Call& call : std::span(calls_).first(calls_.size() - 1)) {
    call.run(frame);
    if (!call.weights.empty()) prefetch_streams(calls_[call.next_product].weights);
    for (const size_t slot : call.dead_slots) frame.slots[slot] = {};
  }
  return output_(frame);
}

Recording::TensorSource Recording::source(const Tensor& x) {
  const auto found = slot_by_serial_.find(x.serial());
  if (found == slot_by_serial_.end()) {
    expect_constant(x);
    return {x};
  }
  expect(x.storage().version == 0, "a change in place");
  last_use_[found->second] = calls_.size() - 1;
  return {{}, found->second};
}

void Recording::expect_constant(const Tensor& x) {
  if (!x || x.serial() < first_serial_) return;
  const auto origin = origins_.find(x.serial());
  const bool named = origin != origins_.end() && !origin->second.empty();
  expect(false, named ? origin->second.c_str() : "a tensor that was made during the pass");
}

// Which experts a step reads is not known ahead, so none is prefetched.
void Recording::expect_constant(const std::vector<Expert>& experts) {
  for (const auto& [gate, up, down] : experts) {
    for (const Weight* weight : {&gate, &up, &down}) expect_constant(*weight);
  }
}

void Recording::expect_constant(const std::vector<Projection>& projections) {
  for (const auto& [weight, bias, site, lora] : projections) {
    if (lora) {
      expect_constant(std::get<0>(*lora));
      expect_constant(std::get<1>(*lora));
    }
    expect_constant(weight);
    expect_constant(bias.value_or(Tensor()));
    if (const auto* frozen = std::get_if<PackedWeight>(&weight))
      calls_.back().weights.push_back(
          (frozen->screen() != nullptr ? frozen->screen()->weight() : *frozen).memory());
  }
}

void Recording::expect_same(const void*& seen, const void* argument) {
  expect(seen == nullptr || seen == argument, "a second batch or cache");
  seen = argument;
}

// Every replayable operation returns a new tensor, so a serial number names one call's result.
void Recording::assign_slots(const Tensor& result) {
  slot_by_serial_[result.serial()] = last_use_.size();
  last_use_.push_back(calls_.size() - 1);
}

void Recording::assign_slots(const Tensors& results) {
  for (const Tensor& result : results) assign_slots(result);
}

}  // namespace budwood
