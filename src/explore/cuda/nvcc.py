"""nvcc, for a whole CUDA file with its host code and real headers. It runs without a GPU."""

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from explore import files, packages
from explore.cuda import nvrtc
from explore.cuda.nvrtc import Output
from explore.cuda.sources import Sources, from_file
from explore.errors import InputError
from explore.running.progress import progress

MAX_SECONDS = 900
_FLAGS = ("-ptx", "-x=cu", "--extended-lambda", "--expt-relaxed-constexpr")
# torch's headers name these types of NVIDIA's libraries, which no kernel uses and which take
# gigabytes to install. The libraries' own headers come first where they are installed.
_LIBRARY_TYPES = {
    "cublas_v2.h": "typedef struct cublasContext* cublasHandle_t; enum cublasStatus_t {};",
    "cublasLt.h": "typedef struct cublasLtContext* cublasLtHandle_t;",
    "cusparse.h": "typedef struct cusparseContext* cusparseHandle_t; enum cusparseStatus_t {};",
    "cusolverDn.h": "typedef struct cusolverDnContext* cusolverDnHandle_t;",
    "cusolver_common.h": "enum cusolverStatus_t {};",
}
_CHOSEN = "explore_chosen_kernel"
NAME_FILE = "the kernel's name"  # where the compiler puts an error in that name


def _program() -> str | None:
    """From NVIDIA's wheels, or else from a toolkit."""
    folders = [*sys.path, f"{sys.prefix}/nvcc"]  # on a GPU host, the Makefile keeps them apart
    wheels = [file for entry in folders for file in Path(entry).glob("nvidia/cu*/bin/nvcc")]
    installed = [file for file in [*wheels, nvrtc.toolkit() / "bin/nvcc"] if file.is_file()]
    return str(installed[0].resolve()) if installed else shutil.which("nvcc")


def absent() -> str | None:
    """If nvcc cannot run, a sentence on what to install."""
    if not _program():
        return f"nvcc is not installed. On Linux, run: {packages.install_command([], 'nvcc')}"
    if not shutil.which(os.environ.get("NVCC_CCBIN", "g++")):
        return "nvcc needs a C++ compiler. Install g++, or name another in NVCC_CCBIN."
    return None


def run(sources: Sources, options: Sequence[str], kernel: str | None) -> Output:
    """Compile, unless the cache has the output for these very contents of every file."""
    text = sources.text
    if kernel:  # taking its address instantiates a template, and gives its mangled name
        text += "\n\n" + from_file(NAME_FILE, f"__device__ auto {_CHOSEN} = &{kernel};\n")
    # nvcc splits an argument at commas and hands it to a shell, so macros go in as text.
    macros = [flag[2:].partition("=") for flag in options if re.match(r"-D\w", flag)]
    head = "".join(f"#define {name} {value if given else 1}\n" for name, given, value in macros)
    flags = [flag for flag in options if not re.match(r"-D\w", flag)]
    if odd := [str(each) for each in sources.folders if re.search(r'[$`,"\\]', str(each))]:
        raise InputError(f'nvcc cannot search {odd[0]}, whose name has one of $ ` , " and \\.')
    command = [str(_program()), *_FLAGS, *flags, *(f"-I{each}" for each in sources.folders)]
    if re.search(r'#\s*include\s*[<"](?:torch|ATen|c10)/', sources.whole):
        command += _torch_flags()
    settings = {name: value for name, value in os.environ.items() if name.startswith("NVCC_")}
    described = repr([command, Path(command[0]).stat().st_mtime, settings, sources, head, text])
    key = hashlib.sha256(ascii(described).encode()).hexdigest()
    stored = packages.cache_folder() / "ptx" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, LookupError):
        entry = json.loads(stored.read_bytes())
        if _digest(entry["headers"]) == entry["digest"]:
            return Output(*entry["output"])
    output, headers = _compile(command, sources.main, head, text)
    if output.ptx:
        with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
            stored.parent.mkdir(parents=True, exist_ok=True)
            entry = {"headers": headers, "digest": _digest(headers), "output": output}
            files.write_atomically(stored, json.dumps(entry))
    return output


def _digest(paths: Sequence[str]) -> str:
    return hashlib.sha256(b"\0".join(Path(path).read_bytes() for path in paths)).hexdigest()


def _torch_flags() -> list[str]:
    if not (torch := importlib.util.find_spec("torch")) or not torch.origin:
        return []
    # conda keeps torch's headers in the environment's own include folder.
    roots = [Path(torch.origin).with_name("include"), Path(sys.prefix, "include")]
    folders = [root / part for root in roots for part in ("", "torch/csrc/api/include")]
    folders.append(Path(sysconfig.get_path("include")))
    defines = ["-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", "-DTORCH_EXTENSION_NAME=extension"]
    return [*defines, *(f"-isystem={each}" for each in folders), "-Xcompiler=-idirafter,libraries"]


def _compile(command: list[str], main: str, head: str, text: str) -> tuple[Output, list[str]]:
    """The output, and every header that was read."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        (folder / "libraries").mkdir()
        for name, types in _LIBRARY_TYPES.items():
            (folder / "libraries" / name).write_text(f"#pragma once\n{types}\n")
        (folder / "macros.h").write_text(head, "utf-8", "replace")
        (folder / "explore_main.cu").write_text(from_file(main, text), "utf-8", "replace")
        # The host compiler reads the macros before CUDA's own headers, as it would -D.
        names = ["-Xcompiler=-include,macros.h", "-MD", "-MF=headers.d", "-o=out.ptx"]

        def read(name: str) -> str:
            raw = (folder / name).read_bytes() if (folder / name).exists() else b""
            return files.decode(raw, "replace").replace(f"{folder}/", "")

        if not _wait([*command, *names, "explore_main.cu"], folder, main):
            return Output("", read("log")), []
        log, ptx, rule = read("log"), read("out.ptx"), read("headers.d")
    headers = [path.replace("\\ ", " ") for path in re.findall(r"(?<=\s)/(?:\\ |\S)+", rule)]
    chosen = re.search(rf"(?m)^.*\b{_CHOSEN} = ([\w$]+);", ptx)
    if chosen:
        ptx = ptx.replace(chosen[0], "")
    # Only drivers since 580 load PTX 9, and nothing for an H100 or older needs it.
    ptx = re.sub(r"\.version 9\.\d+(?=\s+\.target sm_\d\d\D)", ".version 8.7", ptx, count=1)
    return Output(ptx, log, chosen[1] if chosen else ""), headers


def _wait(command: list[str], folder: Path, main: str) -> bool:
    """Run nvcc in `folder`, with its messages in the file `log`, and say whether it succeeded."""
    environment = os.environ | {"TMPDIR": str(folder), "LC_ALL": "C"}
    label = f"nvcc compiles {main}, seconds"
    with (folder / "log").open("wb") as log, progress(label, MAX_SECONDS) as one_second:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=log, process_group=0
        )
        try:
            for _ in range(MAX_SECONDS):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(1) == 0
                one_second()
            raise InputError(f"nvcc did not finish in {MAX_SECONDS} seconds.")
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # the work is done by its children
                process.wait()
