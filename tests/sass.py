"""Finds one kind of wrong machine code without running it.

ptxas 12.8 may lose the descriptor of a wgmma operand, if another operand with another swizzle had the same
place in shared memory. The code then builds it from a uniform register that nothing has written.
"""

import re
import subprocess
import tempfile

import triton

INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*) (.*?);", re.MULTILINE)


def disassembled(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def unset_uniform_reads(sass):
    """The instructions that read a uniform register before any instruction has written it."""
    written, found = set(), []
    for name, operands in INSTRUCTION.findall(sass):
        target = re.match(r"(?:U?P\w+, )?UR(\d+)", operands)
        read = set(map(int, re.findall(r"UR(\d+)", operands[target.end() if target else 0 :])))
        # A wgmma reads B's pair of registers, and before it A's, unless A is held by the threads.
        if descriptors := re.search(r"gdesc\[UR(\d+)", operands):
            first = int(descriptors[1])
            in_registers = operands.split(", ")[1].startswith("R")
            read = set(range(first + 2 * in_registers, first + 4))
        if read - written:
            found.append(f"{name} {operands}".strip())
        if target:
            width = 2 if re.search(r"\.64|WIDE", name) else 1
            written.update(range(int(target[1]), int(target[1]) + width))
    return found
