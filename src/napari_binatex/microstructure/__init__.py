"""Thresholds, morphometry, correlation functions and texture similarity."""
