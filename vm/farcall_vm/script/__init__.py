"""The compiler from a subset of Python to bytecode.

`source` finds a function's syntax tree. `statements`, `expressions`, `loops` and `calls` turn it
into the operations of `ir`, through a `Body`. `reach` finds the classes that may come to each, and
`dispatch` adds the calls of their methods. `writes` decides which arguments need copies, and
`lowering` frees dead registers and emits instructions. `program` drives them all.
"""
