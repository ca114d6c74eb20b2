import onnx
import pytest

from tests.support.onnx_cases import all_cases, check_case, engine_passes, find_case

# Cases by the module that makes them: one or more for each kind of value.
SAMPLE = [
    ("add", "add_bcast"),
    ("cast", "cast_BFLOAT16_to_FLOAT"),
    ("cast", "cast_FLOAT_to_BFLOAT16"),
    ("cast", "cast_FLOAT8E4M3FN_to_FLOAT16"),
    ("cast", "cast_FLOAT_to_FLOAT8E5M2FNUZ"),
    ("cast", "cast_INT4_to_INT8"),
    ("clip", "clip_default_max"),
    ("constant", "constant"),
    ("identity", "identity_opt"),
    ("if_", "if_opt"),
    ("loop", "loop13_seq"),
    ("loop", "loop16_seq_none"),
    ("reducesum", "reduce_sum_empty_set"),
    ("sequenceinsert", "sequence_insert_at_front"),
    ("string_concat", "string_concat_utf8"),
    ("string_split", "string_split_empty_tensor"),
    ("unique", "unique_sorted_with_axis"),
]


def check_through(session, case, folder):
    onnx.save(case.model, folder / f"{case.name}.onnx")
    vm = session.load(folder / f"{case.name}.onnx")
    several = len(case.model.graph.output) > 1
    check_case(case, lambda feed: list(vm(**feed)) if several else [vm(**feed)])


@pytest.mark.parametrize(("module", "name"), SAMPLE)
def test_a_sample_of_node_cases(session, tmp_path, module, name):
    check_through(session, find_case(module, name), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("remote", ["grpc"], indirect=True)
def test_every_node_case_that_onnx_runtime_passes(remote, tmp_path):
    """Run with -s for the count in docs/models.md."""
    cases = all_cases()
    passing = list(filter(engine_passes, cases))
    failures = {}
    for case in passing:
        try:
            check_through(remote, case, tmp_path)
        except Exception as error:
            failures[case.name] = error
    print(f"{len(cases)} cases, {len(passing)} pass in process, {len(failures)} of those fail here")
    assert len(passing) > 1000
    assert not failures
