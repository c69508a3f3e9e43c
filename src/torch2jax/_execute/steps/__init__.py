"""The parts of a `CallPlan`. A step's `run` maps a sequence of tensors to a list of tensors.

Steps nest as programs do: a derivative's step runs the step of the program inside it. A step makes
its decisions when it is built, and keeps what it learns while it runs.
"""
