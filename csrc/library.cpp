#include "library.h"

#include <filesystem>
#include <fstream>
#include <memory>

#ifdef _WIN32
#include <windows.h>
// After windows.h, which it needs.
#include <psapi.h>
#else
#include <dlfcn.h>
#include <link.h>
#endif

namespace hrx {
namespace {

std::filesystem::path from_utf8(const std::string& text) { return std::u8string(text.begin(), text.end()); }

#ifdef _WIN32

std::string to_utf8(std::wstring_view text) {
  const std::u8string bytes = std::filesystem::path(text).u8string();
  return {bytes.begin(), bytes.end()};
}

// Searches as Python does, so never in the working folder, where a stranger's file may lie. A library that is
// named by its path finds its own dependencies beside it.
void* open_library(const std::string& name) {
  const std::filesystem::path path = from_utf8(name);
  const DWORD beside = path.is_absolute() ? LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR : 0;
  return LoadLibraryExW(path.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside);
}

void* find_symbol(void* library, const std::string& symbol) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), symbol.c_str()));
}

std::string last_failure(const std::string& subject) {
  const DWORD code = GetLastError();
  constexpr DWORD kOneLine =
      FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
  wchar_t buffer[512];
  const std::wstring_view text(buffer, FormatMessageW(kOneLine, nullptr, code, 0, buffer, 512, nullptr));
  return subject + ": " + to_utf8(text.substr(0, text.find_last_not_of(L". \r\n") + 1)) + " (" +
         std::to_string(code) + ")";
}

#else

void* open_library(const std::string& name) { return dlopen(name.c_str(), RTLD_NOW); }
void* find_symbol(void* library, const std::string& symbol) { return dlsym(library, symbol.c_str()); }
std::string last_failure(const std::string&) { return dlerror(); }  // which names the subject itself

#endif

}  // namespace

Library::Library(const std::vector<std::string>& names, const std::string& advice) : advice_(advice) {
  std::string reasons;
  for (const std::string& name : names) {
    if ((handle_ = open_library(name))) return;
    reasons += last_failure(name) + ". ";
  }
  throw std::runtime_error(reasons + advice_);
}

void* Library::address(const std::string& symbol) const {
  void* found = find_symbol(handle_, symbol);
  if (!found) throw std::runtime_error(last_failure(symbol) + ". " + advice_);
  return found;
}

std::vector<std::string> loaded_libraries() {
  std::vector<std::string> paths;
#ifdef _WIN32
  std::vector<HMODULE> modules;
  DWORD bytes = 0;
  do {  // another thread may load one between two calls
    modules.resize(bytes / sizeof(HMODULE));
    EnumProcessModules(GetCurrentProcess(), modules.data(), bytes, &bytes);
  } while (bytes > modules.size() * sizeof(HMODULE));
  modules.resize(bytes / sizeof(HMODULE));
  std::wstring path(UNICODE_STRING_MAX_CHARS, 0);
  for (HMODULE module : modules) {
    paths.push_back(to_utf8({path.data(), GetModuleFileNameW(module, path.data(), path.size())}));
  }
#else
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* paths) {
        static_cast<std::vector<std::string>*>(paths)->emplace_back(library->dlpi_name);
        return 0;
      },
      &paths);
#endif
  return paths;
}

const void* read_image(const std::string& path) {
  std::ifstream file(from_utf8(path), std::ios::binary | std::ios::ate);
  const std::streamsize bytes = std::max<std::streamsize>(file.tellg(), 0);
  auto image = std::make_unique<char[]>(bytes);
  if (!bytes || !file.seekg(0).read(image.get(), bytes)) {
    throw std::runtime_error(path + " is empty or cannot be read. Reinstall hrx_runtime.");
  }
  return image.release();
}

}  // namespace hrx
