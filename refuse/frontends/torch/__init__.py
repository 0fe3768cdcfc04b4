"""The back end of `torch.compile`.

    Dynamo -> AOTAutograd -> a forward and a backward graph of ATen ops -> regions -> `ir.Graph`s

`decompositions` names the ops that PyTorch first rewrites as simpler ones, and `table` translates
those. `support` says which nodes stay with PyTorch, `partition` groups the others into regions,
`region` compiles one for each shape that it meets, and `backend` puts the pieces in order.
`scalars`, `signs` and `layouts` look after the cases in which a trace would stray from eager mode.
"""
