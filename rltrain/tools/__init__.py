"""What rltrain does besides training: audit, eval, export, rehearse, report, doctor, prepare and video.

Each is a function that Python can call. `rltrain.cli` parses their arguments and prints their results.
"""
