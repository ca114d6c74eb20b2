"""Finds the regions that native code could run, and hands them over once they are hot."""
