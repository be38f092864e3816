"""What runs inside the sandbox. It sees none of rolloutd, so its imports are relative.

The tester is the sandbox's first process, and alone reports results. The program runs in a child,
which is forked before the tests are read. So a program can give values to the tests, but cannot
read them, change how they compare, or report on itself.
"""
