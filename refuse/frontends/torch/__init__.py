"""The back end of `torch.compile`.

    Dynamo -> AOTAutograd -> a forward and a backward graph of ATen ops -> regions -> `ir.Graph`s

In Dynamo's graph, `attention`, `masks` and `convolutions` choose faster forms of those calls.
`decompositions` names the ops that PyTorch first rewrites as simpler ones, and `table` translates
those. `writes` puts writes back in place, `support` says which nodes stay with PyTorch, `partition`
groups the others, `extract` makes a `region` of each group, and that compiles for each shape that
it meets. `backend` puts the pieces in order, `writer` makes them one function, and `cuda_graphs`
may replay that.
`scalars`, `signs` and `layouts` look after the cases in which a trace would stray from eager mode.
"""
