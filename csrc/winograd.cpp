// fp32 3x3 convolution by Winograd's F(2x2) or F(4x4): 4 or 2.25 multiplications per output, not 9.
//
// A block of patches is transformed into 16 or 36 planes, each plane is one small GEMM on the ordinary fp32
// micro-kernel, and the products are transformed back a panel at a time. The weights grow by the number of
// planes over 9, and are packed as [panel][plane][channel][columns], the order in which they are read.
#include <algorithm>
#include <array>

#include "driver.h"
#include "prefetch.h"

namespace tierbench {
namespace {

constexpr int kMostPlanes = 36;
constexpr int kMostBlockTiles = 10;
constexpr Index kMostPlaneBytes = Index{8} << 20;
constexpr Index kLineFloats = kCacheLine / 4;

// Row i evaluates a 3-tap filter at point i, over the product of that point's distances to the others.
std::vector<std::array<double, 3>> weight_transform(int size) {
  if (size == 2) return {{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}};
  const std::array<double, 5> points{0, kWinogradNear, -kWinogradNear, kWinogradFar, -kWinogradFar};
  std::vector<std::array<double, 3>> rows;
  for (double point : points) {
    double distances = 1;
    for (double other : points) {
      distances *= other == point ? 1 : point - other;
    }
    rows.push_back({1 / distances, point / distances, point * point / distances});
  }
  rows.push_back({0, 0, 1});
  return rows;
}

struct Scratch {
  Buffer inputs, products;
};

// A patch's image, and its top left output pixel.
struct Patch {
  Index image, y, x;
};

class Winograd final : public Driver {
 public:
  Winograd(const Machine& machine, const Problem& problem, int size)
      : machine_(machine),
        problem_(problem),
        kernel_(machine.kernels.product[kFp32]),
        transforms_(machine.kernels.winograd[size / 4]),
        size_(size),
        planes_((size + 2) * (size + 2)),
        down_(divide_up(problem.y.outputs, size)),
        across_(divide_up(problem.x.outputs, size)),
        patches_(problem.images * down_ * across_),
        width_(kernel_.vectors * kernel_.vector_columns),
        panels_(divide_up(problem.filters, width_)),
        zeros_(problem.channels) {
    // Small blocks stay in L2; larger ones pay off once the weights come from far away for each.
    const Index wanted =
        (packed_bytes() > 4 * machine.l2_bytes ? kMostBlockTiles : kMostBlockTiles / 2) * kernel_.rows;
    const Index most =
        std::clamp<Index>(kMostPlaneBytes / (4 * planes_ * problem.channels), kernel_.rows, wanted);
    const int threads = machine.pool->threads();
    blocks_ = divide_up(patches_, most);
    if (blocks_ >= threads || panels_ < threads) blocks_ = std::min(patches_, round_up(blocks_, threads));
    splits_ = panel_splits(blocks_, panels_, threads);
  }

  std::string variant() const override {
    return std::string(kernel_.name) + (size_ == 2 ? ", winograd 2x2" : ", winograd 4x4");
  }
  std::string layout() const override { return layout_name(variant().c_str(), problem_, size_); }
  std::int64_t executed_macs() const override {
    return patches_ * planes_ * problem_.channels * problem_.filters;
  }
  Index packed_bytes() const override {
    return 4 * planes_ * problem_.channels * round_up(problem_.filters, kernel_.vector_columns);
  }

  void pack(const Byte* weights, PackedWeights& packed) const override {
    packed.layout = layout();
    packed.panels = Buffer(packed_bytes());
    machine_.pool->run(panels_, [&](Index panel) {
      pack_panel(reinterpret_cast<const float*>(weights), panel, packed.panels.data<float>() + start(panel));
    });
  }

  void run(const PackedWeights& weights, const Operands& operands) const override {
    machine_.pool->run(blocks_ * splits_,
                       [&](Index i) { run_block(weights, operands, i / splits_, i % splits_); });
  }

 private:
  int columns(Index panel) const { return std::min(width_, problem_.filters - panel * width_); }
  int vectors(Index panel) const { return divide_up(columns(panel), kernel_.vector_columns); }
  Index start(Index panel) const { return panel * planes_ * problem_.channels * width_; }
  Patch patch(Index i) const {
    return {i / (down_ * across_), i / across_ % down_ * size_, i % across_ * size_};
  }

  void pack_panel(const float* weights, Index panel, float* target) const {
    const auto transform = weight_transform(size_);
    const Index tap_stride = problem_.channels * problem_.filters;
    const Index stored = vectors(panel) * kernel_.vector_columns;
    const int count = columns(panel);
    for (Index channel = 0; channel < problem_.channels; ++channel) {
      const float* source = weights + channel * problem_.filters + panel * width_;
      for (int y = 0; y < size_ + 2; ++y) {
        double half[3][kMaxPanelColumns];
        for (int kx = 0; kx < 3; ++kx) {
          const float* taps = source + kx * tap_stride;
          for (int n = 0; n < count; ++n) {
            half[kx][n] = transform[y][0] * taps[n] + transform[y][1] * taps[3 * tap_stride + n] +
                          transform[y][2] * taps[6 * tap_stride + n];
          }
        }
        for (int x = 0; x < size_ + 2; ++x) {
          float* row = target + ((y * (size_ + 2) + x) * problem_.channels + channel) * stored;
          for (int n = 0; n < count; ++n) {
            row[n] =
                transform[x][0] * half[0][n] + transform[x][1] * half[1][n] + transform[x][2] * half[2][n];
          }
        }
      }
    }
  }

  void run_block(const PackedWeights& weights, const Operands& operands, Index block, Index split) const {
    static thread_local Scratch scratch;
    const Index first = share_start(patches_, blocks_, block);
    const Index count = share_start(patches_, blocks_, block + 1) - first;
    // An odd number of cache lines between planes spreads them over all of L1's sets.
    const auto plane_floats = [&](Index row) {
      return (divide_up(count * row, kLineFloats) | 1) * kLineFloats;
    };
    const Index row_floats = round_up(problem_.channels, kLineFloats);
    const Index input_stride = plane_floats(row_floats);
    const Index product_stride = plane_floats(width_);
    float* inputs = scratch.inputs.at_least<float>(4 * planes_ * input_stride);
    float* products = scratch.products.at_least<float>(4 * planes_ * product_stride);

    for (Index i = 0; i < count; ++i) {
      transform_input(operands, patch(first + i), inputs + i * row_floats, input_stride);
    }
    const Index end_panel = share_start(panels_, splits_, split + 1);
    for (Index panel = share_start(panels_, splits_, split); panel < end_panel; ++panel) {
      const Index plane_bytes = problem_.channels * vectors(panel) * kernel_.weight_bytes;
      for (int plane = 0; plane < planes_; ++plane) {
        multiply(inputs + plane * input_stride, row_floats, count, weights.panels,
                 4 * start(panel) + plane * plane_bytes, vectors(panel), products + plane * product_stride);
      }
      for (Index i = 0; i < count; ++i) {
        transform_output(operands, patch(first + i), panel, products + i * width_, product_stride);
      }
    }
  }

  void transform_input(const Operands& operands, const Patch& at, float* planes, Index stride) const {
    const float* pixels[kMostPlanes];
    const float** next = pixels;
    const auto* input = reinterpret_cast<const float*>(operands.input);
    for (Index y = at.y - problem_.y.padding, rows = 0; rows < size_ + 2; ++y, ++rows) {
      for (Index x = at.x - problem_.x.padding, columns = 0; columns < size_ + 2; ++x, ++columns) {
        const bool inside = y >= 0 && y < problem_.y.size && x >= 0 && x < problem_.x.size;
        const Index pixel = (at.image * problem_.y.size + y) * problem_.x.size + x;
        *next++ = inside ? input + pixel * problem_.channels : zeros_.data();
      }
    }
    transforms_.input(pixels, problem_.channels, planes, stride);
  }

  // One plane of one panel, while the next plane's weights are prefetched. After the last comes the first.
  void multiply(const float* inputs, Index row_floats, Index count, const Buffer& weights, Index offset,
                int vectors, float* products) const {
    const Index tiles = divide_up(count, kernel_.rows);
    const Index step_bytes = vectors * kernel_.weight_bytes;
    const Run run{0, problem_.channels, 0};
    const Byte* rows[kMostBlockTiles * kMaxTileRows];
    Tile tile{};
    tile.rows = rows;
    tile.runs = &run;
    tile.runs_end = &run + 1;
    tile.weights = weights.data() + offset;
    const Index plane_bytes = run.steps * step_bytes;
    const Index next = offset + plane_bytes < weights.size() ? offset + plane_bytes : 0;
    Sweep next_plane(weights.data() + next, std::min(plane_bytes, weights.size() - next), tiles * run.steps,
                     step_bytes);
    tile.out_rows = kInOrder.data();
    tile.out_stride = 4 * width_;
    for (Index row = 0; row < count; ++row) {
      rows[row] = reinterpret_cast<const Byte*>(inputs + row * row_floats);
    }
    tile.out = reinterpret_cast<Byte*>(products);
    // The first tiles take one row more than the others, so that none is a sliver.
    for (const bool taller : {true, false}) {
      const int height = count / tiles + taller;
      tile.count = taller ? count % tiles : tiles - count % tiles;
      if (tile.count == 0) continue;
      tile.prefetch = next_plane.next(tile.count * run.steps);
      kernel_.tile[height - 1][vectors - 1](tile);
      tile.rows += tile.count * height;
      tile.out += tile.count * height * tile.out_stride;
    }
  }

  void transform_output(const Operands& operands, const Patch& at, Index panel, const float* planes,
                        Index stride) const {
    const int height = std::min<Index>(size_, problem_.y.outputs - at.y);
    const int width = std::min<Index>(size_, problem_.x.outputs - at.x);
    const Index first = (at.image * problem_.y.outputs + at.y) * problem_.x.outputs + at.x;
    const bool straight = problem_.output == Output::kSums && columns(panel) % kernel_.vector_columns == 0;
    // For the epilogue. Pixels past the edge all go to the last row, which no other then needs.
    alignas(kCacheLine) float spare[16 * kMaxPanelColumns];
    float* targets[16];
    Index pixels[16];
    int count = 0;
    auto* output = reinterpret_cast<float*>(operands.output) + panel * width_;
    for (int y = 0; y < size_; ++y) {
      for (int x = 0; x < size_; ++x) {
        float*& target = targets[y * size_ + x];
        target = spare + 15 * width_;
        if (y >= height || x >= width) continue;
        pixels[count] = first + y * problem_.x.outputs + x;
        target = straight ? output + pixels[count] * problem_.filters : spare + count * width_;
        ++count;
      }
    }
    transforms_.output(planes, stride, vectors(panel), targets);
    if (straight) return;
    machine_.finish(problem_, operands, reinterpret_cast<const Byte*>(spare), 4 * width_, 0, count,
                    panel * width_, columns(panel), pixels);
  }

  Machine machine_;
  Problem problem_;
  const MicroKernel& kernel_;
  const Transforms& transforms_;
  int size_;
  int planes_;
  Index down_, across_, patches_;
  Index width_, panels_;
  Index blocks_ = 1, splits_ = 1;
  std::vector<float> zeros_;
};

}  // namespace

std::unique_ptr<Driver> make_winograd(const Machine& machine, const Problem& problem, int size) {
  return std::make_unique<Winograd>(machine, problem, size);
}

}  // namespace tierbench
