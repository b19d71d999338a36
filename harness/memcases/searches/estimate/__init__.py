"""`memcases estimate`: say whether a model fits, from its name alone.

`settings.py` has the options and their defaults, `scripts.py` writes an ordinary script for them from `templates/`, and
`estimator.py` runs such scripts on virtual GPUs.
"""
