"""Groups from outside producers.

`checks` validates them, `turns` finds their messages, and `receiver` filters and stores them.
"""
