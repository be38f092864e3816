"""Groups from outside producers.

`checks` validates them, `turns` finds their messages, and `intake` filters and stores them.
"""
