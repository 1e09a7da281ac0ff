#include "ops/recording.h"

#include "runtime/host_lock.h"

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
  dead_after_.resize(calls_.size() + 1);
  for (size_t slot = 0; slot < last_use_.size(); ++slot) dead_after_[last_use_[slot]].push_back(slot);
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
  for (size_t call = 0; call < calls_.size(); ++call) {
    calls_[call](frame);
    for (const size_t slot : dead_after_[call]) frame.slots[slot] = {};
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
  last_use_[found->second] = calls_.size();
  return {{}, found->second};
}

void Recording::expect_constant(const Tensor& x) { complete_ &= !x || x.serial() < first_serial_; }

void Recording::expect_constant(const std::vector<Projection>& projections) {
  for (const auto& [weight, bias, site] : projections) {
    expect_constant(weight);
    expect_constant(bias.value_or(Tensor()));
  }
}

void Recording::expect_same(const void*& seen, const void* argument) {
  complete_ &= seen == nullptr || seen == argument;
  seen = argument;
}

// Every replayable operation returns a new tensor, so a serial number names one call's result.
void Recording::assign_slots(const Tensor& result) {
  slot_by_serial_[result.serial()] = last_use_.size();
  last_use_.push_back(calls_.size());
}

void Recording::assign_slots(const Tensors& results) {
  for (const Tensor& result : results) assign_slots(result);
}

}  // namespace budwood
