// The least that a CPU build of PyTorch needs to accept tensors whose device is cuda:0, and to run autograd on them.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace at {

const Device kOnlyDevice(DeviceType::CUDA, 0);

// One device with one stream, so there is nothing to switch to or to wait for.
struct SimulatedGuard : c10::impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  Device getDevice() const override { return kOnlyDevice; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kOnlyDevice); }
  bool isStreamCapturing(const Stream&) const override { return false; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, SimulatedGuard);

// PyTorch looks this up by its name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  void init() const override {}
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
