"""Whether a device has what a Target asks for, and which of several devices to use."""

import re
from collections.abc import Iterator, Sequence

from farcall_vm.errors import NotFound
from farcall_vm.target.kinds import CPU
from farcall_vm.target.processors import PROCESSORS, architecture_of
from farcall_vm.target.target import Target, TargetLike


def explain_mismatch(wanted: Target, offered: Target) -> str | None:
    """What `wanted` needs and the device `offered` lacks, or None when it would run there."""
    if wanted.device_type != offered.device_type:
        return f"needs a {_device_name(wanted)} device, but this one is {_device_name(offered)}"
    explain = _cpu_mismatches if wanted.device_type == CPU else _gpu_mismatches
    if reason := next(explain(wanted, offered), None):
        return reason
    if wanted.host and offered.host and (reason := explain_mismatch(wanted.host, offered.host)):
        return f"has a host that {reason}"
    return None


def parse_request(request: TargetLike) -> tuple[Target, int | None]:
    """The Target that is asked for, and the index in a request such as "cuda:1"."""
    indexed = isinstance(request, str) and re.fullmatch(r"\s*(\w+):(\d{1,9})(\s.*)?", request, re.S)
    if not indexed:
        return Target(request), None
    return Target(indexed[1] + (indexed[3] or "")), int(indexed[2])


def select_target(request: TargetLike | None, offered: Sequence[Target]) -> tuple[int, Target]:
    """The position of the first device that suits `request`, and the Target to run with there.

    None asks for the first device, and "llvm:1" for the second of that kind.
    """
    if request is None:
        return 0, offered[0]
    wanted, index = parse_request(request)
    names = device_names(offered)
    positions = [i for i, target in enumerate(offered) if target.kind == wanted.kind]
    if index is not None:
        positions = positions[index:][:1]
    reasons = []
    # Devices may differ only in cores or libraries, so one that is named exactly comes first.
    for position in sorted(positions, key=lambda i: offered[i] != wanted):
        device = offered[position]
        reason = explain_mismatch(wanted, device) or _label_mismatch(wanted, device)
        if reason is None:
            return position, _narrowed(device, wanted)
        reasons.append(f" On {names[position]}, the request {reason}.")
    listing = ", ".join(map(_summary, names, offered))
    asked = request if isinstance(request, str) else str(wanted)
    raise NotFound(f"no Target matches {asked!r:.200}.{''.join(reasons)} The Targets are {listing}")


def device_names(targets: Sequence[Target]) -> list[str]:
    """The name that selects each device, such as "llvm:0"."""
    kinds = [target.kind for target in targets]
    return [f"{kind}:{kinds[:position].count(kind)}" for position, kind in enumerate(kinds)]


def cpu_features(target: Target) -> set[str]:
    """What the Target's -mcpu implies, changed by its -mattr."""
    processor = PROCESSORS.get(target.get_attr("mcpu"))
    features = set(processor.features if processor else ())
    for item in target.get_attr("mattr", ()):
        if item.startswith("-"):
            features.discard(item[1:])
        else:
            features.add(item.removeprefix("+"))
    return features


def _device_name(target: Target) -> str:
    overridden = "target_device_type" in target.attrs
    return f"type {target.device_type}" if overridden else target.kind


def architecture(target: Target) -> str | None:
    if triple := target.get_attr("mtriple"):
        return architecture_of(triple)
    processor = PROCESSORS.get(target.get_attr("mcpu"))
    return processor.architecture if processor else None


def _cpu_mismatches(wanted: Target, offered: Target) -> Iterator[str]:
    needed, present = architecture(wanted), architecture(offered)
    if needed and needed != present:
        yield f"needs the {needed} architecture, but the device's is {present or 'not stated'}"
    if missing := cpu_features(wanted) - cpu_features(offered):
        yield f"needs CPU features that the device lacks: {', '.join(sorted(missing))}"
    mcpu = wanted.get_attr("mcpu")
    if mcpu not in (None, "", "generic", "native", offered.get_attr("mcpu"), *PROCESSORS):
        yield f"needs the CPU {mcpu!r}, whose features are not known; name them with -mattr instead"


def _gpu_mismatches(wanted: Target, offered: Target) -> Iterator[str]:
    needed, present = wanted.get_attr("arch"), offered.get_attr("arch")
    if needed is None:
        return
    have, need = (int(re.sub(r"\D", "", arch)) for arch in (present or "0", needed))
    # Code for sm_90a runs on that generation only; code for sm_90 runs on later ones too.
    if have < need or (needed[-1].isalpha() and have != need):
        yield f"needs the {needed} architecture, but the device's is {present or 'not stated'}"


def _label_mismatch(wanted: Target, offered: Target) -> str | None:
    asked, given = wanted.export(), offered.export()
    for label in ("tag", "model", "device"):
        if asked.get(label) and asked[label] != given.get(label):
            return f"needs the {label} {asked[label]!r}, not {given.get(label, '')!r}"
    return None


def _narrowed(device: Target, wanted: Target) -> Target:
    config = device.export()
    if "libs" in wanted.attrs:
        config["libs"] = wanted.attrs["libs"]
    if cores := wanted.get_attr("num-cores"):
        config["num-cores"] = min(cores, config.get("num-cores", cores))
    return Target(config)


def _summary(name: str, target: Target) -> str:
    details = [architecture(target), *map(target.get_attr, ("model", "mcpu", "arch")), target.tag]
    return f"{name} ({', '.join(filter(None, details))})" if any(details) else name
