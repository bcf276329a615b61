"""One file for each input format.

A format of files defines `FORMAT`, an `inputs.InputFormat`, and has a line in `registry`. Python
objects, such as a DataFrame, are told apart in `objects`. Each gives a `Source` whose items come in
the same order on every machine.
"""
