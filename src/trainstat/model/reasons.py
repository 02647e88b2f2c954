"""Why a rank failed or is slow: how each reason is known, and what to do about it."""

import re

# The first row that matches any exception of a chain, written as `Type,ItsBases: text`, gives the
# reason. None is for what may be the machine's fault or pass by itself. The texts are those of
# PyTorch, Triton, CUDA's `cudaGetErrorString`, NCCL and the C library.
_ERRORS = (
    ("gpu_fault", r"uncorrectable (ECC|NVLink) error"),
    ("device_memory", r"^OutOfMemoryError|(CUDA|HIP|MPS backend)(\]:| error:)? out of memory"),
    ("device_memory", r"_STATUS_ALLOC_FAILED|Cuda failure (2 )?'out of memory'"),
    ("cuda_error", r"(CUDA|HIP)( driver)? error: |Triton Error \[CUDA\]|ncclUnhandledCudaError"),
    ("cuda_error", r"CU(BLAS|DNN)_STATUS_"),
    ("shared_memory", r"(</torch_|/dev/shm/).*No space left on device"),
    ("disk_full", r"No space left on device|Disk quota exceeded"),
    (
        "host_memory",
        r"^\S*\bMemoryError|DefaultCPUAllocator: can't|Cannot allocate memory|bad_alloc",
    ),
    ("loader_worker", r"DataLoader worker \(pid.*\) (is killed by signal|exited unexpectedly)"),
    ("network", r"No route to host|Network is (unreachable|down)|NET/IB ?: Got completion"),
    (None, r"^\S*(Dist\w*Error|Timeout|Connection|HTTP|ClientError|CheckpointException)"),
    (None, r"NCCL|gloo/transport|monitoredBarrier|[Tt]imed out|RESOURCE_EXHAUSTED"),
    (None, r"No CUDA GPUs|CUDA (unknown error|driver init)|cudaGetDeviceCount|no NVIDIA driver"),
    (None, r"Input/output error|Stale file handle|PytorchStreamWriter|unexpected pos \d|iostream"),
    ("program", r"^(FileNotFound|FileExists|IsADirectory|NotADirectory|Permission)Error"),
    (None, r"^\S*OSError"),
    ("program", r"^(?!SystemExit)"),
)

NEXT_STEPS = {
    "program": "The program raised it, so a restart is unlikely to help: mend that line.",
    "device_memory": "Its GPU's memory ran out: use smaller batches or checkpoint activations.",
    "host_memory": "Use fewer loader workers or less prefetching, or ask for more memory.",
    "shared_memory": "Enlarge /dev/shm, as by `docker run --shm-size`, or use fewer workers.",
    "disk_full": "Free space or quota there, and check the latest checkpoint before you resume.",
    "loader_worker": "A loader's worker died: run with `num_workers=0` to see why.",
    "cuda_error": "That is usually the program's: find the kernel with CUDA_LAUNCH_BLOCKING=1.",
    "gpu_fault": "The GPU is at fault: exclude its machine, and start the job again.",
    "network": "Check the links between the machines, and start the job again.",
    "device": "Its GPU «does|did» not finish that work: look for an Xid in the kernel's log of its "
    "node, and for a kernel that can loop for ever.",
    "mismatch": "Have every rank call the same collectives, on the same groups, in the same order.",
    "cpu": "Look for other processes on its cores, and at its CPU limit and affinity.",
    "throttled": "Check that GPU's cooling and power limit, or exclude its machine.",
}


def of_errors(texts: list[str]) -> str | None:
    rows = (why for why, pattern in _ERRORS if any(re.search(pattern, text) for text in texts))
    return next(rows, None)
