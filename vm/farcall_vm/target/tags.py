"""Stored Target configurations, under TVM's names for them."""

from typing import Any


def _nvidia(arch: str, **attrs: int) -> dict[str, Any]:
    return {
        "kind": "cuda",
        "arch": arch,
        "max_shared_memory_per_block": 49152,
        "max_threads_per_block": 1024,
        "registers_per_block": 65536,
        **attrs,
    }


def _aws(mcpu: str, cores: int) -> dict[str, Any]:
    return {"kind": "llvm", "keys": ["x86", "cpu"], "mcpu": mcpu, "num-cores": cores}


_RASPBERRY_PI_4 = {
    "kind": "llvm",
    "mtriple": "aarch64-linux-gnu",
    "mcpu": "cortex-a72",
    "mattr": ["+neon"],
    "num-cores": 4,
}

TAGS: dict[str, dict[str, Any]] = {
    "aws/cpu/c5.large": _aws("skylake-avx512", 1),
    "aws/cpu/c5.xlarge": _aws("skylake-avx512", 2),
    "aws/cpu/c5.2xlarge": _aws("skylake-avx512", 4),
    "aws/cpu/c5.4xlarge": _aws("skylake-avx512", 8),
    "aws/cpu/c5.9xlarge": _aws("skylake-avx512", 18),
    "aws/cpu/c5.12xlarge": _aws("cascadelake", 24),
    "aws/cpu/c5.18xlarge": _aws("skylake-avx512", 36),
    "aws/cpu/c5.24xlarge": _aws("cascadelake", 48),
    "nvidia/geforce-rtx-3090": _nvidia("sm_86"),
    "nvidia/geforce-rtx-4090": _nvidia("sm_89", l2_cache_size_bytes=75497472),
    "nvidia/nvidia-a10": _nvidia("sm_86"),
    "nvidia/nvidia-a30": _nvidia("sm_80"),
    "nvidia/nvidia-a40": _nvidia("sm_86"),
    "nvidia/nvidia-a100": _nvidia("sm_80", l2_cache_size_bytes=41943040),
    "nvidia/nvidia-h100": _nvidia("sm_90a", l2_cache_size_bytes=52428800),
    "nvidia/nvidia-t4": _nvidia("sm_75"),
    "nvidia/nvidia-v100": _nvidia("sm_70"),
    "raspberry-pi/4b-aarch64": {**_RASPBERRY_PI_4, "host": _RASPBERRY_PI_4},
}
