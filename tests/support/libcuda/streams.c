// Streams, events, and the rules of graph capture. There is one capture at a time, and its graph is empty.
#include <time.h>

#include "stand_in.h"

struct CUstream_st {
  int gpu;
};

struct CUevent_st {
  int gpu;
  double milliseconds;
};

static struct {
  CUstream stream;
  CUstreamCaptureMode mode;
  bool spoiled;
} capture;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// The default streams belong to whichever context is current.
CUresult check_stream(CUstream stream) {
  return stream <= CU_STREAM_PER_THREAD || stream->gpu == current_gpu() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

bool is_capturing(CUstream stream) { return stream && stream == capture.stream; }

static CUresult spoil_capture(void) {
  capture.spoiled = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult check_capture_allows_unsafe_call(void) {
  bool relaxed = capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED;
  return capture.stream && !relaxed ? spoil_capture() : CUDA_SUCCESS;
}

FUNCTION(cuThreadExchangeStreamCaptureMode, 10010, CUstreamCaptureMode* mode) {
  ENTER_RELEASE(CONTEXT);
  // Going back to a stricter mode counts as a release.
  if (outcome && *mode == CU_STREAM_CAPTURE_MODE_RELAXED) return outcome;
  CUstreamCaptureMode previous = thread_mode;
  thread_mode = *mode;
  *mode = previous;
  return outcome;
}

FUNCTION(cuStreamCreate, 2000, CUstream* stream, unsigned flags) {
  ENTER(CONTEXT);
  *stream = create(STREAMS, sizeof **stream);
  (*stream)->gpu = current_gpu();
  return CUDA_SUCCESS;
}

FUNCTION(cuStreamDestroy, 4000, CUstream stream) {
  ENTER_RELEASE(INITIALIZED);
  destroy(STREAMS, stream);
  return outcome;
}

FUNCTION(cuStreamSynchronize, 2000, CUstream stream) {
  ENTER(UNSAFE);
  return is_capturing(stream) ? spoil_capture() : check_stream(stream);
}

FUNCTION(cuEventCreate, 2000, CUevent* event, unsigned flags) {
  ENTER(CONTEXT);
  *event = create(EVENTS, sizeof **event);
  (*event)->gpu = current_gpu();
  return CUDA_SUCCESS;
}

FUNCTION(cuEventDestroy, 4000, CUevent event) {
  ENTER_RELEASE(INITIALIZED);
  destroy(EVENTS, event);
  return outcome;
}

FUNCTION(cuEventRecord, 2000, CUevent event, CUstream stream) {
  ENTER(CONTEXT);
  REQUIRE(event->gpu == current_gpu(), CUDA_ERROR_INVALID_HANDLE);
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
  return check_stream(stream);
}

FUNCTION(cuEventQuery, 2000, CUevent event) {
  ENTER(UNSAFE);
  return CUDA_SUCCESS;
}

FUNCTION(cuEventSynchronize, 2000, CUevent event) {
  ENTER(UNSAFE);
  return CUDA_SUCCESS;
}

FUNCTION(cuEventElapsedTime, 2000, float* milliseconds, CUevent start, CUevent end) {
  ENTER(INITIALIZED);
  *milliseconds = end->milliseconds - start->milliseconds;
  return CUDA_SUCCESS;
}

FUNCTION(cuStreamWaitEvent, 3020, CUstream stream, CUevent event, unsigned flags) {
  ENTER(CONTEXT);
  return check_stream(stream);
}

FUNCTION(cuStreamBeginCapture, 10010, CUstream stream, CUstreamCaptureMode mode) {
  ENTER(CONTEXT);
  REQUIRE(stream && stream != CU_STREAM_LEGACY && !capture.stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  capture.stream = stream;
  capture.mode = mode;
  capture.spoiled = false;
  return CUDA_SUCCESS;
}

FUNCTION(cuStreamIsCapturing, 10000, CUstream stream, CUstreamCaptureStatus* status) {
  ENTER(CONTEXT);
  *status = is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

FUNCTION(cuStreamEndCapture, 10000, CUstream stream, CUgraph* graph) {
  ENTER_RELEASE(CONTEXT);
  REQUIRE(is_capturing(stream), CUDA_ERROR_ILLEGAL_STATE);
  capture.stream = NULL;
  *graph = outcome || capture.spoiled ? NULL : create(GRAPHS, 1);
  return capture.spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : outcome;
}

FUNCTION(cuGraphInstantiateWithFlags, 11040, CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  ENTER(CONTEXT);
  REQUIRE(graph, CUDA_ERROR_INVALID_VALUE);
  *executable = create(GRAPHS, 1);
  return CUDA_SUCCESS;
}

FUNCTION(cuGraphLaunch, 10000, CUgraphExec executable, CUstream stream) {
  ENTER(CONTEXT);
  return check_stream(stream);
}

FUNCTION(cuGraphExecDestroy, 10000, CUgraphExec executable) {
  ENTER_RELEASE(INITIALIZED);
  destroy(GRAPHS, executable);
  return outcome;
}

FUNCTION(cuGraphDestroy, 10000, CUgraph graph) {
  ENTER_RELEASE(INITIALIZED);
  destroy(GRAPHS, graph);
  return outcome;
}

EXPORT int stand_in_capture_mode(void) { return thread_mode; }
