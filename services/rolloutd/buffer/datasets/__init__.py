"""From dataset files to prompts.

`files` reads rows, `layout` finds the parts of one, `rendering` makes its token ids, and `source`
draws them. Before you change what any row is read as, see `revisions`.
"""
