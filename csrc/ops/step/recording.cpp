#include "ops/step/recording.h"

#include "runtime/host_lock.h"
#include "runtime/thread_pool.h"
#include "tensor/product.h"

namespace budwood {
namespace {

thread_local Recording* active_recording = nullptr;

}  // namespace

Recording* Recording::active() { return active_recording; }

Recording::Recording(const std::function<Tensor()>& forward) {
  Recording* const outer = std::exchange(active_recording, this);
  try {
    result_ = forward();
  } catch (...) {
    active_recording = outer;
    throw;
  }
  active_recording = outer;

  output_ = source(result_);
  complete_ &= !result_.requires_grad();
  for (size_t slot = 0; slot < last_use_.size(); ++slot) calls_[last_use_[slot]].dead_slots.push_back(slot);
  // After the last product comes the next step's first.
  size_t next =
      std::ranges::find_if(calls_, [](const Call& call) { return !call.weights.empty(); }) - calls_.begin();
  for (size_t call = calls_.size(); call-- > 0;) {
    if (!calls_[call].weights.empty()) calls_[call].next_product = std::exchange(next, call);
  }
  slot_by_serial_.clear();
}

Tensor Recording::take_result() {
  require(static_cast<bool>(result_), Fault::kState, "this recording's result has already been taken");
  return std::exchange(result_, {});
}

Tensor Recording::replay(const Batch& batch, const KVCache* cache) const {
  require(complete_, Fault::kState, "this recording is incomplete, and cannot be replayed");
  require(cache != nullptr || cache_ == nullptr, Fault::kArgument, "this recording needs a KV cache");
  const NoGrad no_grad;
  const HostUnlocked unlocked;
  Frame frame = {batch, cache, Tensors(last_use_.size())};
  for (const Call& call : std::span(calls_).first(calls_.size() - 1)) {
    call.run(frame);
    if (!call.weights.empty())
      prefetch_streams(calls_[call.next_product].weights, weight_streams(batch.size()));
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
  complete_ &= x.storage().version == 0;  // a change in place is not among the calls
  last_use_[found->second] = calls_.size() - 1;
  return {{}, found->second};
}

void Recording::expect_constant(const Tensor& x) { complete_ &= !x || x.serial() < first_serial_; }

void Recording::expect_constant(const std::vector<Projection>& projections) {
  for (const auto& [weight, bias, site] : projections) {
    expect_constant(weight);
    expect_constant(bias.value_or(Tensor()));
    if (const auto* frozen = std::get_if<PackedWeight>(&weight))
      calls_.back().weights.push_back(frozen->memory());
  }
}

void Recording::expect_same(const void*& seen, const void* argument) {
  complete_ &= seen == nullptr || seen == argument;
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
