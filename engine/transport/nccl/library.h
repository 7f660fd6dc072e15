// NCCL, found at run time: a process must hold only one, and with PyTorch that is torch's.
#pragma once

#include <nccl.h>

#include <map>
#include <string>

#include "kernels/cpu/reduce.h"

namespace brigade::nccl {

constexpr int oldest_version = NCCL_VERSION(2, 28, 0);  // the first with ncclAlltoAll

inline ncclDataType_t type_of(Buffer::Type type) {
  using enum Buffer::Type;
  static const auto& types = *new std::map<Buffer::Type, ncclDataType_t>{
      {fp32, ncclFloat32}, {fp64, ncclFloat64}, {fp16, ncclFloat16},  {bf16, ncclBfloat16},
      {int32, ncclInt32},  {int64, ncclInt64},  {uint32, ncclUint32}, {uint64, ncclUint64}};
  return types.at(type);
}

// There is no ncclAvg here, which rounds 1/N to the data's type and rules out NVLink's switch.
inline ncclRedOp_t operator_of(Operator op) {
  static const auto& operators = *new std::map<Operator, ncclRedOp_t>{
      {Operator::sum, ncclSum}, {Operator::min, ncclMin}, {Operator::max, ncclMax}};
  return operators.at(op);
}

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
