// The state behind the stand-in for the CUDA driver: contexts, streams, events and memory.
//
// Streams run copies and host functions later than the call, in CUDA's order, on threads. Kernels
// take their place in that order, but execute nothing. One mutex guards all of the state.
//
// Order is kept with vector clocks. A stream's clock says how many operations of each stream must
// finish before its next one starts. An event is a copy of a clock, and a wait merges it.
#pragma once

#include <cuda.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

using Clock = std::map<CUstream, long>;
using Action = std::function<void()>;

// Handles are never freed, so that the use of a destroyed one is noticed.
struct Handle {
  CUcontext context = nullptr;
  bool destroyed = false;
};

struct CUctx_st {
  int device = 0;
  bool active = false;
  CUresult fault = CUDA_SUCCESS;  // sticky: all further work in the context returns it
  CUstream legacy = nullptr;
  std::vector<CUstream> streams;  // all but the legacy one
};

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  bool invalidated = false;
};

struct CUstream_st : Handle {
  struct Operation {
    Clock after;
    Action action;
  };
  bool blocking = true;  // it is ordered with the legacy stream
  Clock clock;
  std::deque<Operation> queue;
  long finished = 0;
  std::optional<Capture> capture;
};

struct CUevent_st : Handle {
  Clock clock;
  CUstream captured_by = nullptr;
};

struct CUmod_st : Handle {
  std::map<std::string, size_t> static_shared;  // bytes, by kernel
};

struct CUfunc_st : Handle {
  size_t static_shared;
};

struct Allocation {
  size_t size;
  int device;
  CUmemorytype type;
};

// Something that a test keeps shut, so that a stream or a new context waits for it.
struct Gate {
  bool open = false;
  bool reached = false;
};

struct Model {
  std::mutex mutex;
  std::condition_variable_any changed;
  bool started = false;
  bool forked = false;
  std::deque<CUctx_st> contexts;  // the primary one of each device
  std::map<CUdeviceptr, Allocation> memory;

  // For tests.
  std::vector<std::string> mistakes;
  std::map<std::string, long> live;  // handles, by kind
  Gate* context_gate = nullptr;
  std::deque<CUresult> failing_waits;
};

struct Thread {
  CUcontext context = nullptr;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::map<CUcontext, CUstream> default_streams;
  CUstream last_kernel = nullptr;
};

extern Model& model;
extern thread_local Thread this_thread;

// Each of these needs the mutex, and throws a CUresult.
void require(bool condition, CUresult otherwise);
CUcontext context_of(CUdevice device);
CUcontext current_context();
void check_alive(Handle* handle, const std::string& kind);
CUstream new_stream(CUcontext context, bool blocking);
CUstream resolve(CUstream handle);
void order_with_legacy(CUstream stream);
void merge(Clock& into, const Clock& other);
void enqueue(CUstream stream, Action action = nullptr);
bool has_finished(const Clock& clock);
void wait_for(const Clock& clock, CUcontext context);
void pass_gate(Gate& gate);
void refuse_during_capture();
const std::pair<const CUdeviceptr, Allocation>* allocation_at(CUdeviceptr address);

// Runs the body of a function of the API. Every one but cuInit needs cuInit first.
template <class Body>
CUresult api(Body body) {
  if (model.forked) return CUDA_ERROR_NOT_INITIALIZED;
  std::lock_guard lock(model.mutex);
  try {
    require(model.started, CUDA_ERROR_NOT_INITIALIZED);
    body();
    return CUDA_SUCCESS;
  } catch (CUresult error) {
    return error;
  }
}
