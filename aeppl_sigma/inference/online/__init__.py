"""Further data for a posterior.

`axes` finds what grows with a key, and `growth` poses the problem on all the data, which a `Call`
solves. Where it can, a `Stream` spares that: it runs a `Filter` on a `Window` of the last few rows.
`readers` give marginals from its message, and `history` strings them together for `filtered`.
Without a chain, `batches` pose the new data alone, and `parameters` holds the message to them.
"""
