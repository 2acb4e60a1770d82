#include "tracer/record/event_buffers.h"

#include <gtest/gtest.h>

#include <thread>

#include "tracer/format/profile_format.h"

namespace forefetch::tracer {
namespace {

std::vector<Event> Decode(const EventBuffers::Batch& batch) {
  std::vector<Event> events;
  EventDecoder decoder;
  for (const EventBuffers::Chunk& chunk : batch.chunks) {
    for (std::string_view bytes = chunk.encoded; !bytes.empty();) {
      if (decoder.Next(bytes, events.emplace_back()) != EventDecoder::Result::kEvent) return {};
    }
  }
  return events;
}

TEST(EventBuffersTest, EveryEventIsKeptOrCounted) {
  constexpr std::uint64_t kThreads = 70;
  constexpr std::uint64_t kEach = 2000;
  EventBuffers buffers(4 * kChunkTargetBytes);
  buffers.Open();
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (std::uint64_t thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&buffers] {
      for (std::uint64_t i = 0; i < kEach; ++i) buffers.Add(Step{i, i});
    });
  }
  threads.clear();
  const EventBuffers::Batch batch = buffers.Take();
  EXPECT_GT(batch.dropped, 0);
  EXPECT_FALSE(batch.chunks.empty());
  EXPECT_EQ(Decode(batch).size() + batch.dropped, kThreads * kEach);
}

TEST(EventBuffersTest, DefinitionsComeFirstAndAClosedBufferTakesNothing) {
  EventBuffers buffers(kMaxChunkBytes);
  buffers.Open();
  buffers.Add(Step{});
  buffers.Add(Allocation{});
  buffers.Close();
  buffers.Add(Step{});
  const std::vector<Event> events = Decode(buffers.Take());
  ASSERT_EQ(events.size(), 2);
  EXPECT_TRUE(std::holds_alternative<Allocation>(events.front()));
}

TEST(EventBuffersTest, TensorsAndTheirFreesKeepTheirOrderAcrossThreads) {
  EventBuffers buffers(kMaxChunkBytes);
  buffers.Open();
  buffers.Add(Miss{.time_ns = 5});
  buffers.Add(Tensor{.time_ns = 1});
  std::thread([&buffers] { buffers.Add(TensorFree{.time_ns = 2}); }).join();
  buffers.Add(Tensor{.time_ns = 3});
  const std::vector<Event> events = Decode(buffers.Take());
  ASSERT_EQ(events.size(), 4);
  EXPECT_EQ(std::get<Tensor>(events[0]).time_ns, 1);
  EXPECT_EQ(std::get<TensorFree>(events[1]).time_ns, 2);
  EXPECT_EQ(std::get<Tensor>(events[2]).time_ns, 3);
  EXPECT_EQ(std::get<Miss>(events[3]).time_ns, 5);
}

}  // namespace
}  // namespace forefetch::tracer
