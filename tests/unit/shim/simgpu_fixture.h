#pragma once

#include <gtest/gtest.h>

#include <optional>

#include "base/driver.h"

namespace forefetch {

// Makes the simulated card's primary context current for a test, and refuses any other driver.
class SimgpuTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(DriverSymbol("simgpuGetCounter"), nullptr) << "ctest runs this test on simgpu";
    ASSERT_EQ(Cuda().Init(0), CUDA_SUCCESS);
    ASSERT_EQ(Cuda().DevicePrimaryCtxRetain(&context_, 0), CUDA_SUCCESS);
    current_.emplace(context_);
  }

  CUcontext context_ = nullptr;

 private:
  std::optional<ScopedContext> current_;
};

}  // namespace forefetch
