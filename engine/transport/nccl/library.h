// NCCL, found at run time: a process must hold only one, and with PyTorch that is torch's.
#pragma once

#include <brigade/buffer.h>
#include <nccl.h>

#include <array>
#include <string>

namespace brigade::nccl {

constexpr int oldest_version = NCCL_VERSION(2, 28, 0);  // the first with ncclAlltoAll

constexpr ncclDataType_t type_of(Buffer::Type type) {
  constexpr std::array types{ncclFloat32, ncclFloat64, ncclFloat16, ncclBfloat16, ncclInt32,
                             ncclInt64,   ncclUint32,  ncclUint64,  ncclUint8};
  return types.at(static_cast<std::size_t>(type));
}
constexpr ncclDataType_t type_of(DType type) { return type_of(static_cast<Buffer::Type>(type)); }

struct Library {
  // Throws an Error if there is no NCCL, or only an old one. It needs no GPU.
  static Library load();

  std::string version;  // "2.28.9"
  decltype(&ncclGetErrorString) get_error_string;
  decltype(&ncclGetLastError) get_last_error;
  decltype(&ncclGetUniqueId) get_unique_id;
  decltype(&ncclCommInitRankConfig) init_rank_config;
  decltype(&ncclCommGetAsyncError) get_async_error;
  decltype(&ncclCommDestroy) destroy;
  decltype(&ncclCommAbort) abort;
  decltype(&ncclAllReduce) all_reduce;
  decltype(&ncclAlltoAll) all_to_all;
  decltype(&ncclAllGather) all_gather;
  decltype(&ncclBroadcast) broadcast;
};

}  // namespace brigade::nccl
