"""What rltrain does besides training: eval, export, rehearse, report, doctor, prepare and video."""
