"""The calls into LLVM itself. It is imported only when something is compiled."""

from functools import cache
from typing import Any

import llvmlite

from refuse.concurrency import LLVM_LOCK

VERSION = f"llvmlite {llvmlite.__version__}"  # each release bundles one LLVM


@cache
def binding() -> Any:
    with LLVM_LOCK:  # or a forked child could inherit half an import
        import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if llvm.llvm_version_info[0] == 22:  # an option that LLVM does not know ends the process
        # Its strength reduction would search a whole block for poison, at every address in it.
        # We mark no sum as free of overflow, so there is none to find.
        llvm.set_option("refuse", "-enable-poison-reuse-guard=false")
    return llvm


def parse(text: str, machine: Any) -> Any:
    """Verified always: LLVM aborts or hangs on some invalid modules, where this raises."""
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    module = binding().parse_assembly(header + text)
    module.verify()
    return module


def optimise(module: Any, machine: Any) -> None:
    """Put variables in registers and tidy up. Kernel IR has done the vectorising and hoisting."""
    llvm = binding()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    manager = llvm.create_new_module_pass_manager()
    manager.add_sroa_pass()
    manager.add_instruction_combine_pass()
    manager.add_simplify_cfg_pass()
    manager.run(module, builder)
    llvm.newpassmanagers.NewPassManager._dispose(manager)  # llvmlite would leak it
    manager.detach()
