// CMake runs this to learn which kernel sets the machine that builds can run. It prints them as a CMake list.
#include <cstdio>

#include "processor.h"

int main() {
  const char* separator = "";
  for (const std::string& name : ringmill::runnable_sets()) {
    std::printf("%s%s", separator, name.c_str());
    separator = ";";
  }
}
