// Runs every test whose name contains the argument, on the kernels that BUDWOOD_ISA chooses.
#include <exception>
#include <iostream>
#include <string_view>

#include "harness.h"
#include "runtime/thread_pool.h"

int main(int argc, char** argv) {
  budwood::set_num_threads(3);
  int passed = 0;
  int failed = 0;
  for (const auto& [name, test] : budwood::testing::all_tests) {
    if (argc > 1 && std::string_view(name).find(argv[1]) == std::string_view::npos) continue;
    try {
      test();
      ++passed;
    } catch (const std::exception& error) {
      std::cout << "FAILED " << name << ": " << error.what() << '\n';
      ++failed;
    }
  }
  std::cout << budwood::kernels().name << ": " << passed << " passed, " << failed << " failed\n";
  return failed == 0 && passed > 0 ? 0 : 1;
}
