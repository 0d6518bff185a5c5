"""This package has dumps, the report, profiles and `check`.

Nothing here is imported until it is asked for.
"""
