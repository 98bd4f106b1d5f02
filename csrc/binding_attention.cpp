// The Python module's attention.
#include "attention.h"
#include "binding.h"

namespace tierbench {
namespace {

struct AttentionStep {
  Attention problem;
  std::shared_ptr<AttentionDriver> driver;

  // The inputs may be parts of one array, so each need only reach as far as its strides do.
  const Byte* memory_in(const py::array& array, const Strides& strides, Index heads, Index tokens,
                        Index depth, Index bytes, const char* role) const {
    const Index last = strides.at(problem.batch - 1, heads - 1, tokens - 1) + (depth - 1) * strides.depth;
    return memory_of(array, std::max<Index>(array.nbytes(), (last + 1) * bytes), role);
  }

  py::cpp_function bind(const py::array& query, const py::array& key, const py::array& value,
                        const OptionalArray& mask, py::array output, const StageArrays& stages) const {
    const Attention& p = problem;
    const Index bytes = value_bytes(p.precision);
    const Index outputs = p.batch * p.heads * p.queries * p.value_depth;
    memory_of(output, outputs * output_bytes(p.output), "output");
    const AttentionOperands operands{
        stages_in(stages, p.value_depth, outputs * residual_bytes(p.output)),
        memory_in(query, p.query, p.heads, p.queries, p.key_depth, bytes, "query"),
        memory_in(key, p.key, p.key_heads, p.keys, p.key_depth, bytes, "key"),
        memory_in(value, p.value, p.key_heads, p.keys, p.value_depth, bytes, "value"),
        reinterpret_cast<const float*>(mask ? memory_in(*mask, p.mask, p.heads, p.queries, p.keys, 4, "mask")
                                            : nullptr),
        static_cast<Byte*>(output.mutable_data())};
    const py::tuple owners = py::make_tuple(query, key, value, mask, output, stages);
    return py::cpp_function([driver = driver, operands, owners] { driver->run(operands); }, Unlocked());
  }
};

}  // namespace

void define_attention(py::module_& module) {
  py::class_<AttentionStep>(module, "Attention")
      .def(py::init(
          [](const Machine& machine, const std::string& precision, const std::vector<double>& fields) {
            const Attention problem = attention_from(precision, fields);
            return AttentionStep{problem, std::make_shared<AttentionDriver>(machine, problem)};
          }))
      .def_property_readonly("variant", [](const AttentionStep& step) { return step.driver->variant(); })
      .def_property_readonly("executed_macs",
                             [](const AttentionStep& step) { return step.driver->executed_macs(); })
      .def_property_readonly("scratch_bytes",
                             [](const AttentionStep& step) { return step.driver->scratch_bytes(); })
      .def("bind", &AttentionStep::bind);
}

}  // namespace tierbench
