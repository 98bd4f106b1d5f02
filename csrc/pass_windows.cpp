// The passes that join the pixels of NHWC images. A row of the output is one pixel.
#include <cmath>
#include <numeric>

#include "pass_runner.h"

namespace tierbench {
namespace {

bool covers(const Axis& axis) {
  return axis.kernel == axis.size && axis.outputs == 1 && axis.padding == 0 && axis.dilation == 1;
}

// The mean of whole images, whose pixels are shared among threads. `Sum` is float, or int32 for int8.
template <class Sum>
void average_images(const PassRunner& run) {
  const Index channels = run.columns, pixels = run.pass.y.size * run.pass.x.size;
  // Narrow pixels are added several abreast, in whole vectors and in enough chains to hide their latency.
  Index abreast = kSpareValues / std::gcd(channels, kSpareValues);
  abreast *= divide_up(4 * kSpareValues, abreast * channels);
  if (pixels < 16 * abreast) abreast = 1;
  const Index values = run.rows * pixels * channels * run.bytes / 4, width = round_up(channels, kSpareValues);
  const Index parts = std::min(divide_up(run.threads_for(values), run.rows), pixels);
  const auto add_up = run.kernels.add_up[static_cast<int>(run.storage)];
  std::vector<Sum> partial(run.rows * parts * width);
  run.share(run.rows * parts, values, [&](Index first, Index end) {
    Byte* wide = reinterpret_cast<Byte*>(run.scratch(abreast * channels));
    for (Index i = first; i < end; ++i) {
      const Index start = share_start(pixels, parts, i % parts);
      const Index count = share_start(pixels, parts, i % parts + 1) - start,
                  whole = count / abreast * abreast;
      const Byte* source = run.operands.inputs[0] + (i / parts * pixels + start) * channels * run.bytes;
      std::fill_n(wide, 4 * abreast * channels, 0);
      add_up(source, count / abreast, abreast * channels, wide);
      add_up(source + whole * channels * run.bytes, count - whole, channels, wide);
      run.kernels.add_to[std::is_integral_v<Sum>](
          {wide, 4 * channels}, nullptr,
          {reinterpret_cast<float*>(&partial[i * width]), 0, abreast, channels});
    }
  });
  float* means = run.scratch(width);
  const float share = 1.0f / pixels;
  for (Index image = 0; image < run.rows; ++image) {
    Sum* sums = &partial[image * parts * width];
    run.kernels.add_to[std::is_integral_v<Sum>]({reinterpret_cast<const Byte*>(sums + width), 4 * width},
                                                nullptr,
                                                {reinterpret_cast<float*>(sums), 0, parts - 1, channels});
    std::transform(sums, sums + width, means, [=](Sum sum) { return sum * share; });
    run.finish(means, width, {image, 1, 0, channels}, [&](int, int i) { return 1.0 * sums[i] / pixels; });
  }
}

// Neighbouring pixels of a row that have the same taps.
struct Stretch {
  Index first, count;
  TapRange taps;
};

std::vector<Stretch> stretches_along(const Axis& axis, Index longest) {
  std::vector<Stretch> stretches;
  for (Index output = 0; output < axis.outputs; ++output) {
    const TapRange taps = taps_inside(axis, output);
    if (output > 0 && stretches.back().taps == taps && stretches.back().count < longest) {
      ++stretches.back().count;
    } else {
      stretches.push_back({output, 1, taps});
    }
  }
  return stretches;
}

Blend blend_from(const PassRunner& run, int source, Index taps, Index first) {
  return {taps, reinterpret_cast<const std::int32_t*>(run.operands.inputs[source]) + first * taps,
          reinterpret_cast<const float*>(run.operands.inputs[source + 1]) + first * taps};
}

}  // namespace

void run_pool(const PassRunner& run) {
  const Pass& pass = run.pass;
  const Axis &y = pass.y, &x = pass.x;
  const bool maximum = pass.operation == Operation::kMaxPool, integers = run.storage == Storage::kInt8;
  if (!maximum && covers(y) && covers(x)) {
    return integers ? average_images<std::int32_t>(run) : average_images<float>(run);
  }
  const auto fold = (maximum ? run.kernels.maximum : run.kernels.mean)[static_cast<int>(run.storage)];
  const Index pixel_bytes = run.columns * run.bytes, most = run.block_rows(run.columns);
  const Index width = round_up(run.columns, kSpareValues);
  const Index reads = run.rows * y.outputs * x.outputs * y.kernel * x.kernel * pixel_bytes / 4;
  const std::vector<Stretch> stretches = stretches_along(x, most);
  run.share(run.rows * y.outputs, reads, [&](Index first, Index end) {
    float* const scratch = run.scratch(2 * most * width);
    for (Index row = first; row < end; ++row) {
      const TapRange down = taps_inside(y, row % y.outputs);
      const Index top = row / y.outputs * y.size + y.source(row % y.outputs, down.first);
      for (const auto& [column, count, across] : stretches) {
        const Index taps = pass.counts_padding ? y.kernel * x.kernel : down.count() * across.count();
        const Patch patch{
            run.operands.inputs[0] + (top * x.size + x.source(column, across.first)) * pixel_bytes,
            {down.count(), y.dilation * x.size * pixel_bytes},
            {across.count(), x.dilation * pixel_bytes},
            {count, x.stride * pixel_bytes},
            maximum ? 1 : 1.0f / taps};
        const OutputBlock block{row * x.outputs + column, count, 0, run.columns};
        if (pass.output == Output::kSums) {
          fold(patch, run.columns, run.operands.output + block.row * pixel_bytes, pixel_bytes);
          continue;
        }
        const bool narrow = maximum && run.bytes < 4;
        Byte* pooled = reinterpret_cast<Byte*>(narrow ? scratch + most * width : scratch);
        fold(patch, run.columns, pooled, 4 * width);
        if (narrow) run.widen({pooled, 4 * width}, run.in_scratch(block, scratch));
        run.finish(scratch, width, block, [&](int r, int i) {
          const double value = scratch[r * width + i];
          return integers ? std::rint(value * taps) / taps : value;
        });
      }
    }
  });
}

// Blends rows of the input into one row of floats, and then that row's pixels into the output's.
void run_resize(const PassRunner& run) {
  const Axis &y = run.pass.y, &x = run.pass.x;
  const Index line = x.size * run.columns, most = run.block_rows(run.columns);
  const Index room = run.block_room(run.columns);
  run.share(run.rows * y.outputs, 2 * run.rows * y.outputs * x.outputs * run.columns,
            [&](Index first, Index end) {
              float* const scratch = run.scratch(room + line);
              float* const blended = scratch + room;
              for (Index row = first; row < end; ++row) {
                const RowSource image{run.operands.inputs[0] + row / y.outputs * y.size * line * run.bytes,
                                      line * run.bytes};
                run.kernels.blend[static_cast<int>(run.storage)](
                    image, blend_from(run, 1, y.kernel, row % y.outputs), {blended, 0, 1, line});
                for (Index column = 0; column < x.outputs; column += most) {
                  const OutputBlock block{row * x.outputs + column, std::min(most, x.outputs - column), 0,
                                          run.columns};
                  run.produce(block, scratch, [&](const RowTarget& target) {
                    run.kernels.blend[0]({reinterpret_cast<const Byte*>(blended), 4 * run.columns},
                                         blend_from(run, 3, x.kernel, column), target);
                  });
                }
              }
            });
}

// Adds up one row of the output at a time. Input pixel i reaches output x.source(i, tap).
void run_overlap_add(const PassRunner& run) {
  const Axis &y = run.pass.y, &x = run.pass.x;
  const Index filters = run.columns, groups = run.pass.details[0], group_filters = filters / groups;
  const Index taps = y.kernel * x.kernel, pixel_bytes = 4 * taps * filters, most = run.block_rows(filters);
  const auto add_to = run.kernels.add_to[run.storage == Storage::kInt32];
  const auto* excess =
      run.pass.sources.size() > 1 ? reinterpret_cast<const std::int32_t*>(run.operands.inputs[1]) : nullptr;
  const auto add_tap = [&](const Byte* line, Index down, Index across, float* sums) {
    const Index start = x.source(0, across);
    const Index first = divide_up(std::max<Index>(-start, 0), x.stride);
    const Index end = std::min(x.size, divide_up(std::max<Index>(x.outputs - start, 0), x.stride));
    for (Index group = 0; first < end && group < groups; ++group) {
      const Index at = (group * taps + down * x.kernel + across) * group_filters;
      add_to({line + first * pixel_bytes + 4 * at, pixel_bytes}, advanced(excess, at),
             {sums + x.source(first, across) * filters + group * group_filters, x.stride * filters,
              end - first, group_filters});
    }
  };
  run.share(run.rows * y.outputs, run.rows * y.size * x.size * taps * filters, [&](Index first, Index end) {
    float* const sums = run.scratch(x.outputs * filters);
    for (Index row = first; row < end; ++row) {
      std::fill_n(sums, x.outputs * filters, 0.0f);
      for (Index down = 0; down < y.kernel; ++down) {
        const Index distance = row % y.outputs - y.source(0, down);
        if (distance < 0 || distance % y.stride || distance / y.stride >= y.size) continue;
        const Index input_row = row / y.outputs * y.size + distance / y.stride;
        for (Index across = 0; across < x.kernel; ++across) {
          add_tap(run.operands.inputs[0] + input_row * x.size * pixel_bytes, down, across, sums);
        }
      }
      for (Index column = 0; column < x.outputs; column += most) {
        const Index count = std::min(most, x.outputs - column);
        run.finish({sums + column * filters, filters, count, filters},
                   {row * x.outputs + column, count, 0, filters});
      }
    }
  });
}

}  // namespace tierbench
