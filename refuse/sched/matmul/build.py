"""Building a matmul's kernels: a main loop with its epilogue, and split-K's final reduction."""

from dataclasses import replace

from refuse import ir
from refuse.dtypes import widened
from refuse.index import Div, Index, Var, variables_of
from refuse.ir import Element
from refuse.kernel.library import Address, LibraryCall, Matrix
from refuse.sched.common.accesses import traffic
from refuse.sched.decisions import Config
from refuse.sched.matmul.epilogue import Epilogue
from refuse.sched.matmul.fma import build_fma
from refuse.sched.matmul.mma import build_mma
from refuse.sched.matmul.problem import MatmulConfig
from refuse.sched.matmul.wgmma import build_wgmma
from refuse.sched.reduction.split import build_final
from refuse.sched.view import ScheduledKernel, SegmentView

MAIN_LOOPS = {"fma": build_fma, "mma": build_mma, "wgmma": build_wgmma}


def build_matmul(view: SegmentView, config: Config) -> list[ScheduledKernel]:
    if not isinstance(config, MatmulConfig):
        return [_library_call(view, config)]
    problem = config.problem
    epilogue = Epilogue(problem, config.parts)
    b = MAIN_LOOPS[config.main_loop](config, epilogue)
    moved = traffic(access for operand in problem.operands for access in operand.loads)
    if epilogue.workspaces:
        moved += sum(workspace.nbytes for workspace in epilogue.workspaces.values())
    else:
        moved += problem.pattern.traffic
    main = replace(
        view.finish(b, f"matmul ({config.main_loop})", config, moved),
        flops=2 * problem.k.extent * sum(product.size for product in problem.products),
        tensor_dtype=None if config.main_loop == "fma" else config.dtype,
    )
    return [main, build_final(view, config.final, epilogue.workspaces)] if config.final else [main]


def _library_call(view: SegmentView, config: Config) -> ScheduledKernel:
    (space,) = view.spaces
    node, b = space.root.node, view.builder(1, 1)
    assert isinstance(node, ir.Matmul)
    accesses, matrices = [], []
    for each in (node.a, node.b, node):
        axes = variables_of(each.shape)
        element = Element(each, tuple(var.index for var in axes))
        access = view.access(element) if each is node else view.loads(space, [element])[0]
        b.use(access.buffer, write=each is node)
        accesses.append(access)
        argument = b.kernel.buffers.index(access.buffer)
        matrices.append(Matrix(argument, each.shape, _as_address(access.address, axes)))
    return replace(
        view.finish(b, "blas", config, traffic(accesses)),
        stored={node},
        flops=2 * node.depth * node.size,
        library=LibraryCall("matmul", tuple(matrices), widened(node.dtype)),
    )


def _as_address(index: Index, axes: tuple[Var, ...]) -> Address:
    terms = dict(index.terms)
    divisions = ((k, atom) for atom, k in index.terms if isinstance(atom, Div))
    quotients = tuple((k, _as_address(x.numerator, axes), x.divisor) for k, x in divisions)
    return Address(index.const, tuple(terms.get(var, 0) for var in axes), quotients)
