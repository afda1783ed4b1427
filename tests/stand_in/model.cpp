// The rules that the driver's functions share: handles, the order of work, and graph capture.
#include "model.h"

Model& model = *new Model;  // never destroyed, since streams' threads may outlive `main`
thread_local Thread this_thread;

void require(bool condition, CUresult otherwise) {
  if (!condition) throw otherwise;
}

CUcontext context_of(CUdevice device) {
  require(device >= 0 && device < int(model.contexts.size()), CUDA_ERROR_INVALID_DEVICE);
  return &model.contexts[device];
}

CUcontext current_context() {
  CUcontext context = this_thread.context;
  require(context, CUDA_ERROR_INVALID_CONTEXT);
  require(!context->fault, context->fault);
  return context;
}

// The real driver may crash instead. Libraries swallow errors in finalizers, so it is also noted.
void check_alive(Handle* handle, const std::string& kind) {
  require(handle, CUDA_ERROR_INVALID_HANDLE);
  if (handle->destroyed) model.mistakes.push_back("a destroyed " + kind + " was used");
  require(!handle->destroyed, CUDA_ERROR_INVALID_HANDLE);
  require(!handle->context->fault, handle->context->fault);
}

CUstream new_stream(CUcontext context, bool blocking) {
  CUstream stream = context->streams.emplace_back(new CUstream_st);
  stream->context = context;
  stream->blocking = blocking;
  return stream;
}

// The handles of the default streams mean the current context's, and the calling thread's.
CUstream resolve(CUstream handle) {
  if (!handle || handle == CU_STREAM_LEGACY) return current_context()->legacy;
  if (handle == CU_STREAM_PER_THREAD) {
    CUstream& own = this_thread.default_streams[current_context()];
    return own = own ? own : new_stream(current_context(), true);
  }
  check_alive(handle, "stream");
  return handle;
}

// "Stream synchronization behavior": an action in the legacy stream first waits for all blocking
// streams, and those then wait for it. Per-thread default streams are blocking ones.
void order_with_legacy(CUstream stream) {
  CUcontext context = stream->context;
  if (stream != context->legacy) {
    if (stream->blocking) merge(stream->clock, context->legacy->clock);
    return;
  }
  for (CUstream other : context->streams) {
    if (!other->blocking) continue;
    if (other->capture) other->capture->invalidated = true;
    require(!other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    merge(stream->clock, other->clock);
  }
}

void merge(Clock& into, const Clock& other) {
  for (auto [stream, count] : other) into[stream] = std::max(into[stream], count);
}

bool has_finished(const Clock& clock) {
  for (auto [stream, count] : clock)
    if (stream->finished < count) return false;
  return true;
}

static void run_queue(CUstream stream) {
  std::unique_lock lock(model.mutex);
  while (!stream->queue.empty()) {
    auto& next = stream->queue.front();
    model.changed.wait(lock, [&] { return has_finished(next.after); });
    if (next.action && !stream->context->fault) {
      lock.unlock();
      next.action();
      lock.lock();
    }
    stream->queue.pop_front();
    stream->finished++;
    model.changed.notify_all();
  }
}

void enqueue(CUstream stream, Action action) {
  order_with_legacy(stream);
  if (stream->capture) return;  // it would go into the graph
  if (!action && has_finished(stream->clock)) {
    stream->finished++;
  } else {
    stream->queue.push_back({stream->clock, action});
    if (stream->queue.size() == 1) std::thread(run_queue, stream).detach();
  }
  stream->clock[stream]++;
}

void wait_for(const Clock& clock, CUcontext context) {
  model.changed.wait(model.mutex, [wanted = clock] { return has_finished(wanted); });
  require(!context->fault, context->fault);
}

void pass_gate(Gate& gate) {
  gate.reached = true;
  if (!model.changed.wait_for(model.mutex, std::chrono::seconds(20), [&] { return gate.open; }))
    model.mistakes.push_back("a gate was never opened");
}

// cuThreadExchangeStreamCaptureMode: which captures forbid this thread's "potentially unsafe"
// calls. Such a call fails, and spoils the capture.
void refuse_during_capture() {
  CUstreamCaptureMode mine = this_thread.capture_mode;
  if (mine == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (CUctx_st& context : model.contexts)
    for (CUstream stream : context.streams) {
      if (!stream->capture) continue;
      Capture& capture = *stream->capture;
      bool forbids = capture.thread == std::this_thread::get_id()
                         ? capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED
                         : capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && mine == capture.mode;
      capture.invalidated |= forbids;
      require(!forbids, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
}

const std::pair<const CUdeviceptr, Allocation>* allocation_at(CUdeviceptr address) {
  auto after = model.memory.upper_bound(address);
  if (after == model.memory.begin()) return nullptr;
  auto& found = *--after;
  return address < found.first + found.second.size ? &found : nullptr;
}
