"""Every private name of torch that the package uses, in a file for each part of torch.

Importing these needs none of them. Where a release of torch has dropped one, the function says what
happens instead: it does without, or it raises when it is called.
"""
