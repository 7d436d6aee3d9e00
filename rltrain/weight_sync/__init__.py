"""Sends the trainer's weights to the engines, and checks that the engines then sample from them."""
