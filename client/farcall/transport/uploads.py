"""Sending a server the blobs that it lacks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile

from farcall.transport.channels import Endpoint
from farcall.transport.connection import Progress
from farcall.transport.interruption import INTERRUPTION
from farcall_protos.v1.service_pb2 import BlobInfo, FindMissingBlobsRequest, UploadBlobRequest
from farcall_session.frames import CHUNK_SIZE
from farcall_vm.bytecode.blobs import Blob


def upload_missing(
    endpoint: Endpoint, blobs: Mapping[str, Blob], progress: Progress | None
) -> bool:
    listing = [BlobInfo(digest=digest, size=blob.size) for digest, blob in blobs.items()]
    missing = endpoint.call("FindMissingBlobs", FindMissingBlobsRequest(blobs=listing)).digests
    sent, total = 0, sum(blobs[digest].size for digest in missing)

    def count(size: int) -> None:
        nonlocal sent
        sent += size
        if progress is not None:
            progress(sent, total)

    interruption = INTERRUPTION.get()

    def is_wanted(_: UploadBlobRequest) -> bool:
        """The server refuses a blob that ends early."""
        return interruption is None or not interruption.happened

    for digest in missing:
        endpoint.call("UploadBlob", takewhile(is_wanted, blob_messages(blobs[digest], count)))
    return bool(missing)


def blob_messages(blob: Blob, count: Callable[[int], None]) -> Iterator[UploadBlobRequest]:
    yield UploadBlobRequest(blob=BlobInfo(digest=blob.digest, size=blob.size))
    for start in range(0, blob.size, CHUNK_SIZE):
        chunk = bytes(blob.data[start : start + CHUNK_SIZE])
        yield UploadBlobRequest(chunk=chunk)
        count(len(chunk))


@contextmanager
def progress_bar(shown: bool) -> Iterator[Progress | None]:
    """Draws on standard error, and only if something is uploaded."""
    if not shown:
        yield None
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    bar = progress.Progress("uploading", *columns, console=console.Console(stderr=True))
    task = bar.add_task("")

    def update(sent: int, total: int) -> None:
        bar.update(task, completed=sent, total=total)
        bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
