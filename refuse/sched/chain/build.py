"""Building a chain's kernel, and the one that merges its split rows."""

from dataclasses import replace

from refuse import sizes as sz
from refuse.sched.chain.loop import MainLoop
from refuse.sched.chain.problem import ChainConfig
from refuse.sched.chain.rows import Rows
from refuse.sched.chain.serial import SerialLoop
from refuse.sched.chain.sweep import Sweep
from refuse.sched.chain.walk import Tile
from refuse.sched.chain.warpgroups import WarpgroupLoop
from refuse.sched.chain.warps import WarpLoop
from refuse.sched.common.accesses import traffic
from refuse.sched.reduction.split import Workspaces, build_final
from refuse.sched.view import ScheduledKernel, SegmentView

MAIN_LOOPS: dict[str, type[MainLoop]] = {
    "wgmma": WarpgroupLoop,
    "mma": WarpLoop,
    "fma": WarpLoop,
    "serial": SerialLoop,
}


def build_chain(view: SegmentView, config: ChainConfig) -> list[ScheduledKernel]:
    chain, loop = config.chain, MAIN_LOOPS[config.main_loop](config)
    workspaces: Workspaces = {}
    with loop.tiles() as tile:
        (_in_registers if config.holds_rows else _step_by_step)(loop, tile, workspaces)

    moved = chain.least_bytes + sum(workspace.nbytes for workspace in workspaces.values())
    if config.final:
        moved -= traffic(map(view.destination, chain.per_row + chain.after_fold))
    depth = sum(x.length for x in chain.makers) * len(config.rounds)
    depth += sum(x.length for x in chain.folds)
    flops = 2 * chain.makers[0].node.size * depth
    main = replace(
        view.finish(loop.b, f"chain ({config.main_loop})", config, moved),
        flops=round(sz.estimate(flops) * config.reach.share) if config.masks.keeping else flops,
        tensor_dtype=chain.makers[0].tensor_dtype if "mma" in config.main_loop else None,
    )
    return [main, build_final(view, config.final, workspaces)] if config.final else [main]


def _step_by_step(loop: MainLoop, tile: Tile, workspaces: Workspaces) -> None:
    """Each pass makes the elements anew, a tile at a time."""
    config = loop.config
    rows = Rows(config, tile, tile.z, loop.scores, loop.folded, loop.stores, workspaces)
    for work in config.passes:
        sweep, folds = Sweep(rows, work, loop.fed), config.chain.folds_of([work])
        with loop.round(tile, folds):
            for step in tile.steps(peels_first=config.tiling.overlaps and bool(folds)):
                with loop.make(step, sweep):
                    sweep.reduce(step)
                loop.fold(step, sweep, folds)
        sweep.finish()
    rows.finish()


def _in_registers(loop: MainLoop, tile: Tile, workspaces: Workspaces) -> None:
    """One tile is whole rows, of one batch or of several. They are made once for all passes."""
    config, pack = loop.config, loop.config.tiling.pack
    (step,) = tile.every_step()
    batches = loop.b.loop("batch", pack, unrolled=True)
    with loop.round(tile, config.chain.folds), loop.make(step, None), batches as batch:
        scores = {node: sums.part(batch, pack) for node, sums in loop.scores.items()}
        rows = Rows(config, tile, tile.z + batch, scores, loop.folded, loop.stores, workspaces)
        for work in config.passes:
            sweep = Sweep(rows, work, loop.fed)
            sweep.reduce(step)
            loop.fold(step, sweep, config.chain.folds_of([work]))
            sweep.finish()
        rows.finish()
