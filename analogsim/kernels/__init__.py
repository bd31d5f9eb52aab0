"""Private compiled loops. Callers check the input; kernels get arrays and scalars.

Rules that keep results identical on any number of threads and for any cut of a batch:

- A value depends on its own input vector and its own index into a random stream, and nothing else.
- No fast-math, so the vector body and the scalar tail of a loop round alike. Sums that must
  vectorise use `rows.measure`, or `reduction` in a loop over one whole row that stores nothing.
- An ensemble's member depends on its own vector lane, and on no other.
- A profile's numbers are arguments, never compiled in.

No kernel returns an array: Ctrl-C while numba hands one over becomes a SystemError.

Matrices are laid out as on a crossbar: one row for each input, one column for each output.
"""
