#include <algorithm>
#include <array>
#include <vector>

#include "harness.h"
#include "ops/layers/linear.h"
#include "ops/tensor/views.h"
#include "tensor/product.h"
#include "tensor/screen.h"
#include "tensor/strided.h"

namespace budwood::testing {
namespace {

constexpr std::array kFormats = {Format::kF32, Format::kBF16, Format::kF16, Format::kInt8, Format::kInt4};

// Checks y = x w^T in double, within a share of |x| |w|, which bounds each sum. Returns the RMS of the shares
// by which it missed.
double expect_product(const Tensor& y, const Tensor& x, const Tensor& w, double share) {
  double squares = 0;
  for (int64_t i = 0; i < x.size(0); ++i) {
    for (int64_t j = 0; j < w.size(0); ++j) {
      double sum = 0;
      double x_squares = 0;
      double w_squares = 0;
      for (int64_t k = 0; k < x.size(1); ++k) {
        sum += at(x, i, k) * at(w, j, k);
        x_squares += at(x, i, k) * at(x, i, k);
        w_squares += at(w, j, k) * at(w, j, k);
      }
      EXPECT_NEAR(at(y, i, j), sum, share * std::sqrt(x_squares * w_squares));
      squares += std::pow(at(y, i, j) - sum, 2) / (x_squares * w_squares);
    }
  }
  return std::sqrt(squares / static_cast<double>(y.numel()));
}

double rms_error(const Tensor& w, Format format) {
  const Tensor back = PackedWeight(w, format).unpack();
  double squares = 0;
  for (int64_t i = 0; i < w.numel(); ++i) squares += std::pow(back.data()[i] - w.data()[i], 2);
  return std::sqrt(squares / static_cast<double>(w.numel()));
}

PackedWeight fast(const Tensor& w, Format format) {
  return PackedWeight(w, format).with_compute(Compute::kFast);
}

PackedWeight with_screen(const PackedWeight& weight, std::vector<int64_t> large_inputs) {
  return weight.with_screen(std::make_shared<Screen>(weight, std::move(large_inputs)));
}

Tensor with_outliers(const Tensor& x) {
  for (int64_t i = 0; i < x.numel(); i += 211) x.data()[i] *= 30;
  return x;
}

TEST(packing_loses_only_what_the_format_must) {
  const Tensor w = normal({70, 200}, 1);
  constexpr std::array kMostError = {0.0, 0.002, 0.0003, 0.006, 0.072};
  for (size_t f = 0; f < kFormats.size(); ++f) {
    EXPECT(rms_error(w, kFormats[f]) <= kMostError[f], format_name(kFormats[f]));
  }
}

// Plain rounding to 16 levels that span zero misses by at most half a step, and the search must do no worse.
TEST(int4_keeps_weights_that_lie_on_one_side_of_zero) {
  for (const float mean : {1.0F, -0.3F}) {
    for (const float spread : {0.0F, 0.001F, 0.03F, 0.1F}) {
      const Tensor w = normal({40, 64}, 19);
      for (int64_t i = 0; i < w.numel(); ++i) w.data()[i] = mean * (1 + spread * w.data()[i]);
      const double half_step = std::abs(mean) * (1 + 3 * spread) / 30;
      EXPECT(rms_error(w, Format::kInt4) <= half_step, "mean ", mean, ", spread ", spread);
    }
  }
}

TEST(products_match_a_plain_loop_at_odd_sizes) {
  for (const Format format : kFormats) {
    for (const auto [rows, depth, outputs] : {std::array{1, 1, 1}, {3, 33, 7}, {13, 100, 37}, {80, 65, 70}}) {
      const Tensor x = normal({rows, depth}, 2);
      const Tensor dy = normal({rows, outputs}, 3);
      const PackedWeight packed(normal({outputs, depth}, 4), format);
      expect_product(linear(x, packed, {}), x, packed.unpack(), is_quantized(format) ? 1e-4 : 1e-6);
      const Tensor dx = Tensor::empty(x.shape());
      multiply(rows_of(dy), packed, into(dx));
      expect_product(dx, dy, swap_axes(packed.unpack(), 0, 1), 1e-6);
    }
  }
}

// Where one outlier is all of |x|, its block has steps of |x| / 127, and 31 errors of a step over sqrt(12)
// add up to 0.013 |x| |w| / sqrt(depth). That bounds the RMS, and six times that each sum.
// Rounding to bf16 moves an activation by at most 2^-8 of itself.
void expect_rounded_product(const Tensor& y, const Tensor& x, const Tensor& w, Format format) {
  const bool meets_bf16 = kernels().tile_format(format, Compute::kFast) == TileFormat::kBF16;
  const double deviation = (is_quantized(format) ? 0.013 : meets_bf16 ? 0x1p-8 : 1e-6) / std::sqrt(x.size(1));
  const double rms = expect_product(y, x, w, 6 * deviation);
  EXPECT(rms <= deviation, format_name(format), " misses by ", rms / deviation, " deviations");
}

TEST(fast_products_match_a_plain_loop_at_odd_sizes) {
  for (const Format format : kFormats) {
    for (const auto [rows, depth, outputs] :
         {std::array{1, 1, 1}, {3, 33, 7}, {13, 1100, 37}, {130, 65, 70}, {5, 40, 1100}}) {
      const Tensor x = with_outliers(normal({rows, depth}, 2));
      const Tensor dy = with_outliers(normal({rows, outputs}, 3));
      const PackedWeight packed = fast(normal({outputs, depth}, 4), format);
      expect_rounded_product(linear(x, packed, {}), x, packed.unpack(), format);
      const Tensor dx = Tensor::empty(x.shape());
      multiply(rows_of(dy), packed, into(dx));
      expect_rounded_product(dx, dy, swap_axes(packed.unpack(), 0, 1), format);
    }
  }
}

// With one byte, every other activation of the outlier's block would round to zero.
TEST(an_outlier_does_not_erase_its_block) {
  const Tensor x = normal({1, 256}, 20);
  const Tensor w = normal({40, 256}, 21);
  for (int64_t row = 0; row < 40; ++row) w.data()[row * 256 + 70] = 0;
  x.data()[70] = 0;
  const Tensor wanted = linear(x, PackedWeight(w, Format::kInt8), {});
  x.data()[70] = 1000;
  const Tensor y = linear(x, fast(w, Format::kInt8), {});
  for (int64_t i = 0; i < 40; ++i) EXPECT_NEAR(y.data()[i], wanted.data()[i], 0.5);
}

// Codes of the largest magnitude on both sides, where a saturating instruction would show.
TEST(byte_sums_never_saturate) {
  const Tensor w = normal({33, 96}, 22);
  for (int64_t i = 0; i < w.numel(); ++i) w.data()[i] = i / 96 % 2 == 0 ? 1 : -1;
  for (const Format format : {Format::kInt8, Format::kInt4}) {
    expect_product(linear(w, fast(w, format), {}), w, fast(w, format).unpack(), 1e-3);
  }
}

TEST(a_row_has_the_same_bits_in_any_fast_batch) {
  const Tensor x = with_outliers(normal({150, 300}, 7));
  for (const Format format : {Format::kBF16, Format::kInt8, Format::kInt4}) {
    const PackedWeight packed = fast(normal({170, 300}, 8), format);
    const Tensor all = linear(x, packed, {});
    for (const int64_t rows : {1, 2, 3, 4, 5, 7, 12, 13, 47, 60, 61, 121}) {
      EXPECT(same_bits(linear(slice(x, 0, 5, 5 + rows, 1), packed, {}), slice(all, 0, 5, 5 + rows, 1)), rows);
    }
  }
}

// A group spans 16 steps, so a weight may be off by a sixteenth of the greatest, and a little more where the
// multiplier was rounded up. The last block leaves a sixteenth of that.
TEST(a_screen_is_the_weight_on_a_coarser_grid) {
  const PackedWeight weight(normal({70, 200}, 23), Format::kInt8);
  const Screen screen(weight, {199, 0, 33, 64, 7, 100, 101, 150, 12, 90});
  const Tensor fine = weight.unpack();
  const Tensor coarse = screen.weight().unpack();
  double bias = 0;
  for (int64_t row = 0; row < 70; ++row) {
    const auto peak =
        std::ranges::max(std::span(fine.data() + row * 200, 200), {}, [](float w) { return w * w; });
    for (int64_t k = 0; k < 200; ++k) {
      EXPECT_NEAR(at(coarse, row, k), at(fine, row, k), std::abs(peak) / 14);
      bias += (at(coarse, row, k) - at(fine, row, k)) / static_cast<double>(fine.numel());
    }
    for (int64_t i = 0; i < 10; ++i) {
      const int64_t k = screen.large_inputs()[i];
      EXPECT_NEAR(at(coarse, row, k) + at(coarse, row, 224 + i) / 16, at(fine, row, k), std::abs(peak) / 120);
    }
  }
  EXPECT_NEAR(bias, 0, 0.02);
}

TEST(screening_leaves_the_greatest_outputs_as_they_were_in_any_batch) {
  constexpr int64_t kOutputs = 9001;
  const Tensor x = with_outliers(normal({30, 70}, 24));
  const Tensor bias = normal({kOutputs}, 25);
  const PackedWeight whole = fast(normal({kOutputs, 70}, 26), Format::kInt8);
  const PackedWeight screened = with_screen(whole, {0, 69});
  const Tensor wanted = linear(x, whole, bias);
  const Tensor estimated = linear(screened.screen()->extend(rows_of(x)), screened.screen()->weight(), bias);
  const Tensor all = linear(x, screened, bias);
  for (int64_t row = 0; row < 30; ++row) {
    std::vector<float> sorted(wanted.data() + row * kOutputs, wanted.data() + (row + 1) * kOutputs);
    std::ranges::sort(sorted, std::greater());
    int64_t estimates = 0;
    for (int64_t i = 0; i < kOutputs; ++i) {
      if (at(all, row, i) == at(wanted, row, i)) continue;
      EXPECT(at(all, row, i) == at(estimated, row, i) && at(wanted, row, i) < sorted[8], row, " ", i);
      ++estimates;
    }
    EXPECT(estimates > kOutputs / 2);
  }
  for (const int64_t rows : {1, 2, 17}) {
    EXPECT(same_bits(linear(slice(x, 0, 5, 5 + rows, 1), screened, bias), slice(all, 0, 5, 5 + rows, 1)),
           rows);
  }
}

TEST(plain_products_take_any_strides) {
  const Tensor a = normal({1100, 20}, 5);
  const Tensor b = slice(normal({1100, 50}, 6), 1, 0, 50, 2);
  expect_product(matmul(swap_axes(a, 0, 1), b), swap_axes(a, 0, 1), swap_axes(b, 0, 1), 1e-6);
}

TEST(a_row_has_the_same_bits_in_any_batch) {
  const Tensor x = normal({90, 70}, 7);
  for (const Format format : kFormats) {
    const PackedWeight packed(normal({40, 70}, 8), format);
    const Tensor all = linear(x, packed, {});
    for (int64_t rows = 1; rows <= 26; ++rows) {
      EXPECT(same_bits(linear(slice(x, 0, 5, 5 + rows, 1), packed, {}), slice(all, 0, 5, 5 + rows, 1)), rows);
    }
  }
}

// One row pairs up panels, which may belong to different weights, and may leave one over.
TEST(weights_in_one_launch_give_a_row_the_bits_that_each_gives_alone) {
  const Tensor x = normal({2, 70}, 12);
  for (const Format format : kFormats) {
    for (int64_t outputs = 3; outputs < 100; outputs += 8) {
      const std::vector<Projection> projections = {
          {PackedWeight(normal({outputs, 70}, 13), format), normal({outputs}, 14), -1, {}},
          {PackedWeight(normal({20, 70}, 15), Format::kInt8), normal({20}, 17), -1, {}},
          {PackedWeight(normal({45, 70}, 16), format), normal({45}, 18), -1, {}}};
      const Tensors together = project(slice(x, 0, 0, 1, 1), projections, {}, nullptr);
      for (size_t i = 0; i < projections.size(); ++i) {
        const auto& [weight, bias, site, lora] = projections[i];
        EXPECT(same_bits(together[i], slice(linear(x, weight, bias), 0, 0, 1, 1)), outputs);
      }
    }
  }
}

// Each row of x is parallel to a row of w, which is where Cauchy-Schwarz is tight.
TEST(integer_sums_never_overflow) {
  constexpr int64_t kDepth = 20'000;
  const Tensor w = normal({33, kDepth}, 9);  // more than one panel
  for (int64_t k = 0; k < kDepth; ++k) {
    w.data()[k] = 1;
    w.data()[kDepth + k] = k == 17 ? -3e15F : 0;
    w.data()[2 * kDepth + k] *= 1e-15F;
    w.data()[3 * kDepth + k] = 0;
  }
  for (const Format format : {Format::kInt8, Format::kInt4}) {
    const PackedWeight packed(w, format);
    const Tensor all = linear(w, packed, {});
    expect_product(all, w, packed.unpack(), 3e-3);
    for (int64_t row = 0; row < 5; ++row) {
      EXPECT(same_bits(linear(slice(w, 0, row, row + 1, 1), packed, {}), slice(all, 0, row, row + 1, 1)),
             row);
    }
  }
}

TEST(a_nan_is_not_rounded_away) {
  const Tensor x = normal({2, 40}, 10);
  const Tensor w = normal({2, 40}, 11);
  x.data()[3] = w.data()[5] = NAN;
  for (const Format format : kFormats) {
    for (const PackedWeight& packed : {PackedWeight(w, format), fast(w, format)}) {
      const Tensor y = linear(x, packed, {});
      EXPECT(std::isnan(at(y, 0, 1)) && std::isnan(at(y, 1, 0)) && std::isfinite(at(y, 1, 1)),
             format_name(format));
    }
  }
}

TEST(a_screen_keeps_a_nan) {
  const Tensor x = normal({2, 40}, 10);
  const Tensor w = normal({2, 40}, 11);
  x.data()[3] = w.data()[5] = NAN;
  const Tensor y = linear(x, with_screen(fast(w, Format::kInt8), {1}), {});
  EXPECT(std::isnan(at(y, 0, 1)) && std::isnan(at(y, 1, 0)) && std::isfinite(at(y, 1, 1)));
}

TEST(vector_and_scalar_f16_agree_on_every_code) {
  const Tensor codes = Tensor::empty({1 << 16}, DType::kFloat16);
  for (int i = 0; i < 1 << 16; ++i) codes.data<uint16_t>()[i] = i;
  const Tensor wide = dense(codes);
  for (int i = 0; i < 1 << 16; ++i) {
    const float value = codes.data<Float16>()[i].value();
    EXPECT(std::isnan(value) ? std::isnan(wide.data()[i])
                             : value == wide.data()[i] && Float16::from(value).bits == i,
           i);
  }
}

}  // namespace
}  // namespace budwood::testing
