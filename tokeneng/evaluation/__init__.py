"""Benchmarks, statistics, tuning and reports."""
