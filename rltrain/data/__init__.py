"""Data sets: `rows.py` opens one, `tasks.py` and `prompts.py` make prompts of its rows, and `order.py` batches them.

A new format of file goes in `formats/`.
"""
