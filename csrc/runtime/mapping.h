// Zeroed memory straight from the system, committed as it is touched.
#pragma once

#include <cstddef>
#include <cstdint>

namespace budwood {

// Aligned for huge pages, which spare a streaming kernel a TLB miss every 4 KB. Null if there is no room.
// An `overcommitted` mapping may be larger than the machine's memory.
std::byte* map_memory(int64_t bytes, bool overcommitted = false);
void unmap_memory(std::byte* data, int64_t bytes);

class Mapping {
 public:
  explicit Mapping(int64_t bytes, bool overcommitted = false);
  ~Mapping() { unmap_memory(data_, bytes_); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }
  int64_t bytes() const { return bytes_; }

  // Hands the whole pages of a range back to the system. Their contents become zero, or stay as they are.
  void discard(int64_t offset, int64_t bytes) const;

 private:
  std::byte* data_;
  int64_t bytes_;
};

}  // namespace budwood
