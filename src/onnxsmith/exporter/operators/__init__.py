"""How torch operators become ONNX nodes. Each module here registers one family on import.

A family is imported when one of its operators is first looked up. `index.json` says which it is.

From the bottom up: `registry` holds the tables, `support` the helpers that families share, and
`invocation` calls a lowering. `special` and then `aten` build on those. `nn`, `linalg`,
`quantized` and `decompositions` build on `aten`, and not on one another.
"""
