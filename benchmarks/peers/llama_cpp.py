"""llama.cpp's own batched benchmark, on a model that its own tools convert."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

TOOLS = "llama-batched-bench", "llama-quantize", "convert_hf_to_gguf.py"
FORMATS = {"fp32": "F32", "int4": "Q4_0"}


def missing() -> list[str]:
    return [tool for tool in TOOLS if not shutil.which(tool)]


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[-2000:]}")
    return done.stdout


def convert(source: str, precision: str, folder: Path) -> Path:
    """The model of a Hugging Face folder, as a file that is kept in `folder`."""
    path, draft = folder / f"{FORMATS[precision]}.gguf", folder / "draft.gguf"
    if not path.exists():
        if precision == "fp32":
            script = Path(shutil.which("convert_hf_to_gguf.py")).resolve()
            _run(sys.executable, script, source, "--outtype", "f32", "--outfile", draft)
        else:
            _run("llama-quantize", convert(source, "fp32", folder), draft, FORMATS[precision])
        draft.replace(path)
    return path


def seconds(model: Path, threads: int, users: int, prompt: int, count: int) -> float:
    """By its own clock, after its warm-up: all prompts at once, then `count` steps of the batch."""
    options = {"-m": model, "-t": threads, "-npl": users, "-npp": prompt, "-ntg": count}
    options |= {"-c": users * (prompt + count), "--output-format": "jsonl"}
    output = _run("llama-batched-bench", *(word for pair in options.items() for word in pair))
    return json.loads(output[output.index("{") : output.rindex("}") + 1])["t"]
