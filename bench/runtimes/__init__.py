"""Ordinary programs that use no PyTorch. None of them knows about forefetch.

Each module imports an optional library, so it is imported only when its workload runs.
"""
