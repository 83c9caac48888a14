// Runs native kernels in a process of its own, on memory shared with the tests. __init__.py is the other end.
//
//   runner MEMORY_FD THREADS
//
// It prints its kernel sets, then answers each line of stdin with a line that starts with "ok" or "error":
//   bind SET CALLS...  ->  ok PROGRAM
//   run PROGRAM        ->  ok START END ...
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>

#include "pool.h"

#ifdef RINGMILL_EMULATE_X86  // stands in for sets.cpp, which would ask the processor
namespace ringmill {
namespace avx512 {
std::unique_ptr<Kernel> make(const Call&);
}
namespace avx512f {
std::unique_ptr<Kernel> make(const Call&);
}
std::vector<std::pair<std::string, MakeKernel>> kernel_sets() {
  return {{"avx512", avx512::make}, {"avx512f", avx512f::make}};
}
}  // namespace ringmill
#endif

namespace {

using namespace ringmill;

template <class T = Index>
T next() {
  T value{};
  std::cin >> value;
  return value;
}

Call read_call(char* memory) {
  Call call{next<std::string>(), {}, {}};
  for (Index tensors = next(); tensors > 0; --tensors) {
    View& view = call.tensors[next<std::string>()];
    view.data = memory + next();
    view.type = static_cast<Type>(next());
    for (Index& size : view.shape) size = next();
    for (Index& stride : view.stride) stride = next();
  }
  for (Index numbers = next(); numbers > 0; --numbers) {
    double& number = call.numbers[next<std::string>()];
    number = std::stod(next<std::string>());
  }
  return call;
}

Program read_program(char* memory) {
  const auto sets = kernel_sets();
  const MakeKernel make = std::map(sets.begin(), sets.end()).at(next<std::string>());
  std::vector<Call> calls(next());
  for (Call& call : calls) call = read_call(memory);  // the whole line, before anything can throw
  Program program;
  for (const Call& call : calls) program.push_back(make(call));
  return program;
}

}  // namespace

int main(int, char** argv) {
  const int file = std::stoi(argv[1]);
  void* memory = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) return std::perror("mmap"), 1;
  Pool pool(std::stoi(argv[2]));
  std::vector<Program> programs;

  std::ios::sync_with_stdio(false);
  std::cout << "ok";
  for (const auto& [name, make] : kernel_sets()) std::cout << ' ' << name;
  std::cout << std::endl;
  for (std::string command; std::cin >> command; std::cout << std::endl) {
    try {
      if (command == "bind") {
        programs.push_back(read_program(static_cast<char*>(memory)));
        std::cout << "ok " << programs.size() - 1;
      } else {
        const Program& program = programs.at(next());
        std::vector<Span> spans(program.size());
        pool.run(program, spans.data());
        std::cout << "ok";
        for (const Span& span : spans) std::cout << ' ' << span.start << ' ' << span.end;
      }
    } catch (const std::invalid_argument& error) {
      std::cout << "error " << error.what();
    }
  }
}
