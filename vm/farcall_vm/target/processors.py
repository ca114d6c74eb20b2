"""Processor architectures, models and features, in LLVM's spelling."""

from typing import NamedTuple


class Processor(NamedTuple):
    architecture: str
    features: frozenset[str]

    def plus(self, features: str) -> "Processor":
        return self._replace(features=self.features.union(features.split()))


_X86_V1 = Processor("x86_64", frozenset({"sse", "sse2"}))
_X86_V2 = _X86_V1.plus("cx16 popcnt sse3 sse4.1 sse4.2 ssse3")
_X86_V3 = _X86_V2.plus("avx avx2 bmi bmi2 f16c fma lzcnt movbe")
_X86_V4 = _X86_V3.plus("avx512bw avx512cd avx512dq avx512f avx512vl")
_ICE_LAKE = _X86_V4.plus("avx512bitalg avx512ifma avx512vbmi avx512vbmi2 avx512vnni").plus(
    "avx512vpopcntdq gfni"
)
_ZEN_4 = _ICE_LAKE.plus("avx512bf16 sse4a")
_SAPPHIRE_RAPIDS = _ICE_LAKE.plus("amx-bf16 amx-int8 amx-tile avx512bf16 avx512fp16 avxvnni")
_ARM_V8 = Processor("aarch64", frozenset({"neon"}))
_ARM_V8_2 = _ARM_V8.plus("dotprod fullfp16 lse")

X86_LEVELS = ("x86-64-v4", "x86-64-v3", "x86-64-v2", "x86-64")

# What code compiled with each -mcpu may use in numerical kernels.
PROCESSORS = {
    name: processor
    for names, processor in {
        "x86-64 core2": _X86_V1,
        "x86-64-v2 nehalem westmere": _X86_V2,
        "sandybridge ivybridge": _X86_V2.plus("avx"),
        "x86-64-v3 core-avx2 haswell broadwell skylake": _X86_V3,
        "alderlake raptorlake meteorlake": _X86_V3.plus("avxvnni gfni"),
        "znver1 znver2 znver3": _X86_V3.plus("sse4a"),
        "x86-64-v4 skylake-avx512": _X86_V4,
        "cascadelake": _X86_V4.plus("avx512vnni"),
        "cooperlake": _X86_V4.plus("avx512bf16 avx512vnni"),
        "icelake-client icelake-server tigerlake rocketlake": _ICE_LAKE,
        "znver4": _ZEN_4,
        "znver5": _ZEN_4.plus("avxvnni"),
        "sapphirerapids emeraldrapids graniterapids": _SAPPHIRE_RAPIDS,
        "cortex-a53 cortex-a57 cortex-a72 cortex-a73": _ARM_V8,
        "cortex-a55 cortex-a76 cortex-a78 neoverse-n1 apple-m1": _ARM_V8_2,
        "apple-m2 apple-m3": _ARM_V8_2.plus("bf16 i8mm"),
        "neoverse-v1": _ARM_V8_2.plus("bf16 i8mm sve"),
        "neoverse-n2 neoverse-v2": _ARM_V8_2.plus("bf16 i8mm sve sve2"),
    }.items()
    for name in names.split()
}

_SPELT_ALIKE = """
    adx aes cldemote clflushopt clwb clzero cmov cx8 enqcmd fma4 fsgsbase fsrm fxsr invpcid lwp mmx
    movdir64b movdiri mwaitx pconfig pku rdpid rdpru rdseed rtm serialize sgx tbm tsxldtrk vaes
    vpclmulqdq waitpkg wbnoinvd xop xsave xsavec xsaveopt xsaves
    bti dit flagm mte sb sha2 sha3 sm4 sme sme2 ssbs
"""

# Linux's name for each feature that farcall detects, and LLVM's.
LINUX_FEATURES = {
    **{feature: feature for known in PROCESSORS.values() for feature in known.features},
    **{feature: feature for feature in _SPELT_ALIKE.split()},
    "3dnowprefetch": "prfchw",
    "abm": "lzcnt",
    "amx_bf16": "amx-bf16",
    "amx_fp16": "amx-fp16",
    "amx_int8": "amx-int8",
    "amx_tile": "amx-tile",
    "asimd": "neon",
    "asimddp": "dotprod",
    "asimdfhm": "fp16fml",
    "asimdhp": "fullfp16",
    "asimdrdm": "rdm",
    "atomics": "lse",
    "avx512_bf16": "avx512bf16",
    "avx512_bitalg": "avx512bitalg",
    "avx512_fp16": "avx512fp16",
    "avx512_vbmi2": "avx512vbmi2",
    "avx512_vnni": "avx512vnni",
    "avx512_vp2intersect": "avx512vp2intersect",
    "avx512_vpopcntdq": "avx512vpopcntdq",
    "avx_vnni": "avxvnni",
    "bmi1": "bmi",
    "crc32": "crc",
    "erms": "ermsb",
    "fcma": "complxnum",
    "fp": "fp-armv8",
    "fpu": "x87",
    "jscvt": "jsconv",
    "lahf_lm": "sahf",
    "lm": "64bit",
    "lrcpc": "rcpc",
    "pclmulqdq": "pclmul",
    "pni": "sse3",
    "rdrand": "rdrnd",
    "sha_ni": "sha",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "sveaes": "sve2-aes",
    "svebitperm": "sve2-bitperm",
    "svesha3": "sve2-sha3",
    "svesm4": "sve2-sm4",
    "user_shstk": "shstk",
}
# Features that Linux does not name, by one that always comes with them.
IMPLIED_FEATURES = {"sse4.2": "crc32", "avx512f": "evex512"}


def architecture_of(triple: str) -> str:
    name = triple.partition("-")[0].lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)
