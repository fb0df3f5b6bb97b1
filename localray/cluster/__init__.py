"""The processes behind a runtime: control, the nodes, and how they are started."""
