#include "shim/memory/uploads.h"

#include <gtest/gtest.h>

#include <map>
#include <string>

namespace forefetch {
namespace {

// A Llama in Q8_0, laid out and multiplied as llama.cpp does.
class UploadsTest : public testing::Test {
 protected:
  struct Matrix {
    std::uint64_t address;
    std::uint64_t rows;
    std::uint64_t columns;

    Bytes size() const { return rows * columns / 32 * 34; }
  };

  static constexpr std::uint64_t kBase = GiB(4096);
  static constexpr int kLayers = 12;
  static constexpr std::uint64_t kWidth = 4096;
  static constexpr std::size_t kGateArgument = 4;

  UploadsTest() {
    const auto add = [&](const std::string& name, std::uint64_t rows, std::uint64_t columns) {
      end_ += (matrices_[name] = {end_, rows, columns}).size();
    };
    add("norm", 4, kWidth);
    add("head", 128'256, kWidth);
    for (int i = 0; i < kLayers; ++i) {
      add("query" + std::to_string(i), kWidth, kWidth);
      add("key" + std::to_string(i), 1024, kWidth);
      add("gate" + std::to_string(i), 14'336, kWidth);
      add("down" + std::to_string(i), kWidth, 14'336);
    }
    uploads_.emplace(Range{kBase, end_ - kBase});
    for (const auto& [name, matrix] : matrices_) uploads_->Add({matrix.address, matrix.size()});
  }

  // With several tokens, a block takes two rows.
  std::optional<Bytes> Multiply(Matrix matrix, std::uint64_t tokens, std::size_t argument = 0) {
    const std::uint64_t blocks = matrix.rows / (tokens > 1 ? 2 : 1);
    const std::vector<std::uint64_t> numbers = {blocks,
                                                128,
                                                blocks * 128,
                                                matrix.columns,
                                                matrix.columns / 32,
                                                matrix.rows,
                                                matrix.rows * matrix.columns / 32,
                                                matrix.rows * tokens};
    const std::optional<Range> reach = uploads_->Reach(matrix.address, {1, argument}, numbers);
    return reach ? std::optional(reach->size) : std::nullopt;
  }

  // Returns how many of its launches were taken to read just their matrix.
  int Pass(std::uint64_t tokens, int layers = kLayers) {
    int exact = 0;
    for (int i = 0; i < layers; ++i) {
      for (const std::string kind : {"query", "key", "gate", "down"}) {
        const Matrix matrix = matrices_.at(kind + std::to_string(i));
        exact += Multiply(matrix, tokens) == matrix.size() ? 1 : 0;
      }
    }
    return exact;
  }

  std::uint64_t end_ = kBase;
  std::map<std::string, Matrix> matrices_;
  std::optional<Uploads> uploads_;
};

TEST_F(UploadsTest, AFewStartsAreNoEvidence) {
  for (int i = 0; i < 10; ++i) EXPECT_EQ(Pass(2, Uploads::kStartsToTrust - 1), 0);
}

TEST_F(UploadsTest, TheFirstPassIsUnderstoodAfterAFewLayers) {
  EXPECT_GE(Pass(2), 4 * (kLayers - static_cast<int>(Uploads::kStartsToTrust)));
  EXPECT_EQ(Pass(2), 4 * kLayers);
}

TEST_F(UploadsTest, TheOneHeadIsUnderstoodWithAnotherGrid) {
  Pass(2);
  EXPECT_EQ(Multiply(matrices_["head"], 1), matrices_["head"].size());
}

TEST_F(UploadsTest, AFusedKernelsSecondMatrixIsUnderstoodIfItIsLikeAFirst) {
  Pass(2);
  EXPECT_EQ(Multiply(matrices_["gate5"], 2, kGateArgument), matrices_["gate5"].size());
  EXPECT_EQ(Multiply(matrices_["head"], 2, kGateArgument), std::nullopt);
}

TEST_F(UploadsTest, ALongerLaunchOfATrustedKernelReachesFurther) {
  Pass(2);
  for (const auto& [name, matrix] : matrices_) {
    for (const std::uint64_t percent : {101, 150, 200, 777, 5000}) {
      const Matrix longer{matrix.address, (matrix.rows * percent / 100) + 3, matrix.columns};
      if (longer.size() > end_ - longer.address) continue;
      // Each length is tried in the first layers alone, or it would come to be trusted itself.
      if (matrix.address > matrices_["down1"].address) continue;
      EXPECT_GE(Multiply(longer, 2).value_or(end_), longer.size()) << name << ' ' << percent;
    }
  }
}

TEST_F(UploadsTest, AnAddressInsideAnUploadMayReachAnywhere) {
  Pass(2);
  Matrix inside = matrices_["query3"];
  inside.address += 4352;
  EXPECT_EQ(Multiply(inside, 2), std::nullopt);
}

}  // namespace
}  // namespace forefetch
