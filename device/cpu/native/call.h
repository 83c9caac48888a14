// What Python hands to a kernel: named tensor views and named numbers.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>

namespace ringmill {

using Index = std::int64_t;

// A tensor's type is a position in the list in formats/list.h. Only those that kernels test for are named here.
enum class Type { kF32, kF16, kBf16, kI32, kBf16Pair, kI8 };

struct View {
  char* data = nullptr;
  Type type = Type::kF32;
  std::array<Index, 4> shape{};
  std::array<Index, 4> stride{};  // in bytes

  explicit operator bool() const { return data != nullptr; }

  template <class T = char>
  T* at(Index i = 0, Index j = 0, Index k = 0, Index l = 0) const {
    return reinterpret_cast<T*>(data + i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3]);
  }
  float* row(Index i) const { return at<float>(i); }
  std::int32_t& integer(Index i, Index j = 0) const { return *at<std::int32_t>(i, j); }
};

struct Call {
  std::string kind;
  std::map<std::string, View> tensors;
  std::map<std::string, double> numbers;

  View tensor(const std::string& name) const { return required(tensors, name); }
  View optional(const std::string& name) const { return tensors.contains(name) ? tensors.at(name) : View{}; }
  float real(const std::string& name) const { return static_cast<float>(required(numbers, name)); }
  float real(const std::string& name, float otherwise) const { return numbers.contains(name) ? real(name) : otherwise; }
  Index integer(const std::string& name) const { return static_cast<Index>(required(numbers, name)); }

 private:
  template <class T>
  T required(const std::map<std::string, T>& arguments, const std::string& name) const {
    const auto found = arguments.find(name);
    if (found == arguments.end()) throw std::invalid_argument(kind + " needs the argument " + name);
    return found->second;
  }
};

}  // namespace ringmill
