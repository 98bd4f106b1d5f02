// What the parts of the Python module share. They check that every array is as large as its problem says,
// and release the GIL.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>

#include "problem.h"

namespace tierbench {

namespace py = pybind11;

using OptionalArray = std::optional<py::array>;
using Unlocked = py::call_guard<py::gil_scoped_release>;

template <class T = Byte>
const T* memory_of(const OptionalArray& array, Index bytes, const char* role) {
  if (!array) return nullptr;
  if (!(array->flags() & py::array::c_style) || array->nbytes() != bytes) {
    throw py::value_error(std::string(role) + " must be contiguous and of " + std::to_string(bytes) +
                          " bytes");
  }
  return static_cast<const T*>(array->data());
}

// An epilogue's arrays, in the order of Stages.
using StageArrays = std::array<OptionalArray, 7>;

inline Stages stages_in(const StageArrays& arrays, Index columns, Index residual_bytes) {
  return {memory_of<float>(arrays[0], 4 * columns, "scale"),
          memory_of<float>(arrays[1], 4 * columns, "bias"),
          memory_of(arrays[2], residual_bytes, "residual"),
          memory_of<double>(arrays[3], 16 * columns, "exact"),
          memory_of<float>(arrays[4], 4 * kCoefficients, "coefficients"),
          memory_of<float>(arrays[5], 4 * columns, "slopes"),
          memory_of(arrays[6], kTableBytes, "table")};
}

inline Axis axis_from(const std::array<Index, 6>& a) { return {a[0], a[1], a[2], a[3], a[4], a[5]}; }

void define_passes(py::module_& module);
void define_attention(py::module_& module);

}  // namespace tierbench
