"""mps.py COMMAND: on an NVIDIA GPU, checks that the option mps gives four small runs a server, and measures the gain."""

import ctypes
import os
import subprocess
import sys
import time
from typing import Any

WORKERS = 4
SECONDS = 3
# One thread that keeps busy for about a millisecond, and so leaves nearly all of a GPU idle.
KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 result) {
    .reg .u32 turn, value;
    .reg .u64 address;
    .reg .pred goes_on;
    mov.u32 turn, 0;
    mov.u32 value, 3;
AGAIN:
    mad.lo.u32 value, value, value, turn;
    add.u32 turn, turn, 1;
    setp.lt.u32 goes_on, turn, 300000;
    @goes_on bra AGAIN;
    ld.param.u64 address, [result];
    st.global.u32 [address], value;
    ret;
}
"""


def work(start: float) -> None:
    """Prints how many kernels ended in the common stretch of time, and the pids of its daemon's servers."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: Any) -> None:
        status = getattr(cuda, name)(*arguments)
        if status != 0:
            sys.exit(f"{name} gives error {status}")

    context, module, spin, result = (ctypes.c_void_p() for _ in range(4))
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", ctypes.byref(module), KERNEL)
    call("cuModuleGetFunction", ctypes.byref(spin), module, b"spin")
    call("cuMemAlloc_v2", ctypes.byref(result), ctypes.c_size_t(4))
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(result))
    kernels = 0
    while time.time() < start + SECONDS:
        call("cuLaunchKernel", spin, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
        call("cuCtxSynchronize")
        kernels += time.time() > start
    servers = b""
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        servers = subprocess.check_output("nvidia-cuda-mps-control", input=b"get_server_list\n")
    print(kernels, *servers.decode().split())


def measure(command: str, words: str, servers: int) -> int:
    line = [command, "exec", "--remap", words, "--", sys.executable, __file__, "--work", str(time.time() + 10)]
    shared = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    shared.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", LOCAL_WORLD_SIZE=str(WORKERS))
    workers = [
        subprocess.Popen(line, env=dict(os.environ, LOCAL_RANK=str(rank), **shared), stdout=subprocess.PIPE)
        for rank in range(WORKERS)
    ]
    answers = [worker.communicate()[0].split() for worker in workers]
    if not all(answers) or len({pid for answer in answers for pid in answer[1:]}) != servers:
        sys.exit(f"FAIL with {words}, the workers did not all run with {servers} MPS servers")
    return sum(int(answer[0]) for answer in answers)


def main() -> int:
    if sys.argv[1] == "--work":
        work(float(sys.argv[2]))
        return 0
    if not os.path.exists("/dev/nvidiactl"):
        print("there is no NVIDIA GPU, and so no MPS to check")
        return 0
    gain = measure(sys.argv[1], "per-task,mps", 1) / measure(sys.argv[1], "per-task", 0)
    print(f"{'ok  ' if gain > 1 else 'FAIL'} {WORKERS} small runs share one server, and do {gain:.2f} times the work")
    return int(gain <= 1)


if __name__ == "__main__":
    sys.exit(main())
