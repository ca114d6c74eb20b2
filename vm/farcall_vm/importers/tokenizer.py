"""Hugging Face's tokenizer.json as an executable. Importing one does not need `tokenizers`."""

import json
from contextlib import suppress

from farcall_vm.building.builder import Builder
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import CompiledKernel, Executable
from farcall_vm.engines.tokenizer import SIGNATURES, parse
from farcall_vm.errors import InvalidExecutable, Unavailable
from farcall_vm.formats.fasm.signatures import parse_signature


def import_tokenizer(data: memoryview) -> Executable:
    """An executable with the functions in `SIGNATURES`, whose default entry is `encode`."""
    code = Blob(_compact(data))
    with suppress(Unavailable):  # Without the library, the server's load finds the other faults.
        parse(code)
    builder = Builder()
    for name, text in SIGNATURES.items():
        signature = parse_signature(text)
        kernel = CompiledKernel("tokenizer", code, symbol=name)
        builder.add_kernel(name, kernel, [spec.name for spec in signature.inputs], signature)
    return builder.build("encode")


def _compact(data: memoryview) -> bytes:
    """UTF-8 with no spacing, so that the digest does not depend on how the file was saved."""
    try:
        contents = json.loads(bytes(data))
        text = json.dumps(contents, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        compact = text.encode()
    except (ValueError, RecursionError) as error:
        raise InvalidExecutable(f"the file is not valid JSON: {error}") from None
    model = contents.get("model") if isinstance(contents, dict) else None
    if not (isinstance(model, dict) and "vocab" in model):
        raise InvalidExecutable(
            'the file is no tokenizer, since it has no "model" with a "vocab"; '
            "of a model's JSON files, farcall reads only tokenizer.json"
        )
    return compact
