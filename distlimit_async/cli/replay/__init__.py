"""`distlimit replay`: what limits would have done to the requests in an access log.

A file becomes lines (source.py), then records with named fields (formats.py). The fields that
matter are chosen (fields.py) and read (times.py, clients.py) into a table of requests (reader.py,
traffic.py), which the library's rules judge (verdicts.py).
"""
