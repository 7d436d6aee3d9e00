"""What lets other trainers' recipes run: verl's command line, and the reward signatures of TRL, verl and slime."""
