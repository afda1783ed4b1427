// The driver API: streams, events and graph capture. cuda.h documents each function.
#include "model.h"

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return api([&] {
    *stream = new_stream(current_context(), !(flags & CU_STREAM_NON_BLOCKING));
    model.live["stream"]++;
  });
}

// Work that the stream still has runs to its end.
CUresult cuStreamDestroy(CUstream stream) {
  return api([&] {
    resolve(stream)->destroyed = true;
    model.live["stream"]--;
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return api([&] { *context = resolve(stream)->context; });
}

// A stream that is about to be waited for or asked about.
static CUstream observed(CUstream handle) {
  CUstream stream = resolve(handle);
  if (stream->capture) stream->capture->invalidated = true;
  require(!stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  refuse_during_capture();
  order_with_legacy(stream);
  return stream;
}

CUresult cuStreamSynchronize(CUstream handle) {
  return api([&] {
    CUstream stream = observed(handle);
    wait_for(stream->clock, stream->context);
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return api([&] { require(has_finished(observed(stream)->clock), CUDA_ERROR_NOT_READY); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return api([&] { enqueue(resolve(stream), [=] { function(argument); }); });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return api([&] {
    *event = new CUevent_st{{current_context()}};
    model.live["event"]++;
  });
}

// Streams that already wait for the event still do.
CUresult cuEventDestroy(CUevent event) {
  return api([&] {
    check_alive(event, "event");
    event->destroyed = true;
    event->clock.clear();
    model.live["event"]--;
  });
}

// "Event and stream must be on the same CUDA context."
CUresult cuEventRecord(CUevent event, CUstream handle) {
  return api([&] {
    check_alive(event, "event");
    CUstream stream = resolve(handle);
    require(event->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
    order_with_legacy(stream);
    event->clock = stream->clock;
    event->captured_by = stream->capture ? stream : nullptr;
  });
}

// The event may be of another device. One from a capture draws the stream into that capture.
CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned) {
  return api([&] {
    check_alive(event, "event");
    CUstream stream = resolve(handle);
    if (event->captured_by && event->captured_by != stream)
      model.mistakes.push_back("a stream was drawn into another's graph capture");
    order_with_legacy(stream);
    merge(stream->clock, event->clock);
  });
}

static CUevent observed(CUevent event) {
  check_alive(event, "event");
  require(!event->captured_by, CUDA_ERROR_CAPTURED_EVENT);
  refuse_during_capture();
  return event;
}

CUresult cuEventSynchronize(CUevent event) {
  return api([&] {
    if (!model.failing_waits.empty()) {
      CUresult error = model.failing_waits.front();
      model.failing_waits.pop_front();
      throw error;
    }
    wait_for(observed(event)->clock, event->context);
  });
}

CUresult cuEventQuery(CUevent event) {
  return api([&] { require(has_finished(observed(event)->clock), CUDA_ERROR_NOT_READY); });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return api([&] {
    CUstream stream = resolve(handle);
    require(stream != stream->context->legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    stream->capture = Capture{mode, std::this_thread::get_id()};
  });
}

// No graph is made, since none could be launched.
CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return api([&] {
    *graph = nullptr;
    std::optional<Capture> capture;
    capture.swap(resolve(handle)->capture);
    require(capture.has_value(), CUDA_ERROR_ILLEGAL_STATE);
    require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  });
}

// Asking about the legacy stream fails while a blocking stream captures, but spoils nothing.
CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return api([&] {
    CUstream stream = resolve(handle);
    if (stream == stream->context->legacy)
      for (CUstream other : stream->context->streams)
        require(!(other->blocking && other->capture), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    *status = !stream->capture               ? CU_STREAM_CAPTURE_STATUS_NONE
              : stream->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                             : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return api([&] { std::swap(*mode, this_thread.capture_mode); });
}
