// The native drivers behind a pipe, so that the Python contract tests can reach builds that Python cannot
// load: another architecture under qemu, SIMDe, or a sanitizer. tests/support/harness.py is the other end.
//
// It prints its instruction sets. Then each request is a line of fields followed by its arrays, and the
// reply is the output array. Every array borders an unmapped page, at its end and its start in turn.
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <iostream>
#include <map>

#include "attention.h"
#include "driver.h"
#include "isa.h"
#include "pass.h"
#include "probes.h"
#include "self_check.h"

namespace {

using namespace tierbench;

class Guarded {
 public:
  Guarded(Index bytes, bool guard_end) : bytes_(bytes), page_(sysconf(_SC_PAGESIZE)) {
    const Index usable = round_up(bytes, page_);
    void* mapping = mmap(nullptr, usable + 2 * page_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    mapping_ = static_cast<char*>(mapping);
    mprotect(mapping_ + page_, usable, PROT_READ | PROT_WRITE);
    data_ = mapping_ + page_ + (guard_end ? usable - bytes : 0);
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { munmap(mapping_, round_up(bytes_, page_) + 2 * page_); }

  void receive() { std::cin.read(data_, bytes_); }
  void send() const { std::cout.write(data_, bytes_).flush(); }
  template <class T = Byte>
  T* data() const {
    return bytes_ > 0 ? reinterpret_cast<T*>(data_) : nullptr;
  }

 private:
  Index bytes_, page_;
  char *mapping_, *data_;
};

std::string word() {
  std::string text;
  std::cin >> text;
  return text;
}

template <class T = Index>
T field() {
  return static_cast<T>(std::stoll(word()));
}

template <class T = float>
T real() {
  return std::stod(word());
}

std::vector<Index> sizes() {
  std::vector<Index> values(field());
  for (Index& value : values) {
    value = field();
  }
  return values;
}

Axis axis() {
  const std::vector<Index> a = sizes();
  return {a[0], a[1], a[2], a[3], a[4], a[5]};
}

// The request's arrays, and last the output.
std::deque<Guarded> receive(bool guard_end) {
  std::deque<Guarded> arrays;
  for (Index bytes : sizes()) {
    arrays.emplace_back(bytes, guard_end);
  }
  const Index output_bytes = field();
  std::cin.ignore();
  for (Guarded& each : arrays) {
    each.receive();
  }
  arrays.emplace_back(output_bytes, guard_end);
  return arrays;
}

// A request's first arrays are those of its epilogue.
constexpr int kStageArrays = 7;

Stages stages_in(const std::deque<Guarded>& arrays) {
  return {arrays[0].data<float>(), arrays[1].data<float>(), arrays[2].data(), arrays[3].data<double>(),
          arrays[4].data<float>(), arrays[5].data<float>(), arrays[6].data()};
}

void serve_product(const Machine& machine, bool guard_end) {
  const Problem problem{precision_named(word()),
                        field(),
                        axis(),
                        axis(),
                        field(),
                        field(),
                        field(),
                        field<int>(),
                        field<bool>(),
                        field<Output>(),
                        real(),
                        real(),
                        field<Activation>(),
                        field<bool>(),
                        field<bool>(),
                        field<bool>()};
  const auto arrays = receive(guard_end);
  const auto driver = make_driver(machine, problem);
  PackedWeights packed;
  const auto own = arrays.begin() + kStageArrays;
  driver->pack(own[0].data(), packed);
  driver->run(packed, {stages_in(arrays), own[1].data(), arrays.back().data(), own[2].data<std::int32_t>(),
                       own[3].data<float>()});
  arrays.back().send();
}

void serve_attention(const Machine& machine, bool guard_end) {
  const std::string precision = word();
  std::vector<double> fields(field());
  for (double& each : fields) {
    each = real<double>();
  }
  const auto arrays = receive(guard_end);
  const auto own = arrays.begin() + kStageArrays;
  AttentionDriver(machine, attention_from(precision, fields))
      .run({stages_in(arrays), own[0].data(), own[1].data(), own[2].data(), own[3].data<float>(),
            arrays.back().data()});
  arrays.back().send();
}

std::vector<Source> sources() {
  std::vector<Source> all(field());
  for (Source& source : all) {
    field();  // its length
    source = {field<Storage>(), sizes(), field<int>(), real<double>()};
  }
  return all;
}

void serve_pass(const Machine& machine, bool guard_end) {
  const Pass pass{field<Operation>(),
                  sizes(),
                  sources(),
                  axis(),
                  axis(),
                  field<bool>(),
                  {field(), real(), real(), real()},
                  field<Output>(),
                  real(),
                  real(),
                  field<Activation>(),
                  sizes()};
  const auto arrays = receive(guard_end);
  PassOperands operands{stages_in(arrays), {}, arrays.back().data()};
  for (std::size_t i = 0; i < pass.sources.size(); ++i) {
    operands.inputs.push_back(arrays[kStageArrays + i].data());
  }
  run_pass(machine, pass, operands);
  arrays.back().send();
}

// Replies with a line of JSON about one precision's kernel, its probes and its self-check.
void serve_facts(const Machine& machine, const std::string& isa) {
  const Precision precision = precision_named(word());
  const MicroKernel& kernel = machine.kernels.product[precision];
  const SecondProbe& second = machine.kernels.second_probe[precision];
  std::cout << std::boolalpha << "[{\"" << kernel.name << "\": " << kernel.peak(1);
  if (second.name) std::cout << ", \"" << second.name << "\": " << second.peak(1);
  std::cout << "}, " << only_emulated(isa, precision) << ", "
            << agrees_with_portable(machine.kernels, precision) << "]" << std::endl;
}

// The probes have no result to check, but they must run and stay within their buffers.
void run_probes(const Machine& machine) {
  for (int precision = 0; precision < kPrecisions; ++precision) {
    run_compute_probe(machine, machine.kernels.product[precision].peak, 64);
    if (const auto peak = machine.kernels.second_probe[precision].peak) run_compute_probe(machine, peak, 64);
  }
  ReadProbe memory(machine, 3 * kReadBlock);
  for (int style = 0; style < kReadStyles; ++style) {
    memory.read(style, 3 * kReadBlock, 2);
  }
}

}  // namespace

int main() {
  constexpr Index kL2Bytes = 256 << 10;  // small, so that small problems take several blocks
  std::map<int, std::shared_ptr<ThreadPool>> pools;
  const auto machine = [&](const std::string& isa, int threads) {
    if (!pools[threads]) pools[threads] = std::make_shared<ThreadPool>(threads, std::vector<int>());
    return Machine{kernels_for(isa), pools[threads], kL2Bytes};
  };
  for (const std::string& isa : instruction_sets()) {
    run_probes(machine(isa, 2));
    std::cout << isa << ' ';
  }
  std::cout << std::endl;
  std::string isa;
  for (bool guard_end = true; std::cin >> isa; guard_end = !guard_end) {
    const Machine chosen = machine(isa, field<int>());
    const std::string kind = word();
    if (kind == "facts") {
      serve_facts(chosen, isa);
    } else if (kind == "attention") {
      serve_attention(chosen, guard_end);
    } else {
      (kind == "pass" ? serve_pass : serve_product)(chosen, guard_end);
    }
  }
}
