// What only a test can do with the stand-in. `__init__.py` describes each function.
#include <cstring>

#include "model.h"

struct Mark {
  CUstream stream;
  Clock clock;  // including the mark itself
};

extern "C" {

CUresult stand_in_mark(CUstream handle, Mark** mark) {
  return api([&] {
    CUstream stream = resolve(handle);
    enqueue(stream);
    *mark = new Mark{stream, stream->clock};
  });
}

CUresult stand_in_is_before(Mark* first, Mark* second, int* answer) {
  return api([&] { *answer = second->clock[first->stream] >= first->clock[first->stream]; });
}

// With no stream, the gate holds up the creation of contexts.
CUresult stand_in_gate(CUstream* stream, Gate** made) {
  return api([&] {
    Gate* gate = *made = new Gate;
    if (!stream) return void(model.context_gate = gate);
    enqueue(resolve(*stream), [=] { api([=] { pass_gate(*gate); }); });
  });
}

CUresult stand_in_is_reached(Gate* gate, int* answer) {
  return api([&] { *answer = gate->reached; });
}

CUresult stand_in_open(Gate* gate) {
  return api([&] { gate->open = true, model.changed.notify_all(); });
}

// The pause is not needed for a right result. It makes a missing wait give a wrong one.
CUresult stand_in_slowly_add(CUstream stream, long* cell, long amount) {
  return api([&] {
    enqueue(resolve(stream), [=] {
      long before = *cell;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      *cell = before + amount;
    });
  });
}

CUresult stand_in_crash(CUstream handle) {
  return api([&] {
    CUstream stream = resolve(handle);
    enqueue(stream, [=] { api([=] { stream->context->fault = CUDA_ERROR_ILLEGAL_ADDRESS; }); });
  });
}

CUresult stand_in_fail_wait(CUresult error) {
  return api([&] { model.failing_waits.push_back(error); });
}

CUresult stand_in_last_kernel(int* device, CUstream* stream) {
  return api([&] {
    CUstream last = this_thread.last_kernel;
    require(last, CUDA_ERROR_NOT_FOUND);
    *device = last->context->device;
    *stream = last == last->context->legacy ? nullptr : last;
  });
}

CUresult stand_in_live(const char* kind, long* count) {
  return api([&] { *count = model.live[kind]; });
}

CUresult stand_in_take_mistake(char* text, size_t size) {
  return api([&] {
    require(!model.mistakes.empty(), CUDA_ERROR_NOT_FOUND);
    model.mistakes.back().copy(text, size - 1);
    model.mistakes.pop_back();
  });
}
}
