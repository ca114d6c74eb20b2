import platform

import pytest

from farcall_vm.errors import InvalidArgument, NotFound
from farcall_vm.target import detect
from farcall_vm.target.detect import complete_target, describe_cpu, usable_cores
from farcall_vm.target.matching import cpu_features, explain_mismatch, select_target
from farcall_vm.target.target import Target

X86_INFO = """processor\t: 0
model name\t: Example CPU @ 2.00GHz
flags\t\t: fpu sse sse2 pni ssse3 fma cx16 sse4_1 sse4_2 movbe popcnt avx f16c abm bmi1 avx2 bmi2

processor\t: 1
"""
X86 = Target({"kind": "llvm", "num-cores": 8, **describe_cpu("AMD64", "linux-gnu", X86_INFO)})
ARM = Target({"kind": "llvm", **describe_cpu("arm64", "linux-gnu", "Features\t: fp asimd bf16")})
GPU = Target("cuda -arch=sm_90")


def test_describes_processors_in_llvm_spelling():
    assert X86.attrs["mtriple"] == "x86_64-linux-gnu"
    assert X86.attrs["mcpu"] == "x86-64-v3"
    assert X86.attrs["model"] == "Example CPU @ 2.00GHz"
    assert {"+sse3", "+sse4.2", "+lzcnt", "+bmi"} < set(X86.attrs["mattr"])
    assert ARM.attrs["mattr"] == ["+bf16", "+fp-armv8", "+neon"]
    assert ARM.keys == ["arm_cpu", "cpu"]


@pytest.mark.skipif(platform.system() != "Linux", reason="features are detected on Linux only")
def test_detected_features_agree_with_numpy():
    from numpy._core._multiarray_umath import __cpu_features__ as present

    detected = cpu_features(complete_target(Target("llvm")))
    for ours, numpys in {"avx2": "AVX2", "avx512f": "AVX512F", "neon": "ASIMD"}.items():
        assert (ours in detected) == present.get(numpys, False)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM reads x86's features itself")
def test_every_feature_that_llvm_finds_and_linux_names_is_detected():
    found = pytest.importorskip("llvmlite.binding").get_host_cpu_features()
    detected = cpu_features(complete_target(Target("llvm")))
    assert {"xsave", "crc32", "cmov", "64bit"} <= detected
    # Linux hides what it has switched off, such as shadow stacks.
    assert len({name for name in found if found[name]} - detected) <= len(detected) // 5
    assert [name for name in detected if not found.get(name, True)] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("llvm -mcpu=sapphirerapids", "this machine's CPU lacks: amx-bf16, "),
        ("llvm -mattr=+avx512f", "this machine's CPU lacks: avx512f$"),
        ("llvm -mtriple=aarch64-linux-gnu", "is for aarch64, but this machine is x86_64"),
        ("c -mcpu=cortex-a72", "is for aarch64"),
    ],
)
def test_a_cpu_that_this_machine_lacks_cannot_be_offered(monkeypatch, text, message):
    haswell = describe_cpu("x86_64", "linux-gnu", "flags: sse sse2 avx avx2")
    monkeypatch.setattr("farcall_vm.target.detect.this_cpu", lambda: haswell)
    assert "avx2" in cpu_features(complete_target(Target("llvm -mattr=+avx2,-avx512f,+unheard-of")))
    with pytest.raises(InvalidArgument, match=message):
        complete_target(Target(text))


def test_completion_keeps_what_is_given():
    target = complete_target(Target("llvm -num-cores=77 -model=mine -mcpu=native"))
    assert (target.attrs["num-cores"], target.attrs["model"]) == (77, "mine")
    assert target.attrs["mcpu"] != "native"
    assert complete_target(Target("llvm")).attrs["num-cores"] == usable_cores()
    assert complete_target(target) == target


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a/b", {"other/cpu.max": "100000 100000"}, 16),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        (
            "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "10000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
    ],
)
def test_cores_follow_affinity_and_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(detect.os, "sched_getaffinity", lambda _: range(16), raising=False)
    write_groups(tmp_path, membership, files)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("membership", "files", "memory"),
    [
        ("0::/", {"memory.max": "max"}, 1000),
        ("0::/a/b", {"a/memory.max": "300", "a/b/memory.max": "400"}, 300),
        ("5:memory:/docker/1", {"memory/memory.limit_in_bytes": "200"}, 200),
        ("5:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, 1000),
    ],
)
def test_memory_follows_the_limit(tmp_path, membership, files, memory):
    write_groups(tmp_path, membership, files)
    assert detect.usable_memory(1000, tmp_path) == memory


def write_groups(root, membership, files):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **contents}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text and text + "\n")


@pytest.mark.parametrize(
    ("wanted", "offered"),
    [
        ("c", X86),
        ("llvm -mcpu=haswell -mtriple=x86_64-pc-linux-gnu -opt-level=3", X86),
        ("llvm -mattr=+avx2,-avx512f", X86),
        ("llvm -mcpu=cascadelake", Target("llvm -mcpu=sapphirerapids")),
        ("raspberry-pi/4b-aarch64", ARM),
        ("cuda", GPU),
        ("cuda -arch=sm_80", GPU),
        ("cuda -arch=sm_90a", GPU),
    ],
)
def test_a_capable_device_matches(wanted, offered):
    assert explain_mismatch(Target(wanted), offered) is None


@pytest.mark.parametrize(
    ("wanted", "offered", "named"),
    [
        ("cuda", X86, "needs a cuda device"),
        ("llvm -mtriple=aarch64-linux-gnu", X86, "aarch64 architecture"),
        ("llvm -mcpu=haswell", ARM, "x86_64 architecture"),
        ("llvm -mattr=+avx2,+avx512f", X86, "lacks: avx512f"),
        ("aws/cpu/c5.large", X86, "avx512bw"),
        ("llvm -mcpu=z15", X86, "z15"),
        ("cuda -arch=sm_100", GPU, "sm_100"),
        ("cuda -arch=sm_90a", Target("cuda -arch=sm_100"), "sm_90a"),
        ("cuda -host='llvm -mattr=+sve'", Target(GPU, host=ARM), "host that needs.*sve"),
    ],
)
def test_a_mismatch_names_what_is_lacking(wanted, offered, named):
    reason = explain_mismatch(Target(wanted), offered)
    assert all(part in reason for part in named.split(".*"))


def test_selection():
    offered = [X86, GPU, ARM, Target("llvm -tag=spare")]
    assert select_target(None, offered) == (0, X86)
    assert select_target("cuda:0", offered) == (1, GPU)
    assert select_target("llvm:1", offered) == (2, ARM)
    assert select_target({"kind": "llvm", "mattr": ["+neon"]}, offered) == (2, ARM)
    assert select_target("llvm -tag=spare", offered)[0] == 3


def test_a_listed_target_selects_itself():
    offered = [X86, Target({**X86.export(), "num-cores": 16})]
    assert select_target(offered[1], offered) == (1, offered[1])


def test_a_request_chooses_libraries_and_fewer_cores():
    _, chosen = select_target("llvm:0 -libs=openvino -num-cores=2", [X86])
    assert chosen == Target({**X86.export(), "libs": ["openvino"], "num-cores": 2})
    assert select_target("llvm -num-cores=99", [X86]) == (0, X86)


@pytest.mark.parametrize("asked", ["cuda", "llvm:2", "llvm -mattr=+sve"])
def test_a_failed_selection_lists_the_targets(asked):
    with pytest.raises(NotFound, match=r"llvm:0 \(x86_64, Example CPU.*llvm:1 \(aarch64") as caught:
        select_target(asked, [X86, ARM])
    assert ("lacks: sve" in str(caught.value)) == ("sve" in asked)
