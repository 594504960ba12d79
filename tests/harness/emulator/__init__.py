"""MiniStack, corrected where it differs from AWS. Runs in MiniStack's own venv.

Importing a module applies its corrections. docs/testing.md lists those that change an answer.
"""
