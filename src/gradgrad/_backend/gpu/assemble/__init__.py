"""Turns a schedule into launches, whose instructions say what each block of threads does."""
