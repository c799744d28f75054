// The entry points that XLA calls. layout.cuh explains the design; ../library.py is the caller.
//
// They use XLA's C interface, since its C++ header takes far longer to compile than the kernels.

#include <climits>
#include <cstdio>

#include "backward.cuh"
#include "forward.cuh"
#include "launch.cuh"
#include "solo.cuh"
#include "xla/ffi/api/c_api.h"

namespace {

// The buffers of a call, which a handler takes in their order.
struct Call {
  struct Pointer {
    void* data;
    template <class Element>
    operator Element*() const {
      return static_cast<Element*>(data);
    }
  };

  cudaStream_t stream;
  XLA_FFI_Buffer** arguments;
  XLA_FFI_Buffer** results;

  Pointer argument(bool present = true) { return {present ? (*arguments++)->data : nullptr}; }
  Pointer result(bool present = true) { return {present ? (*results++)->data : nullptr}; }

  // From the first result, which is (members..., steps, batch, units or sums). If the kernels
  // were not built for that, the shape is empty.
  Shape shape() const {
    const int64_t rank = results[0]->rank, *size = results[0]->dims;
    int64_t members = 1;
    for (int axis = 0; axis < rank - 3; ++axis) members *= size[axis];
    const int64_t steps = size[rank - 3], batch = size[rank - 2], all = members * steps * batch;
    if (batch % (kTile * kHalves) || size[rank - 1] % kWidth || all / kTile > INT_MAX) return {};
    return {int(members), int(steps), int(batch / kTile)};
  }
};

forward::Arrays forward_arrays(Call& call, bool training, bool is_projected = true) {
  return {call.argument(is_projected),
          call.argument(),
          call.argument(),
          call.argument(),
          call.argument(),
          call.argument(),
          call.result(),
          call.result(),
          call.result(),
          call.result(training),
          call.result(training)};
}

void* scratch(Call& call) { return call.result(kTeam == Team::kInGrid).data; }

cudaError_t score(Call& call, Shape shape) {
  const forward::Arrays arrays = forward_arrays(call, false);
  return launch_layer<forward::Scoring>(call.stream, arrays, shape, scratch(call));
}

#if !FRNN_EXACT
backward::Arrays backward_arrays(Call& call) {
  return {call.argument(), call.argument(), call.argument(), call.argument(), call.argument(),
          call.result(),   call.result(),   call.result(),   call.result()};
}

cudaError_t score_solo(Call& call, Shape shape) {
  const XLA_FFI_Buffer& inputs = *call.arguments[0];
  const bool folded = inputs.dims[inputs.rank - 1] == solo::kSpan;
  const solo::Arrays arrays{call.argument(), call.argument(), call.argument(),
                            call.argument(), call.argument(), call.argument(),
                            call.result(),   call.result(),   call.result()};
  return (folded ? solo::launch<true> : solo::launch<false>)(call.stream, arrays, shape);
}

cudaError_t record(Call& call, Shape shape) {
  const forward::Arrays arrays = forward_arrays(call, true);
  return launch_layer<forward::Training>(call.stream, arrays, shape, scratch(call));
}

cudaError_t reverse(Call& call, Shape shape) {
  const backward::Arrays arrays = backward_arrays(call);
  return launch_layer<backward::Alone>(call.stream, arrays, shape, scratch(call));
}

using Forwards = Kernel<forward::Lower, forward::Upper>;
using Backwards = Kernel<backward::Upper, backward::Lower>;

// The lower layer's buffers come first, then the upper layer's, and then those of the wavefront.
cudaError_t record_two(Call& call, Shape shape) {
  forward::Arrays lower = forward_arrays(call, true), upper = forward_arrays(call, true, false);
  lower.mask = call.argument();
  upper.fed = call.argument();
  upper.input = lower.output;
  return launch(call.stream, Forwards{lower, upper}, shape, call.result().data);
}

// The lower layer's first argument is its mask, in place of the gradient that it is to be handed.
cudaError_t reverse_two(Call& call, Shape shape) {
  backward::Arrays lower = backward_arrays(call), upper = backward_arrays(call);
  lower.mask = lower.output;
  upper.fed = call.argument();
  lower.output = upper.input = call.result();
  return launch(call.stream, Backwards{upper, lower}, shape, call.result().data);
}
#endif

template <cudaError_t kLaunch(Call&, Shape)>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  // XLA first asks what the handler is. It only launches on the given stream, so XLA may record it
  // in a CUDA graph.
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    auto& facts = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    facts.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                         XLA_FFI_API_MINOR};
    facts.traits = XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
    facts.state_type_id = {};
    return nullptr;
  }
  XLA_FFI_Stream_Get_Args asked{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_Stream_Get(&asked)) return error;

  Call call{static_cast<cudaStream_t>(asked.stream),
            reinterpret_cast<XLA_FFI_Buffer**>(frame->args.args),
            reinterpret_cast<XLA_FFI_Buffer**>(frame->rets.rets)};
  const Shape shape = call.shape();
  const bool is_valid = shape.members > 0 && shape.steps > 0 && shape.tiles > 0;
  const cudaError_t status = is_valid ? kLaunch(call, shape) : cudaErrorInvalidValue;
  if (status == cudaSuccess) return nullptr;

  char message[200];
  std::snprintf(message, sizeof(message), "the fused kernel did not start: %s",
                cudaGetErrorString(status));
  XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                  XLA_FFI_Error_Code_INTERNAL};
  return frame->api->XLA_FFI_Error_Create(&error);
}

template <class Kernel>
int teams_on(int device) {
  int teams = 0;
  if constexpr (Kernel::kFits) {
    if (cudaSetDevice(device) || count_teams<Kernel>(teams)) return 0;
  }
  return teams;
}

using Scoring = OneLayer<forward::Scoring>;
using Reversing = std::conditional_t<kExact, Scoring, OneLayer<backward::Alone>>;

}  // namespace

// Everything else is hidden, so that libraries for several widths can share a process.
#pragma GCC visibility push(default)
extern "C" {

XLA_FFI_Error* frnn_score(XLA_FFI_CallFrame* frame) { return handle<score>(frame); }

// The bytes of shared memory that a block needs, and of scratch memory for each tile.
int frnn_layer_bytes() { return most(Scoring::kBytes, Reversing::kBytes); }
int frnn_scratch_bytes() { return Reversing::Loop::Mailbox::kScratchBytes; }

// The most teams that any kernel for one layer has resident on the device.
int frnn_layer_teams(int device) {
  using Recording = std::conditional_t<kExact, Scoring, OneLayer<forward::Training>>;
  return most(teams_on<Scoring>(device),
              most(teams_on<Recording>(device), teams_on<Reversing>(device)));
}

#if !FRNN_EXACT
XLA_FFI_Error* frnn_solo(XLA_FFI_CallFrame* frame) { return handle<score_solo>(frame); }
XLA_FFI_Error* frnn_record(XLA_FFI_CallFrame* frame) { return handle<record>(frame); }
XLA_FFI_Error* frnn_reverse(XLA_FFI_CallFrame* frame) { return handle<reverse>(frame); }
XLA_FFI_Error* frnn_record_two(XLA_FFI_CallFrame* frame) { return handle<record_two>(frame); }
XLA_FFI_Error* frnn_reverse_two(XLA_FFI_CallFrame* frame) { return handle<reverse_two>(frame); }

int frnn_solo_bytes() { return sizeof(solo::Loop<true>::Shared); }

// Zero if a wavefront cannot run there.
int frnn_wavefront_teams(int device) {
  return least(teams_on<Forwards>(device), teams_on<Backwards>(device));
}
#endif
}
#pragma GCC visibility pop
