"""Counts the machine instructions that an H100 spends on each element of a large leaf.

In the time that it takes to move one byte, an H100 can issue ten instructions: 132 cores of 128
lanes at 1.98 GHz, against 3.35 TB/s. A kernel with more than that cannot run at memory speed. The
counts give a lower bound on time. Real kernels stall, and bit operations run at half the rate.
"""

import math
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

INSTRUCTIONS_PER_BYTE = 10
_TOOLS = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")  # From the extra `h100`.
_ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}  # Or else 4.


class Pass(NamedTuple):
    """One kernel that goes over the whole leaf. The counts are for each element."""

    moved: float  # Bytes.
    instructions: float
    narrowest_load: int  # In bytes.

    @property
    def bound(self) -> float:
        """The least time that it takes, as the bytes that could be moved in that time."""
        return max(self.moved, self.instructions / INSTRUCTIONS_PER_BYTE)


def count_pass(dump: Path, fusion: str, moved: float, elements: int) -> Pass:
    """Counts the kernel of one fusion, from the folder into which XLA dumped its program."""
    kernel = fusion.replace(".", "_")
    listing = disassemble(next(x for x in dump.glob("*.ptx") if f" {kernel}(" in x.read_text()))
    if opcodes := reading_loop(listing):
        # One turn of the loop serves as many elements as its loads and stores have bytes for.
        served = sum(_bytes_of(x) for x in opcodes if x.startswith(("LDG", "STG"))) / moved
    else:
        opcodes = [x for x in _OPCODE.findall(listing) if x != "NOP"]
        (launches,) = dump.glob("*.thunk_sequence.txt")
        # The numbers of blocks and of threads in a block. Releases of XLA differ in the brackets.
        sizes = rf"\b{kernel}(?![\w.]).*?: [\[{{]([\d, ]+).*?: [\[{{]([\d, ]+)"
        grid = ",".join(re.findall(sizes, launches.read_text())[0])
        served = elements / math.prod(map(int, grid.split(",")))
    return Pass(moved, len(opcodes) / served, min(_bytes_of(x) for x in opcodes if "LDG" in x))


def tools() -> list[str]:
    """NVIDIA's assembler and disassembler, from the extra `h100` or else from the path."""
    found = [shutil.which(x, path=_TOOLS) or shutil.which(x) for x in ("ptxas", "nvdisasm")]
    if None in found:
        raise FileNotFoundError('This needs ptxas and nvdisasm. Run `pip install ".[h100]"`.')
    return list(map(str, found))


def disassemble(ptx: Path) -> str:
    ptxas, nvdisasm = tools()
    with tempfile.NamedTemporaryFile() as binary:
        subprocess.run([ptxas, "-arch=sm_90a", "-o", binary.name, ptx], check=True)
        return subprocess.check_output([nvdisasm, "-c", binary.name], text=True)


_OPCODE = re.compile(r"/\*[0-9a-f]+\*/\s+(?:@\S+ )?([A-Z][\w.]*)")


def reading_loop(listing: str) -> list[str]:
    """The opcodes of the first loop that reads memory. Empty if there is no such loop."""
    for jump in re.finditer(r"BRA .*(\.L_x_\d+)", listing):
        opcodes = _OPCODE.findall(listing, listing.index(f"{jump[1]}:"), jump.end())
        if any(x.startswith("LDG") for x in opcodes):
            return opcodes
    return []


def _bytes_of(opcode: str) -> int:
    return next((_ACCESS_BYTES[x] for x in opcode.split(".") if x in _ACCESS_BYTES), 4)
