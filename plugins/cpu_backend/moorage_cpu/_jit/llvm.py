"""The only module that loads LLVM. A process that finds all its code cached never imports it."""

import os
import platform
import threading

import llvmlite.binding as llvm

from moorage_cpu._jit.targets import Target

# A process has one LLVM, and a child forked while another thread is inside it could never enter.
_INSIDE = threading.RLock()
os.register_at_fork(
    before=_INSIDE.acquire, after_in_parent=_INSIDE.release, after_in_child=_INSIDE.release
)


def assemble(text: str, target: Target) -> bytes:
    """An ELF object file for a module of LLVM's assembly language."""
    with _INSIDE:
        return _assemble(text, target)


def _assemble(text: str, target: Target) -> bytes:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    if target.machine != platform.machine():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # Atomics are inlined because the C library does not export the out-of-line ones.
    features = "+neon,-outline-atomics" if target.machine == "aarch64" else ""
    if target.dot:
        features = f"{features},+{target.dot}".lstrip(",")
    family = llvm.Target.from_triple(target.triple)
    with (
        family.create_target_machine(
            target.cpu, features, opt=2, reloc="pic", codemodel="small"
        ) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple = target.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        _optimise(module, machine)
        return bytes(machine.emit_object(module))


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Kernels are vectorised and unrolled as written, so a few cheap passes are enough."""
    with (
        llvm.create_pipeline_tuning_options(speed_level=1) as tuning,
        llvm.create_pass_builder(machine, tuning) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.run(module, builder)
