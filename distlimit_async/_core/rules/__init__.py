"""What each verb does to the counts, for every backend that runs Python.

The Lua files of the same names in backends/redis/script/ are the twins of these modules.

A verb first works out its result without writing, and then writes in a way that can be repeated.
So one that fails changes nothing, and one that is interrupted as it writes is finished.
"""
