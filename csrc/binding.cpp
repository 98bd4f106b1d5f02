// The Python module: the machine, its probes and the products.
#include "binding.h"

#include "cpu_features.h"
#include "driver.h"
#include "isa.h"
#include "probes.h"
#include "processor_probes.h"
#include "self_check.h"

namespace tierbench {
namespace {

struct Step {
  Problem problem;
  std::shared_ptr<Driver> driver;

  const Byte* weights_in(const py::array& weights) const {
    const Index matrices = problem.weights_per_image ? problem.images : 1;
    const Index values = matrices * problem.taps() * problem.group_channels() * problem.filters;
    return memory_of(weights, values * problem.value_bytes(), "weights");
  }

  std::shared_ptr<PackedWeights> pack(const py::array& weights) const {
    const Byte* source = weights_in(weights);
    py::gil_scoped_release unlocked;
    auto packed = std::make_shared<PackedWeights>();
    driver->pack(source, *packed);
    return packed;
  }

  // A call of no arguments. Weights that come as an array are packed anew each time.
  py::cpp_function bind(const py::object& weights, const py::array& input, py::array output,
                        const StageArrays& stages, const OptionalArray& thresholds,
                        const OptionalArray& weight_zeros) const {
    const Index inputs = problem.images * problem.y.size * problem.x.size * problem.channels;
    const Index outputs = problem.pixels() * problem.filters;
    memory_of(output, problem.output_bytes(outputs), "output");
    const Operands operands{
        stages_in(stages, problem.filters, problem.residual_bytes(outputs)),
        memory_of(input, problem.input_bytes(inputs), "input"), static_cast<Byte*>(output.mutable_data()),
        memory_of<std::int32_t>(thresholds, 4 * problem.levels() * problem.filters, "thresholds"),
        memory_of<float>(weight_zeros, 4 * problem.filters, "weight_zeros")};
    if (weight_zeros && !(problem.quantizes_input && problem.pointwise() && problem.groups == 1))
      throw py::value_error("only a GEMM that quantizes its input takes weights with zero points");
    if (problem.packed_output && !thresholds) throw py::value_error("a packed output needs thresholds");
    const bool constant = py::isinstance<PackedWeights>(weights);
    const Byte* unpacked = constant ? nullptr : weights_in(py::reinterpret_borrow<py::array>(weights));
    const auto packed =
        constant ? weights.cast<std::shared_ptr<PackedWeights>>() : std::make_shared<PackedWeights>();
    if (constant && packed->layout != driver->layout())
      throw py::value_error("weights were packed for another step");

    const py::tuple owners = py::make_tuple(weights, input, output, stages, thresholds, weight_zeros);
    return py::cpp_function(
        [driver = driver, operands, unpacked, packed, owners] {
          if (unpacked) driver->pack(unpacked, *packed);
          driver->run(*packed, operands);
        },
        Unlocked());
  }
};

// Each thread's buffer, as an array that keeps the probe alive.
std::vector<py::array> buffers_of(const py::object& probe) {
  std::vector<py::array> arrays;
  for (const Buffer& buffer : probe.cast<const ReadProbe&>().buffers()) {
    arrays.push_back(py::array_t<Byte>(buffer.size(), buffer.data(), probe));
  }
  return arrays;
}

const Byte* working_set_in(const py::array& array, Index bytes) {
  const Byte* memory = memory_of(array, bytes, "a working set");
  if (bytes == 0 || bytes % kReadBlock || reinterpret_cast<std::uintptr_t>(memory) % kCacheLine) {
    throw py::value_error("a working set must be whole pages, aligned to a cache line");
  }
  return memory;
}

double time_reads_of(const Machine& machine, const std::vector<py::array>& arrays, int style, Index repeats) {
  const Index bytes = arrays.at(0).nbytes();
  std::vector<const Byte*> buffers;
  for (const py::array& array : arrays) {
    buffers.push_back(working_set_in(array, bytes));
  }
  py::gil_scoped_release unlocked;
  return time_reads(machine, buffers, bytes, style % kReadStyles, repeats);
}

double time_dependent_load_in(py::array array) {
  const Index bytes = array.nbytes();
  working_set_in(array, bytes);
  auto* memory = static_cast<Byte*>(array.mutable_data());
  py::gil_scoped_release unlocked;
  return time_dependent_load(memory, bytes);
}

std::pair<double, double> clock_under(const Machine& machine, const std::optional<std::string>& precision) {
  const ClockReading reading =
      measure_clock(machine, precision ? std::optional(precision_named(*precision)) : std::nullopt);
  return {reading.hertz, reading.macs_per_cycle};
}

}  // namespace
}  // namespace tierbench

PYBIND11_MODULE(_native, module) {
  using namespace tierbench;
  module.attr("compiler") = TIERBENCH_COMPILER;
  module.def("cpu_features", cpu_features);
  module.def("instruction_sets", instruction_sets);
  module.def("only_emulated", [](const std::string& isa, const std::string& precision) {
    return only_emulated(isa, precision_named(precision));
  });
  module.def("agrees_with_portable", [](const std::string& isa, const std::string& precision) {
    return agrees_with_portable(kernels_for(isa), precision_named(precision));
  });

  py::class_<Machine>(module, "Machine")
      .def(py::init([](const std::string& isa, int threads, std::vector<int> cpus, Index l2_bytes) {
        return Machine{kernels_for(isa), std::make_shared<ThreadPool>(threads, std::move(cpus)), l2_bytes};
      }))
      .def("variant",
           [](const Machine& machine, const std::string& precision) {
             return machine.kernels.product[precision_named(precision)].name;
           })
      .def(
          "compute",
          [](const Machine& machine, const std::string& precision, Index repeats) {
            return run_compute_probe(machine, machine.kernels.product[precision_named(precision)].peak,
                                     repeats);
          },
          Unlocked())
      .def("second_variant",
           [](const Machine& machine, const std::string& precision) {
             return machine.kernels.second_probe[precision_named(precision)].name;
           })
      .def(
          "second_compute",
          [](const Machine& machine, const std::string& precision, Index repeats) {
            const SecondProbe& probe = machine.kernels.second_probe[precision_named(precision)];
            if (!probe.name) throw py::value_error(precision + " has no second probe");
            return run_compute_probe(machine, probe.peak, repeats);
          },
          Unlocked());

  py::class_<ReadProbe>(module, "ReadProbe")
      .def(py::init<const Machine&, Index>())
      .def("read", &ReadProbe::read, Unlocked())
      .def("buffers", buffers_of);
  module.def("time_reads", time_reads_of);
  module.def("time_dependent_load", time_dependent_load_in);
  module.def("measure_clock", clock_under, Unlocked());

  py::class_<PackedWeights, std::shared_ptr<PackedWeights>>(module, "PackedWeights");

  py::class_<Step>(module, "Step")
      .def(py::init([](const Machine& machine, const std::string& precision, Index images,
                       std::array<Index, 6> y, std::array<Index, 6> x, Index channels, Index filters,
                       Index groups, int pad_value, bool weights_per_image, int output, float low, float high,
                       int activation, bool quantizes_input, bool packed_input, bool packed_output) {
        const Problem problem{precision_named(precision),
                              images,
                              axis_from(y),
                              axis_from(x),
                              channels,
                              filters,
                              groups,
                              pad_value,
                              weights_per_image,
                              Output(output),
                              low,
                              high,
                              Activation(activation),
                              quantizes_input,
                              packed_input,
                              packed_output};
        return Step{problem, make_driver(machine, problem)};
      }))
      .def_property_readonly("variant", [](const Step& step) { return step.driver->variant(); })
      .def_property_readonly("layout", [](const Step& step) { return step.driver->layout(); })
      .def_property_readonly("executed_macs", [](const Step& step) { return step.driver->executed_macs(); })
      .def_property_readonly("packed_bytes", [](const Step& step) { return step.driver->packed_bytes(); })
      .def("pack", &Step::pack)
      .def("bind", &Step::bind);

  define_passes(module);
  define_attention(module);
}
