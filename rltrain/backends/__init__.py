"""Backends hold a model and its optimizer."""
