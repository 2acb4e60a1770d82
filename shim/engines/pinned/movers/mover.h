// A thread that serves one direction of the link, with several transfers under way.
#pragma once

#include <thread>

#include "shim/engines/pinned/residency.h"

namespace forefetch::pinned {

class Mover {
 public:
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  virtual ~Mover() = default;

  // False if there is no stream or no thread to be had.
  [[nodiscard]] bool Start(const char* name);
  // Finishes the transfers under way. Call it without the lock, before destruction.
  void Stop();
  CUstream stream() const { return stream_.get(); }

 protected:
  enum class Outcome : std::uint8_t {
    kProgressed,
    kAwaitsGpu,
    kIdle,  // Until `Residency::requested` is signalled.
  };

  explicit Mover(Residency& residency) : residency_(residency) {}

  // Both run with the lock held, and let go of it around slow calls.
  virtual Outcome Begin() = 0;
  virtual Outcome Advance() = 0;

  Residency& residency() const { return residency_; }

 private:
  void Run();

  Residency& residency_;
  Stream stream_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace forefetch::pinned
