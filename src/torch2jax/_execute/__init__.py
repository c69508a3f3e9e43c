"""Runs programs with torch, on XLA's threads.

A `Runner` receives one task's calls from XLA. It keeps a `CallPlan` for each device, and the plan
is built of the `steps` that the function's policy asks for.
"""
