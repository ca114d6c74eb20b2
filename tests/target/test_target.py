import copy
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farcall_protos.v1 import target_pb2
from farcall_vm.errors import InvalidArgument
from farcall_vm.objects.registry import type_key
from farcall_vm.target.messages import target_from_proto, target_to_proto
from farcall_vm.target.tags import TAGS
from farcall_vm.target.target import Target

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())

# Where farcall departs from TVM on purpose, as docs/targets.md lists.
MERE_SPACING = {' {"kind": "c"}': "c", "c\t-mcpu=a": "c -mcpu=a"}
JUNK = ["llvm -mcpu=generic -num-cores=4x -model"]


def test_matches_what_tvm_recorded():
    assert len(RECORDED["targets"]) > 40
    for case in RECORDED["targets"]:
        text, host = case["input"], case.get("host")
        if isinstance(text, str) and text in MERE_SPACING:
            assert Target(text) == Target(MERE_SPACING[text])
        elif case.get("error") or text in JUNK:
            with pytest.raises(InvalidArgument):
                Target(text, host)
        else:
            target, local = Target(text, host), case.get("machine_dependent")
            assert target.export() == {k: v for k, v in case["export"].items() if k != local}
            assert target.keys == case["keys"]
            assert local or str(target) == case["str"].rstrip()


def test_equality_matches_tvm_except_that_the_kind_counts():
    for case in RECORDED["equality"]:
        a, b = Target(case["a"]), Target(case["b"])
        equal = case["structural_equal"] and a.kind == b.kind
        assert (a == b) == equal
        assert (len({a, b}) == 1) == equal


def test_fields():
    target = Target("llvm -libs=a,b,a -num-cores 3 -fast-math -tag=t -device=d", host="c")
    assert (target.kind, target.tag, target.keys) == ("llvm", "t", ["d", "cpu"])
    assert target.attrs == {
        "device": "d",
        "fast-math": True,
        "libs": ["a", "b", "a"],
        "num-cores": 3,
    }
    assert target.libs == {"a", "b"}
    assert target.host == Target("c")
    assert (target.get_attr("num-cores"), target.get_attr("mcpu", "none")) == (3, "none")
    assert str(target) == "llvm -keys=d,cpu -device=d -fast-math=1 -libs=a,b,a -num-cores=3"
    assert "tag='t'" in target.debug_string()
    assert "host=Target(kind='c'" in target.debug_string()
    assert type_key(target) == "Target"


def test_cannot_be_changed_through_what_it_returns():
    target = Target("c -libs=a")
    target.keys.append("x")
    target.attrs["libs"].append("x")
    target.export()["libs"].append("x")
    with pytest.raises(AttributeError):
        target.kind = "cuda"
    assert target == Target("c -libs=a") == copy.deepcopy(target)


@pytest.mark.parametrize(
    "spelling",
    [
        "llvm -mattr=+a,+b -num-cores=2",
        "\ufeff  llvm\t--num-cores 2\r\n -mattr='+a, +b'\n",
        '\n{"kind": "llvm", "num-cores": 2, "mattr": ["+a", "+b"]}\r\n',
        {"mattr": ("+a", "+b"), "kind": "llvm", "num-cores": 2, "from_device": 0},
    ],
)
def test_spellings_agree(spelling):
    expected = {"kind": "llvm", "tag": "", "keys": ["cpu"], "mattr": ["+a", "+b"], "num-cores": 2}
    assert Target(spelling).export() == expected


def nested_hosts(depth):
    config = {"kind": "c"}
    for _ in range(depth):
        config = {"kind": "c", "host": config}
    return config


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        (" ", "cannot be empty"),
        ("opencl", "the kinds are llvm, c, cuda"),
        ("llvm -cores=2", "no attribute 'cores'.*num-cores"),
        ("llvm -num-cores=4x", "32-bit integer, not '4x'"),
        ("llvm -num-cores=0", "at least 1"),
        ("llvm -model", "needs a value"),
        ("llvm -model=", "-name=value"),
        ("llvm -model='open", "unclosed quote"),
        ("llvm -model=\ud800", "Unicode"),
        ("llvm -mcpu=a -mcpu=a", "twice"),
        ("cuda -arch=sm_", "sm_80"),
        ("nvidia/nvidia-t4 -libs=cudnn", "takes no options"),
        ('{"kind": "c", "kind": "llvm"}', "twice"),
        ('{"kind": "c"', "must be JSON"),
        ({"kind": ["c"]}, "not a kind"),
        ({"kind": "c", "libs": [1]}, "libs item must be a string"),
        ({"kind": "c", "host": 3}, "not int"),
        pytest.param(nested_hosts(5000), "limit of 16", id="hosts"),
        pytest.param("c" + " " * 70000, "limit is 65536", id="long"),
    ],
)
def test_refuses_bad_input_with_the_cause(spelling, message):
    with pytest.raises(InvalidArgument, match=message):
        Target(spelling)


@pytest.mark.parametrize("tag", TAGS)
def test_tags_survive_every_form(tag):
    target = Target(tag)
    assert target.tag == ""
    assert Target(target.export()) == Target(json.dumps(target.export())) == target
    assert target_from_proto(target_to_proto(target)) == target


def test_a_message_cannot_replace_a_field_with_an_attribute():
    message = target_pb2.Target(kind="c", attrs=[{"name": "kind", "text": "llvm"}])
    with pytest.raises(InvalidArgument, match="repeated"):
        target_from_proto(message)


awkward = st.text("a ',\\=-\"\té", min_size=1, max_size=8).filter(lambda s: s == s.strip())


@given(model=awkward, libs=st.lists(awkward, min_size=1, max_size=3), flag=st.booleans())
def test_text_and_message_round_trip(model, libs, flag):
    target = Target({"kind": "llvm", "model": model, "libs": libs, "fast-math": flag})
    assert Target(str(target)) == target
    assert target_from_proto(target_to_proto(target)).export() == target.export()


@given(st.lists(st.sampled_from([*" '\\,=-{1", " -host=", " -libs=", " -opt-level", "c", "llvm"])))
def test_any_text_is_a_target_or_a_clear_error(pieces):
    try:
        target = Target("llvm" + "".join(pieces))
    except InvalidArgument as error:
        assert "Target" in str(error)
    else:
        assert Target(target.export()) == target
