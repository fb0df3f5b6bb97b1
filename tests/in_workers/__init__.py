"""Classes and functions that many tests send to workers.

A worker imports the module that defines them. A test module would bring pytest along, which takes
as long as starting the runtime, so these modules do not import it.
"""
