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
DEVICE_NOT_LICENSED = 102
INVALID_CONTEXT = 201
NO_BINARY_FOR_GPU = 209
ECC_UNCORRECTABLE = 214
INVALID_PTX = 218
JIT_COMPILER_NOT_FOUND = 221
UNSUPPORTED_PTX_VERSION = 222
JIT_COMPILATION_DISABLED = 223
CONTAINED = 226
OPERATING_SYSTEM = 304
NOT_FOUND = 500
CONTEXT_IS_DESTROYED = 709
SYSTEM_NOT_READY = 802
SYSTEM_DRIVER_MISMATCH = 803
COMPAT_NOT_SUPPORTED_ON_DEVICE = 804
MPS_CONNECTION_FAILED = 805
MPS_RPC_FAILURE = 806
MPS_SERVER_NOT_READY = 807
MPS_MAX_CLIENTS_REACHED = 808
MPS_MAX_CONNECTIONS_REACHED = 809
MPS_CLIENT_TERMINATED = 810
EXTERNAL_DEVICE = 911
UNKNOWN = 999
# These mean that a kernel has failed, as by an illegal address, a time-out or an assertion.
# Every later call in the process returns the same number.
KERNEL_FAULTS = (700, 702, 710, 714, 715, 716, 717, 718, 719, 721)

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
RESTART = "Only a restart of the process cures that."
CONTEXT_LOST = Problem(
    "context-lost",
    "An earlier fault on the GPU has left this process unable to use it.",
    (RESTART, "CUDA_LAUNCH_BLOCKING=1 makes the next such fault raise in the call that causes it."),
)
# After each of these statuses, the process can no longer use CUDA.
LOST_CONTEXTS = {
    **dict.fromkeys(KERNEL_FAULTS, CONTEXT_LOST),
    CONTAINED: Problem(
        "context-lost",
        "The GPU has contained a fault of its hardware, or a bad access to another GPU's memory.",
        (RESTART, "If it comes back, see what `dmesg` says of the GPU."),
    ),
    MPS_CLIENT_TERMINATED: Problem(
        "context-lost",
        "The server of the Multi-Process Service has cut this process off from the GPU.",
        (RESTART,),
    ),
    EXTERNAL_DEVICE: Problem(
        "context-lost",
        "Another device, which shares data with the GPU, has reported an error to CUDA.",
        (RESTART,),
    ),
}
PTX_TOO_NEW = Problem(
    "driver-too-old",
    "The NVIDIA driver cannot compile the PTX that stands in for machine code for this GPU.",
    ("Update the driver, which compiles no PTX newer than itself, or use a build for this GPU.",),
    culprits=("driver",),
)

# The problem to report for each status.
PROBLEMS = {
    **LOST_CONTEXTS,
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
        "no-device",
        "The driver is installed, but it finds no GPU.",
        ("Ask `nvidia-smi -L` why. It lists the UUIDs that CUDA_VISIBLE_DEVICES may hold.",),
    ),
    INVALID_DEVICE: Problem(
        "bad-device-id",
        "CUDA has no GPU of that number.",
        ("Count from 0 among those that CUDA_VISIBLE_DEVICES lists.",),
    ),
    DEVICE_NOT_LICENSED: Problem(
        "driver-broken",
        "This virtual GPU has no licence.",
        ("Have it get one from NVIDIA's licence service. `nvidia-smi -q` shows whether it has.",),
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
    MPS_RPC_FAILURE: Problem(
        "driver-broken",
        "A call to the server of the Multi-Process Service has failed.",
        ("Read that server's log, and restart nvidia-cuda-mps-control if it has died.",),
        transient=True,
    ),
    MPS_SERVER_NOT_READY: Problem(
        "driver-broken",
        "The server of the Multi-Process Service is not ready, as after a client's fault.",
        ("Try again once it has recovered, or restart nvidia-cuda-mps-control.",),
        transient=True,
    ),
    MPS_MAX_CLIENTS_REACHED: Problem(
        "driver-broken",
        "The Multi-Process Service has no room on the GPU for another client.",
        ("End one of the processes that share the GPU, or choose another GPU.",),
        transient=True,
    ),
    MPS_MAX_CONNECTIONS_REACHED: Problem(
        "driver-broken",
        "The Multi-Process Service has used up its connections to the GPU.",
        ("End one of the processes that share the GPU, or lower CUDA_DEVICE_MAX_CONNECTIONS.",),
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
        (
            "In a sandbox, allow it /dev/nvidia*, /proc and Unix sockets.",
            "It also opens about 35 files, so look at `ulimit -n`.",
        ),
    ),
    NOT_FOUND: Problem(
        "driver-broken",
        "A part of the NVIDIA driver is missing.",
        ("In a container, update the NVIDIA Container Toolkit. Otherwise reinstall the driver.",),
    ),
    UNKNOWN: Problem(
        "driver-broken",
        "The driver failed.",
        (
            "After a suspend, reload nvidia_uvm or reboot. `dmesg` may show the reason.",
            "A low `ulimit -n` can cause this too.",
        ),
    ),
}
