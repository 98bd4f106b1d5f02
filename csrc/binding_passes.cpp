// The Python module's passes.
#include "binding.h"
#include "pass.h"

namespace tierbench {
namespace {

// The caller has checked the arrays' sizes, which only it can work out from a pass's strides.
py::cpp_function bind_pass(const Machine& machine, const Pass& pass, const std::vector<py::array>& inputs,
                           py::array output, const StageArrays& stages) {
  PassOperands operands{stages_in(stages, pass.shape.back(), residual_bytes(pass.output) * output.size()),
                        {},
                        static_cast<Byte*>(output.mutable_data())};
  memory_of(output, output.nbytes(), "output");
  for (const py::array& input : inputs) {
    operands.inputs.push_back(memory_of(input, input.nbytes(), "input"));
  }
  const py::tuple owners = py::make_tuple(inputs, output, stages);
  return py::cpp_function([machine, pass, operands, owners] { run_pass(machine, pass, operands); },
                          Unlocked());
}

}  // namespace

void define_passes(py::module_& module) {
  using SourceFields = std::tuple<int, std::vector<Index>, int, double>;
  py::class_<Pass>(module, "Pass")
      .def(py::init([](int operation, std::vector<Index> shape, const std::vector<SourceFields>& fields,
                       std::array<Index, 6> y, std::array<Index, 6> x, bool counts_padding, Index size,
                       float alpha, float beta, float offset, int output, float low, float high,
                       int activation, std::vector<Index> details) {
        std::vector<Source> sources;
        for (const auto& [storage, strides, zero, step] : fields) {
          sources.push_back({Storage(storage), strides, zero, step});
        }
        return Pass{Operation(operation),
                    shape,
                    sources,
                    axis_from(y),
                    axis_from(x),
                    counts_padding,
                    {size, alpha, beta, offset},
                    Output(output),
                    low,
                    high,
                    Activation(activation),
                    details};
      }));
  module.def("bind_pass", bind_pass);
}

}  // namespace tierbench
