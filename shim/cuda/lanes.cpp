#include "shim/cuda/lanes.h"

#include <algorithm>
#include <functional>

namespace forefetch {

void Lane::NoteLaunch() {
  ++launches_;
  // No other thread could record an event in this one's stream later.
  if (stream_ == CU_STREAM_PER_THREAD) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    Cuda().StreamIsCapturing(stream_, &status);
    if (status == CU_STREAM_CAPTURE_STATUS_NONE) Mark();
    marked_at_ = launches_;
  }
}

const Event& Lane::Mark() {
  if (std::exchange(marked_at_, launches_) != launches_) mark_ = Event::Record(stream_);
  return mark_;
}

const std::shared_ptr<Lane>& Lanes::Of(CUstream stream) {
  const std::size_t thread =
      stream == CU_STREAM_PER_THREAD ? std::hash<std::thread::id>()(std::this_thread::get_id()) : 0;
  std::shared_ptr<Lane>& lane = lanes_[{stream, thread}];
  if (!lane) lane = std::make_shared<Lane>(stream);
  return lane;
}

void Lanes::Close(CUstream stream) {
  const auto node = lanes_.extract({stream, 0});
  if (!node.empty()) node.mapped()->Mark();
}

std::vector<Event> Lanes::MarkAll() {
  std::vector<Event> events;
  events.reserve(lanes_.size());
  for (const auto& [key, lane] : lanes_) events.push_back(lane->Mark());
  return events;
}

void Mentions::Add(const std::shared_ptr<Lane>& lane, Tick now) {
  for (Latest& mention : mentions_) {
    if (mention.lane != lane) continue;
    mention.launches = lane->launches();
    mention.tick = now;
    return;
  }
  mentions_.push_back({lane, lane->launches(), now});
}

bool Mentions::Behind(Tick grace, Tick long_ago) const {
  return std::ranges::all_of(mentions_, [&](const Latest& mention) {
    return mention.lane->launches() - mention.launches >= grace || mention.tick <= long_ago;
  });
}

std::vector<Event> Mentions::Mark() const {
  std::vector<Event> events;
  events.reserve(mentions_.size());
  for (const Latest& mention : mentions_) events.push_back(mention.lane->Mark());
  return events;
}

}  // namespace forefetch
