"""From a source to a sink.

`pack` reads the source, has threads `prepare` each record, and writes them in the source's order.
The result does not depend on the number of threads or machines. A pack that fails leaves the output
as it was. The same call goes on from the finished parts, if `checkpoint` finds them unchanged.
"""
