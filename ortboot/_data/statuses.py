"""What CUDA's status numbers mean, and what the user can do about each.

The driver and the runtime use the same numbers.

https://docs.nvidia.com/cuda/cuda-driver-api/group__CUDA__TYPES.html
https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html
"""

from ortboot._errors import Problem, SetVariable

SUCCESS = 0
OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
STUB_LIBRARY = 34
INSUFFICIENT_DRIVER = 35
CALL_REQUIRES_NEWER_DRIVER = 36
DEVICE_UNAVAILABLE = 46
NO_DEVICE = 100
INVALID_DEVICE = 101
INVALID_CONTEXT = 201
NO_BINARY_FOR_GPU = 209
ECC_UNCORRECTABLE = 214
INVALID_PTX = 218
JIT_COMPILER_NOT_FOUND = 221
UNSUPPORTED_PTX_VERSION = 222
JIT_COMPILATION_DISABLED = 223
OPERATING_SYSTEM = 304
NOT_FOUND = 500
CONTEXT_IS_DESTROYED = 709
SYSTEM_NOT_READY = 802
SYSTEM_DRIVER_MISMATCH = 803
COMPAT_NOT_SUPPORTED_ON_DEVICE = 804
MPS_CONNECTION_FAILED = 805
UNKNOWN = 999
# These mean that a kernel has failed, as by an illegal address, a time-out or an assertion.
# Every later call in the process returns the same number.
KERNEL_FAULTS = (700, 702, 710, 714, 715, 716, 717, 718, 719)

# After a kernel's launch, ONNX Runtime gives the name in place of the number.
NAMES = {
    "cudaErrorNoKernelImageForDevice": NO_BINARY_FOR_GPU,
    "cudaErrorInvalidPtx": INVALID_PTX,
    "cudaErrorJitCompilerNotFound": JIT_COMPILER_NOT_FOUND,
    "cudaErrorUnsupportedPtxVersion": UNSUPPORTED_PTX_VERSION,
    "cudaErrorJitCompilationDisabled": JIT_COMPILATION_DISABLED,
}

FORKED = Problem(
    "forked",
    "This process was forked after its parent had started CUDA, so it cannot use CUDA.",
    (
        "Call only ortboot.preload() before the fork and create sessions after it, or use "
        "multiprocessing's 'spawn' method.",
    ),
)
CONTEXT_LOST = Problem(
    "context-lost",
    "An earlier fault on the GPU has left this process unable to use it.",
    (
        "Only a restart of the process cures that.",
        "CUDA_LAUNCH_BLOCKING=1 makes the next such fault raise in the call that causes it.",
    ),
)
PTX_TOO_NEW = Problem(
    "driver-too-old",
    "The NVIDIA driver cannot compile the PTX that stands in for machine code for this GPU.",
    ("Update the driver, which compiles no PTX newer than itself, or use a build for this GPU.",),
    culprits=("driver",),
)

# The problem to report for each status.
PROBLEMS = {
    **dict.fromkeys(KERNEL_FAULTS, CONTEXT_LOST),
    OUT_OF_MEMORY: Problem(
        "out-of-memory",
        "The GPU has too little free memory.",
        ("End what `nvidia-smi` shows on it, or see gpu_mem_limit and arena_extend_strategy.",),
        transient=True,
    ),
    NOT_INITIALIZED: FORKED,
    STUB_LIBRARY: Problem(
        "driver-broken",
        "The driver library is the toolkit's stub, which is only for linking.",
        ("Take its folder off the loader's path.",),
    ),
    INSUFFICIENT_DRIVER: Problem(
        "driver-too-old",
        "The NVIDIA driver is too old.",
        ("Update it, or use an ONNX Runtime for an older CUDA.",),
    ),
    CALL_REQUIRES_NEWER_DRIVER: Problem(
        "driver-too-old",
        "The NVIDIA driver lacks a function that the CUDA runtime calls.",
        ("Update the driver, or install an older CUDA runtime of the same major.",),
        culprits=("driver",),
    ),
    DEVICE_UNAVAILABLE: Problem(
        "no-device",
        "The GPU is busy: in exclusive mode, it serves one process at a time.",
        ("End the process that `nvidia-smi` shows on it, or choose another GPU.",),
        transient=True,
    ),
    NO_DEVICE: Problem(
        "no-device", "The driver is installed, but it finds no GPU.", ("Ask `nvidia-smi` why.",)
    ),
    INVALID_DEVICE: Problem(
        "bad-device-id",
        "CUDA has no GPU of that number.",
        ("Count from 0 among those that CUDA_VISIBLE_DEVICES lists.",),
    ),
    NO_BINARY_FOR_GPU: Problem(
        "gpu-unsupported",
        "ONNX Runtime or cuDNN has no code for this GPU.",
        ("Use a release that has; it is often an older one.",),
    ),
    ECC_UNCORRECTABLE: Problem(
        "driver-broken",
        "The GPU's memory has an error that could not be corrected.",
        ("Reboot. If it comes back, have the GPU replaced.",),
    ),
    INVALID_PTX: PTX_TOO_NEW,
    JIT_COMPILER_NOT_FOUND: Problem(
        "driver-broken",
        "The driver's PTX compiler, libnvidia-ptxjitcompiler, is missing.",
        ("Reinstall the driver; in a container, mount that library too.",),
    ),
    UNSUPPORTED_PTX_VERSION: PTX_TOO_NEW,
    JIT_COMPILATION_DISABLED: Problem(
        "smoke-failed",
        "CUDA_DISABLE_PTX_JIT forbids compiling PTX, which this GPU needs.",
        ("Remove that variable.",),
        steps=(SetVariable("CUDA_DISABLE_PTX_JIT", ""),),
    ),
    SYSTEM_NOT_READY: Problem(
        "driver-broken",
        "The GPUs are not ready.",
        ("Start the nvidia-fabricmanager service, at the same release as the driver.",),
        transient=True,
    ),
    SYSTEM_DRIVER_MISMATCH: Problem(
        "driver-broken",
        "The driver library and the kernel module are of different releases.",
        ("After a driver update, a reboot cures that.",),
    ),
    COMPAT_NOT_SUPPORTED_ON_DEVICE: Problem(
        "driver-broken",
        "The driver library is newer than the kernel module, which only data-centre GPUs allow.",
        ("Reboot after a driver update. In a container, remove its cuda-compat package.",),
    ),
    MPS_CONNECTION_FAILED: Problem(
        "driver-broken",
        "CUDA cannot reach the server of the Multi-Process Service.",
        ("Start nvidia-cuda-mps-control, or correct CUDA_MPS_PIPE_DIRECTORY.",),
        transient=True,
    ),
}
# While the driver or a context is being started, a few more statuses have a known meaning.
STARTUP_PROBLEMS = {
    **PROBLEMS,
    NOT_INITIALIZED: Problem(
        "driver-broken",
        "The NVIDIA driver does not start.",
        ("If this process was forked, create sessions after the fork only. Otherwise reboot.",),
    ),
    OPERATING_SYSTEM: Problem(
        "driver-broken",
        "The system refused the driver a resource.",
        ("In a sandbox, allow it /dev/nvidia*, /proc and Unix sockets.",),
    ),
    NOT_FOUND: Problem(
        "driver-broken",
        "A part of the NVIDIA driver is missing.",
        ("In a container, update the NVIDIA Container Toolkit. Otherwise reinstall the driver.",),
    ),
    UNKNOWN: Problem(
        "driver-broken",
        "The driver failed.",
        ("After a suspend, reload nvidia_uvm or reboot. `dmesg` may show the reason.",),
    ),
}
