"""Runs the LLVM IR of a GPU kernel on the host. `threads.cpp` has the threads and the guards."""

import ctypes
import re
from functools import cache

import llvmlite.binding as llvm

from tests.devices.mock.libraries import built

ILLEGAL_ADDRESS, DIVERGENCE = 1, 2
_STAND_INS = {
    "llvm.nvvm.read.ptx.sreg.ctaid.x": "emulated_block",
    "llvm.nvvm.barrier0": "emulated_barrier",
    "llvm.nvvm.shfl.sync.bfly.i32": "emulated_shuffle",
}


@cache
def _threads():
    library = built("threads.cpp", "-O1", "-U_FORTIFY_SOURCE")
    for name in (*_STAND_INS.values(), "emulated_shared", "emulated_thread"):
        llvm.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)
    return library


def _for_the_host(text):
    """The same instructions. Only the GPU's intrinsics and the way to the parameters differ."""
    for intrinsic, stand_in in _STAND_INS.items():
        text = text.replace(f"@{intrinsic}(", f"@{stand_in}(")
    text = text.replace('asm sideeffect "mov.u32 $0, %tid.x;", "=r"', "@emulated_thread")
    text = re.sub(r'call .* "mov.b64 \$0, \$1;", "=l,l"\((.*)\)', r"freeze \1", text)
    # For x86, LLVM may fold a plain load into a wider instruction, which reads past the number.
    text = text.replace(" = load ", " = load volatile ")
    declared = "declare ptr addrspace(3) @emulated_shared()\ndeclare i32 @emulated_thread()"
    text = re.sub(r"^@shared = .*", declared, text, flags=re.M)
    text = re.sub(r"^(!nvvm|!\d+ = !{ptr).*", "", text.replace("@shared", "%shared"), flags=re.M)
    heading = re.search(r"define ptx_kernel void @\w+\((.*)\) nounwind {\n(\w+:)", text)
    parameters = [each.rpartition(" ") for each in heading[1].split(", ") if each]
    lines = ["define void @entry(ptr %words) nounwind {", heading[2]]
    for i, (kind, _, name) in enumerate(parameters):
        lines.append(f"%word{i} = getelementptr i64, ptr %words, i64 {i}")
        lines.append(f"{name} = load {kind}, ptr %word{i}")
    lines.append("%shared = call ptr addrspace(3) @emulated_shared()")
    return text.replace(heading[0], "\n".join(lines)), [kind for kind, *_ in parameters]


class HostKernel:
    def __init__(self, text):
        _threads()
        text, kinds = _for_the_host(text)
        self.is_pointer = [kind.startswith("ptr") for kind in kinds]
        # Without wide accesses, each tensor can end exactly where its guard begins.
        self._alignment = 16 if re.search(r"(load|store) <.*addrspace\(1\)", text) else 1
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=0
        )
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
        self._engine.finalize_object()
        self._entry = self._engine.get_function_address("entry")

    def run(self, blocks, threads, shared_bytes, words, allocations, seed):
        """`allocations` has the start and size of the memory behind each word, or None."""
        distinct = [*dict.fromkeys(filter(None, allocations))]
        owners = [distinct.index(each) if each else -1 for each in allocations]

        def array(kind, values):
            return (kind * len(values))(*values)

        return _threads().run_grid(
            *(ctypes.c_void_p(self._entry), blocks, threads, ctypes.c_size_t(shared_bytes)),
            *(array(ctypes.c_uint64, words), len(words), array(ctypes.c_int, owners)),
            *(array(ctypes.c_uint64, [each[i] for each in distinct]) for i in range(2)),
            *(len(distinct), ctypes.c_size_t(self._alignment), seed),
        )
