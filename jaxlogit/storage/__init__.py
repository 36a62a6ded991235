"""Fits that outlive their process: JSON files and pickles."""
