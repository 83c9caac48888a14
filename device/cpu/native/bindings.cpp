// The Python face of the native code. _kernels.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "pool.h"

namespace nb = nanobind;
using namespace ringmill;

namespace {

using RawView = std::tuple<std::uintptr_t, int, std::array<Index, 4>, std::array<Index, 4>>;
using RawCall = std::tuple<std::string, std::map<std::string, RawView>, std::map<std::string, double>>;

struct BoundProgram {
  BoundProgram(const BoundProgram&) = delete;
  BoundProgram(const std::string& set, const std::vector<RawCall>& calls) {
    const auto sets = kernel_sets();
    const auto found = std::find_if(sets.begin(), sets.end(), [&](const auto& entry) { return entry.first == set; });
    if (found == sets.end()) throw std::invalid_argument("this processor cannot run the kernel set " + set);
    for (const auto& [kind, tensors, numbers] : calls) {
      Call call{kind, {}, numbers};
      for (const auto& [name, raw] : tensors) {
        const auto& [address, type, shape, stride] = raw;
        call.tensors[name] = {reinterpret_cast<char*>(address), static_cast<Type>(type), shape, stride};
      }
      kernels.push_back(found->second(call));
    }
  }

  Program kernels;
};

}  // namespace

NB_MODULE(_kernels, module) {
  nb::set_leak_warnings(false);  // a device that is still open at exit is no fault

  module.def("kernel_sets", [] {
    std::vector<std::string> names;
    for (const auto& [name, make] : kernel_sets()) names.push_back(name);
    return names;
  });

  nb::class_<BoundProgram>(module, "Program").def(nb::init<const std::string&, const std::vector<RawCall>&>());

  using Spans = nb::ndarray<std::int64_t, nb::shape<-1, 2>, nb::c_contig, nb::device::cpu>;
  using Shifts = nb::ndarray<std::int64_t, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;
  nb::class_<Pool>(module, "Pool")
      .def(nb::init<int>())
      .def(
          "run",
          [](Pool& pool, const BoundProgram& program, const Spans& spans, const Shifts& shifts) {
            if (spans.shape(0) != program.kernels.size()) throw std::invalid_argument("spans needs a row per kernel");
            if (shifts.size() && shifts.size() != 3 * program.kernels.size() * pool.workers()) {
              throw std::invalid_argument("shifts needs an entry per kernel and worker, or none");
            }
            const nb::gil_scoped_release unlocked;
            pool.run(program.kernels, reinterpret_cast<Span*>(spans.data()),
                     shifts.size() ? reinterpret_cast<Shift*>(shifts.data()) : nullptr);
          },
          nb::arg("program"), nb::arg("spans").noconvert(), nb::arg("shifts").noconvert());
}
