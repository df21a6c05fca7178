// Devices, their primary contexts, and each thread's context stack.
#include <unistd.h>

#include "stand_in.h"

struct CUctx_st {
  int gpu;
};

static pid_t initialized_in;
static int count;
static int capabilities[MAX_GPUS];
static struct CUctx_st contexts[MAX_GPUS];
static _Thread_local CUcontext stack[32];
static _Thread_local int depth;

int gpu_count(void) { return count; }
int current_gpu(void) { return depth ? stack[depth - 1]->gpu : -1; }
int sm_count(void) { return setting("STAND_IN_SM_COUNT", 132); }

CUresult check_needs(Needs needs) {
  REQUIRE(needs < INITIALIZED || initialized_in, CUDA_ERROR_NOT_INITIALIZED);
  REQUIRE(needs < CONTEXT || depth, CUDA_ERROR_INVALID_CONTEXT);
  return needs == UNSAFE ? check_capture_allows_unsafe_call() : CUDA_SUCCESS;
}

FUNCTION(cuInit, 2000, unsigned flags) {
  ENTER(NOTHING);
  if (initialized_in) return initialized_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
  char* list = getenv("STAND_IN_GPUS") ?: "90";
  while (count < MAX_GPUS && (capabilities[count] = strtol(list, &list, 10))) {
    contexts[count].gpu = count;
    count++;
  }
  REQUIRE(count, CUDA_ERROR_NO_DEVICE);
  initialized_in = getpid();
  return CUDA_SUCCESS;
}

FUNCTION(cuDeviceGetCount, 2000, int* result) {
  ENTER(INITIALIZED);
  *result = count;
  return CUDA_SUCCESS;
}

FUNCTION(cuDeviceGet, 2000, CUdevice* device, int ordinal) {
  ENTER(INITIALIZED);
  REQUIRE(0 <= ordinal && ordinal < count, CUDA_ERROR_INVALID_DEVICE);
  *device = ordinal;
  return CUDA_SUCCESS;
}

FUNCTION(cuDeviceGetName, 2000, char* name, int capacity, CUdevice device) {
  ENTER(INITIALIZED);
  snprintf(name, capacity, "Stand-in sm_%d", capabilities[device]);
  return CUDA_SUCCESS;
}

FUNCTION(cuDeviceGetAttribute, 2000, int* value, CUdevice_attribute attribute, CUdevice device) {
  ENTER(INITIALIZED);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capabilities[device] / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capabilities[device] % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = sm_count(); break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = SHARED_BYTES_PER_BLOCK; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = 2619000; break;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 5120; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

FUNCTION(cuDevicePrimaryCtxRetain, 7000, CUcontext* context, CUdevice device) {
  ENTER(INITIALIZED);
  live[CONTEXT_RETAINS]++;
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

FUNCTION(cuCtxGetCurrent, 4000, CUcontext* context) {
  ENTER(INITIALIZED);
  *context = depth ? stack[depth - 1] : NULL;
  return CUDA_SUCCESS;
}

FUNCTION(cuCtxGetDevice, 2000, CUdevice* device) {
  ENTER(CONTEXT);
  *device = current_gpu();
  return CUDA_SUCCESS;
}

FUNCTION(cuCtxPushCurrent, 4000, CUcontext context) {
  ENTER(INITIALIZED);
  REQUIRE(context && depth < 32, CUDA_ERROR_INVALID_VALUE);
  stack[depth++] = context;
  return CUDA_SUCCESS;
}

FUNCTION(cuCtxPopCurrent, 4000, CUcontext* context) {
  ENTER_RELEASE(CONTEXT);
  if (depth) *context = stack[--depth];
  return outcome;
}

EXPORT int stand_in_context_depth(void) { return depth; }
EXPORT int stand_in_current_gpu(void) { return current_gpu(); }
