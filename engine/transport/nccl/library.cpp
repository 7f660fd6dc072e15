#include "transport/nccl/library.h"

#include <brigade/error.h>
#include <dlfcn.h>

#include "core/text.h"

namespace brigade::nccl {
namespace {

// First the NCCL that the program has already, then the loader's choice, and then the one that the
// build found. It is never closed, because its threads may outlive any communicator.
void* open_library() {
  if (dlsym(RTLD_DEFAULT, "ncclGetVersion") != nullptr) return RTLD_DEFAULT;
  for (const char* name : {"libnccl.so.2", BRIGADE_NCCL_LIBRARY}) {
    if (void* handle = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return handle;
  }
  throw Error(cat("cannot load NCCL: ", dlerror(),
                  ". Install libnccl2, or put the folder of libnccl.so.2 in LD_LIBRARY_PATH."));
}

std::string describe_version(int code) {
  const int major = code < 10000 ? 1000 : 10000;  // the code grew a digit in 2.9
  return cat(code / major, ".", code % major / 100, ".", code % 100);
}

template <class Function>
void find(void* handle, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(handle, name));
  if (function == nullptr) throw Error(cat("the NCCL library has no ", name, ". Reinstall it."));
}

}  // namespace

Library Library::load() {
  void* handle = open_library();
  decltype(&ncclGetVersion) get_version = nullptr;
  find(handle, "ncclGetVersion", get_version);
  int code = 0;
  get_version(&code);
  if (code < oldest_version) {
    Dl_info file{};
    dladdr(reinterpret_cast<void*>(get_version), &file);
    throw Error(cat("NCCL ", describe_version(code), " (", file.dli_fname, ") is too old: brigade ",
                    "needs ", describe_version(oldest_version), " or later. Update it; PyTorch ",
                    "brings one from version 2.11 on."));
  }

  Library library{};
  library.version = describe_version(code);
  find(handle, "ncclGetErrorString", library.get_error_string);
  find(handle, "ncclGetLastError", library.get_last_error);
  find(handle, "ncclGetUniqueId", library.get_unique_id);
  find(handle, "ncclCommInitRankConfig", library.init_rank_config);
  find(handle, "ncclCommGetAsyncError", library.get_async_error);
  find(handle, "ncclCommDestroy", library.destroy);
  find(handle, "ncclCommAbort", library.abort);
  find(handle, "ncclAllReduce", library.all_reduce);
  find(handle, "ncclAlltoAll", library.all_to_all);
  find(handle, "ncclAllGather", library.all_gather);
  find(handle, "ncclBroadcast", library.broadcast);
  return library;
}

}  // namespace brigade::nccl
