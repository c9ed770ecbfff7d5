// Shared libraries and files, on Linux and Windows. Every path is UTF-8.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

namespace hrx {

// It stays open for the life of the process.
class Library {
 public:
  // Opens the first of `names` that loads. `advice` tells the user what to do if none can be opened, or if
  // the library is too old to have a symbol.
  Library(const std::vector<std::string>& names, const std::string& advice);

  void* address(const std::string& symbol) const;

  // Converts to the type of the function pointer that it initialises.
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };
  Symbol operator[](const char* symbol) const { return {address(symbol)}; }

 private:
  std::string advice_;
  void* handle_;
};

// The path of each library in this process.
std::vector<std::string> loaded_libraries();

// The file's contents, kept for the life of the process. The GPU runtimes are given these and not the path,
// which on Windows they would take to be in the system's code page.
const void* read_image(const std::string& path);

}  // namespace hrx
