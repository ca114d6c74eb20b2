"""Programs written against a release keep working, so a name is added here and never removed."""

import farcall

NAMES = """
    ADT Builder Executable Instruction ShapeTuple Target VirtualDevice
    assemble from_torch load packed padded register_func script
    Session TLS aio connect launch local
    Function Future Machine Model ModelInfo Profile Stream Timings
    RemoteClosure RemoteTensor RemoteTuple RemoteValue
    Pool Replicas meta_schedule_runner replicas
    Error Cancelled ExecutionError InvalidArgument InvalidExecutable NotFound PermissionDenied
    ResourceExhausted Timeout Unavailable __version__
"""


def test_the_public_names():
    assert sorted(farcall.__all__) == sorted(NAMES.split())
    assert all(hasattr(farcall, name) for name in farcall.__all__)
