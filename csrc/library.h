// A shared library that stays open for the life of the process.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace hrx {

class Library {
 public:
  // Opens the first of `names` that loads. `advice` tells the user what to do if none can be opened, or if
  // the library is too old to have a symbol.
  Library(const std::vector<std::string>& names, const std::string& advice) : advice_(advice) {
    std::string reasons;
    for (const std::string& name : names) {
      if ((handle_ = dlopen(name.c_str(), RTLD_NOW))) return;
      reasons += dlerror() + std::string(". ");
    }
    throw std::runtime_error(reasons + advice_);
  }

  void* address(const std::string& symbol) const {
    void* found = dlsym(handle_, symbol.c_str());
    if (!found) throw std::runtime_error(dlerror() + (". " + advice_));
    return found;
  }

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

}  // namespace hrx
