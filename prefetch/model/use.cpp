#include "prefetch/model/use.h"

#include <algorithm>
#include <numeric>

namespace forefetch {

Bytes TypicalSize(std::vector<Bytes> sizes) {
  const Bytes total = std::reduce(sizes.begin(), sizes.end());
  std::ranges::sort(sizes);
  Bytes below = 0;
  for (const Bytes size : sizes) {
    below += size;
    if (2 * below >= total) return size;
  }
  return 0;
}

}  // namespace forefetch
