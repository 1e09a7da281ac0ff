#include "runtime/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include "runtime/arithmetic.h"
#include "runtime/error.h"

namespace budwood {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

int64_t whole_pages(int64_t bytes) { return round_up(bytes, getpagesize()); }

}  // namespace

std::byte* map_memory(int64_t bytes, bool overcommitted) {
  if (bytes > int64_t{1} << 56) return nullptr;
  bytes = whole_pages(bytes);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (overcommitted ? MAP_NORESERVE : 0);
  void* region = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (region == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<int64_t>(region);
  const int64_t lead = round_up(address, kHugePage) - address;
  std::byte* data = static_cast<std::byte*>(region) + lead;
  if (lead > 0) munmap(region, lead);
  munmap(data + bytes, kHugePage - lead);
#if defined(MADV_HUGEPAGE)
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

void unmap_memory(std::byte* data, int64_t bytes) { munmap(data, whole_pages(bytes)); }

Mapping::Mapping(int64_t bytes, bool overcommitted) : data_(map_memory(bytes, overcommitted)), bytes_(bytes) {
  require(data_ != nullptr, Fault::kMemory, "cannot allocate ", bytes, " bytes");
}

void Mapping::discard(int64_t offset, int64_t bytes) const {
  const int64_t begin = whole_pages(offset);
  const int64_t end = (offset + bytes) / getpagesize() * getpagesize();
  if (begin < end) madvise(data_ + begin, end - begin, MADV_DONTNEED);
}

}  // namespace budwood
